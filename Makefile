VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m uv pip install --quiet --constraint constraints.txt --editable
DEMO_EXTRAS := checkpoints$(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo ,cuda)

.PHONY: demo test lint

demo: $(VENV)/installed-$(DEMO_EXTRAS)
	$(BIN)/jmoe run

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 $(PYTEST_ARGS)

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
