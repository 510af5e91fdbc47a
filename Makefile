PYTHON ?= python3
BIN := .venv/bin
EVERYTHING := '.[ingest,inspect,xarray,distributed,dev]'
PYTEST := -m pytest -q -n 2 --dist loadfile

.PHONY: install demo docs test test-all lint lint-page kills bench gpu compat test-oldest test-3.12

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e $(EVERYTHING)
	$(BIN)/python -m compileall -q featurestore ingest analyses server
	touch $@

demo: install
	$(BIN)/python examples/demo.py

# Writes docs/api.md and docs/commands.md from the code.
docs: install
	$(BIN)/python -m tools.reference

test: install
	$(BIN)/python $(PYTEST) -m 'not slow'

test-all: install
	$(BIN)/python $(PYTEST)

node_modules/installed: package.json package-lock.json
	npm ci --silent --ignore-scripts
	touch $@

lint: install lint-page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The explorer's code, and that its copy of lit-html is the one that package.json names.
lint-page: node_modules/installed
	npm run --silent lint
	cd server/static/vendor && for file in LICENSE *.js */*.js; do cmp $$file $(CURDIR)/node_modules/lit-html/$$file || exit; done

# The tests at both ends of what is supported, each in an environment of its own.
compat: test-oldest test-3.12

test-oldest test-3.12: test-%: .venv-%/installed
	.venv-$*/bin/python $(PYTEST)

# Every dependency at the floor that pyproject.toml gives it.
.venv-oldest/installed: pyproject.toml
	python3.11 -m venv .venv-oldest && .venv-oldest/bin/python -m pip install --quiet uv
	sed -n 's/^ *"\(.*\)>=\(.*\)",$$/\1==\2/p' pyproject.toml > .venv-oldest/floors.txt
	.venv-oldest/bin/uv pip install --quiet -p .venv-oldest -c .venv-oldest/floors.txt -e $(EVERYTHING)
	.venv-oldest/bin/uv pip install --quiet -p .venv-oldest --no-deps --upgrade trl # the tests read only its chat templates
	touch $@

# Every dependency at its newest.
.venv-3.12/installed: pyproject.toml
	python3.12 -m venv .venv-3.12 && .venv-3.12/bin/python -m pip install --quiet uv
	.venv-3.12/bin/uv pip install --quiet -p .venv-3.12 --upgrade -e $(EVERYTHING)
	touch $@

# It installs and downloads nothing. It uses .venv if there is one, else the active environment, which needs pytest.
gpu: export HF_HUB_OFFLINE = 1
gpu: HERE = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu:
	@$(HERE) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no CUDA GPU.")'
	$(HERE) -m ingest check --device cuda
	$(HERE) -m pytest -q -m cuda tests/ingest/forward
	$(HERE) -m benchmarks gpu

# Kills an ingest at 100 seeded points, and checks each resume.
kills: install
	KILLS=100 $(BIN)/python -m pytest -q tests/ingest/workers/test_kills.py

# CASES names some of the cases, such as CASES="auc read". See docs/performance.md.
bench: install .venv-rivals/installed
	$(BIN)/python -m benchmarks $(CASES)

.venv-rivals/installed: benchmarks/rivals.txt
	test -x .venv-rivals/bin/python || $(PYTHON) -m venv .venv-rivals
	.venv-rivals/bin/python -m pip install --quiet -r benchmarks/rivals.txt
	touch $@
