"""The compiled path, which `policy.compile` switches on: compiled blocks, CUDA graphs, and few shapes."""
