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

# Under two minutes. The core's tests take one core, and the Python tests the other.
check:
	@scripts/setup.sh --tests
	@(build/core_tests --gtest_brief=1 && build/simulate) >build/check.log 2>&1 & core=$$!; \
	$(BIN)/python -m pytest -q -m 'not heavy and not slow'; python=$$?; \
	wait $$core; core=$$?; grep -v -e Skipped -e '^needs ' build/check.log; [ $$core$$python = 00 ]

test:
	@scripts/setup.sh --tests
	build/core_tests --gtest_brief=1
	build/simulate
	build/simulate 1000 2000
	$(BIN)/python -m pytest -q --durations=20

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
