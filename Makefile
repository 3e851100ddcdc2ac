# Every target first makes .venv, if it is missing or older than pyproject.toml.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: report lab test lint

# Run the notebooks and print where the report is. For example: make report ARGS="02 -p layer 0"
report: $(INSTALLED)
	$(BIN)/labkit run $(ARGS)

lab: $(INSTALLED)
	$(BIN)/labkit lab $(ARGS)

# One thread each, or the workers' torch thread pools fight over the cores.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)
	@command -v chromium >/dev/null || echo "The two browser tests were skipped: there is no chromium on PATH."

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/nbstripout --verify --keep-id notebooks/*.ipynb

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[transformers,dev]"
	touch $@
