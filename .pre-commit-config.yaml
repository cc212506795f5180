# These run the checkers in .venv, which `bash requirements/install.sh embodied --dev` pins.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python]}
      - {id: shellcheck, name: shellcheck, entry: .venv/bin/shellcheck --external-sources, language: system, types: [shell]}
      - {id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false}
