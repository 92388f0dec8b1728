VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m uv pip install --quiet --constraint constraints.txt --editable
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal
DEMO_EXTRAS := checkpoints$(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)

# Or each of the tests' processes would compile JAX and torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint

demo: $(VENV)/installed-$(DEMO_EXTRAS)
	$(BIN)/jmoe run

test: $(VENV)/installed-dev
	$(PYTEST) -m 'not hub and (gpu or not slow)' $(PYTEST_ARGS)

test-all: $(VENV)/installed-dev
	$(PYTEST) $(PYTEST_ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# One stamp for each set of extras.
$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing jmoe[$*] into $(VENV)."
	$(INSTALL) '.[$*]'
	@touch $@

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv

$(BIN)/python:
	@sh scripts/create-venv $(VENV)
