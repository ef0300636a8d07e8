.PHONY: demo setup bench build test lint format site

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

test:
	@scripts/setup.sh --tests
	build/core_tests --gtest_brief=1
	build/simulate
	$(BIN)/python -m pytest -q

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
