# `pre-commit install` runs CI's lint before each commit. The pins are those of pyproject.toml.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff [ruff==0.17.8]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: python
        # The annotations are checked against the oldest JAX.
        additional_dependencies: [mypy==2.5.0, jax==0.10.2, flax==0.12.8, llvmlite]
        files: ^jaxkernels/.*\.py$
        pass_filenames: false
