#!/usr/bin/env bash
# Runs the formatters, linters and type checker; with --fix, only reformats. Needs `scripts/setup.sh --tests`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
need "clang-format 22" clang-format-22 command -v clang-format-22
need "clang-tidy 22" clang-tidy-22 command -v clang-tidy-22
need "clang 22" clang-22 command -v clang++-22
[ -x .venv/bin/ruff ] && [ -x .venv/bin/mypy ] && [ -x .venv/bin/lint-imports ] ||
  .venv/bin/python -m pip install --quiet 'ruff==0.17.*' 'mypy==2.5.*' 'import-linter==2.18.*'

sources() { git ls-files -z --cached --others --exclude-standard "$@"; }

if [ "${1:-}" = --fix ]; then
  sources '*.cpp' '*.h' | xargs -0 clang-format-22 -i
  .venv/bin/ruff format --quiet
  .venv/bin/ruff check --quiet --fix
  exit
fi
sources '*.cpp' '*.h' | xargs -0 clang-format-22 --dry-run --Werror
.venv/bin/ruff format --check
.venv/bin/ruff check
.venv/bin/lint-imports --no-cache
.venv/bin/mypy
sources '*.cpp' | xargs -0 .venv/bin/python scripts/tidy.py
