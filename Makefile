PYTHON ?= python3
PROMPT ?= Why is the sky blue?
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal
CUDA_SOURCES := $(shell find src -name '*.cu' -o -name '*.cuh')

.PHONY: run check lint test targets sanitize format

# The prompt travels in the environment, so neither make nor the shell interprets it.
run: export TILEWRIGHT_PROMPT := $(value PROMPT)
run: .venv/installed
	@$(BIN)/tilewright generate -- "$$TILEWRIGHT_PROMPT"

check: lint test

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES) && echo "clang-format: clean"

test: .venv/installed
	$(PYTEST)

targets: .venv/installed
	$(BIN)/python tests/compile_kernels.py
	$(PYTEST) -m targets

sanitize: .venv/installed
	$(BIN)/python tests/sanitize.py $(TOOLS)

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(CUDA_SOURCES)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
