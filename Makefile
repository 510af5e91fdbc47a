PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint kills bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[ingest,xarray,distributed,dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(BIN)/python -m pytest -q -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Kills an ingest at 100 seeded points, and checks each resume.
kills: install
	KILLS=100 $(BIN)/python -m pytest -q tests/test_kills.py

# CASES names some of the cases, such as CASES="auc read". See docs/performance.md.
bench: install .venv-rivals/installed
	$(BIN)/python -m benchmarks $(CASES)

.venv-rivals/installed: benchmarks/rivals.txt
	test -x .venv-rivals/bin/python || $(PYTHON) -m venv .venv-rivals
	.venv-rivals/bin/python -m pip install --quiet -r benchmarks/rivals.txt
	touch $@
