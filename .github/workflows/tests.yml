name: tests
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        suite: [default, slow, vllm, sglang, megatron]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install --yes libegl1 libegl-mesa0 libopengl0 libgl1 libgl1-mesa-dri
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0 # some tests make a network namespace
      - run: bash tests/run.sh ${{ matrix.suite }}
