# The torch that figures were measured with. Any from 2.11 on works: make test TORCH=torch
TORCH ?= torch==2.13.0
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint install

demo: $(INSTALLED)
	$(BIN)/stridewise run samples/resnet50_layers.txt --output demo.swp --overwrite

# Tests start many processes, which under PYTHONDONTWRITEBYTECODE would each compile our source.
test: $(INSTALLED)
	$(BIN)/python -m compileall -q stridewise passes runtime_bench tui
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports --no-cache

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@
