.PHONY: demo setup bench build check test lint format site

BIN := .venv/bin
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)

demo: setup
	$(BIN)/viceroy train --replicas 4 --steps 500 --fault kill --fault-every 4 --dashboard --out $(DEMO)
	@$(BIN)/viceroy report $(DEMO)

setup:
	@scripts/setup.sh

# After `make setup`: recompile what changed.
build:
	@PATH="$(CURDIR)/$(BIN):$$PATH" cmake --build build

# One worker for each core, up to a number that a laptop's memory allows. PYTEST_XDIST_AUTO_NUM_WORKERS chooses fewer.
PYTEST := $(BIN)/python -m pytest -q -n logical --maxprocesses 8 --dist worksteal

# $(call beside,CORE,PYTHON) runs the core's tests beside the Python ones, and then prints what they said.
beside = (build/core_tests --gtest_brief=1 && $(1)) >build/$@.log 2>&1 & core=$$!; \
	$(PYTEST) $(2); python=$$?; \
	wait $$core; core=$$?; grep -v -e Skipped -e '^needs ' build/$@.log; [ $$core$$python = 00 ]

check:
	@scripts/setup.sh --tests
	@$(call beside,build/simulate,-m 'not heavy and not slow')

test:
	@scripts/setup.sh --tests
	@$(call beside,build/simulate && build/simulate 1000 2000,--durations=20)

bench: setup
	@scripts/peers.sh
	$(BIN)/python bench/page.py

site: setup
	@[ -x $(BIN)/mkdocs ] || $(BIN)/python -m pip install --quiet 'mkdocs<2' mkdocs-material mkdocstrings-python
	$(BIN)/mkdocs build --strict

lint:
	@scripts/lint.sh

format:
	@scripts/lint.sh --fix
