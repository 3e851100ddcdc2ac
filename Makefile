# Every target first makes .venv, if it is missing or older than pyproject.toml.

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: report lab baseline test lint

# Run the notebooks and print where the report is. For example: make report ARGS="02 -p layer 0"
report: $(INSTALLED)
	$(BIN)/labkit run $(ARGS)

# Opens copies in labkit-notebooks/. To edit the tracked ones: make lab ARGS=notebooks
lab: $(INSTALLED)
	$(BIN)/labkit lab $(ARGS)

# The CPU's numbers, since CI has no GPU. Review the diff: it is what a change did to the notebooks' metrics.
baseline: $(INSTALLED)
	CUDA_VISIBLE_DEVICES= $(BIN)/labkit run $(ARGS) --baseline data/baseline.json --update-baseline

# One thread each, or the workers' torch thread pools fight over the cores.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)
	@command -v chromium >/dev/null || echo "The browser tests were skipped: there is no chromium on PATH."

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
