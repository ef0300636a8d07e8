#!/usr/bin/env bash
# Builds the first release into build-release, and checks that this checkout runs its manual's programs and
# opens what it stores. Any arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -f .venv/.installed ] || scripts/setup.sh --tests
export PATH=$PWD/.venv/bin:$PATH
if [ ! -d build-release ]; then
  git archive --prefix=build-release/ 6bd92bd | tar -x
fi
cmake -S build-release -B build-release/build -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  "-DPython_EXECUTABLE=$PWD/.venv/bin/python" >/dev/null
cmake --build build-release/build --parallel "$(nproc)"
# It shares .venv's packages, but not the import hook that sends `viceroy` to this checkout.
python -m venv --without-pip build-release/.venv
packages() { "$1" -c 'import site; print(site.getsitepackages()[0])'; }
printf '%s\n' "$PWD/build-release/src" "$(packages python)" >"$(packages build-release/.venv/bin/python)/release.pth"
exec python -m pytest -m heavy tests/project/test_release.py "$@"
