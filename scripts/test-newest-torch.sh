#!/usr/bin/env bash
# Runs the Python tests on the newest torch, or on the version in TORCH. Arguments go to pytest.
# That torch is installed into .venv-torch, unless TORCH_ENV names an environment that has one already.
# Everything else comes from .venv, and the core needs no rebuild, since it does not link torch.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/viceroy ] || scripts/setup.sh --tests

if [ -z "${TORCH_ENV:-}" ]; then
  TORCH_ENV=$PWD/.venv-torch
  [ -x "$TORCH_ENV/bin/python" ] || .venv/bin/python -m venv "$TORCH_ENV"
  "$TORCH_ENV/bin/python" -m pip --disable-pip-version-check install --quiet --upgrade "torch${TORCH:+==$TORCH}"
fi
site=$("$TORCH_ENV/bin/python" -c 'import site; print(site.getsitepackages()[0])')

# Only torch and its GPU libraries go ahead of .venv, whose other packages were chosen to suit each other.
ahead=$PWD/build/newest-torch
rm -rf "$ahead" && mkdir -p "$ahead"
shopt -s nullglob
ln -s "$site"/{torch*,functorch*,nvidia*,cuda*,triton*} "$ahead"
export PYTHONPATH=$ahead${PYTHONPATH:+:$PYTHONPATH}
# Some installers write no bytecode, and each new process would then compile torch again.
unset PYTHONDONTWRITEBYTECODE

.venv/bin/python -c 'import torch; print("Testing on torch", torch.__version__)'
exec .venv/bin/python -m pytest "$@"
