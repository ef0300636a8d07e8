#!/usr/bin/env bash
# Makes .venv, and builds Viceroy into it in place. With --tests, also the tests and their tools.
# PYTHON names the interpreter; if it can import torch, that torch is used and none is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/packages.sh
python=${PYTHON:-python3}
tests=${1:-}

need "a C++20 compiler" g++ command -v "${CXX:-g++}"
need "Python 3.11 or newer" python3 "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'
need "Python's venv module" python3-venv "$python" -c 'import ensurepip'
need "Python's headers" python3-dev test -f "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
[ -z "$tests" ] || need GoogleTest libgtest-dev has_header gtest/gtest.h
[ -z "$tests" ] && [ "$(id -u)" != 0 ] || need "OpenSSL's headers" libssl-dev has_header openssl/ssl.h
# The tests' own networks. Where a user lacks these, those tests are skipped.
[ -z "$tests" ] || [ "$(id -u)" != 0 ] || { need "the ip command" iproute2 command -v ip; need nftables nftables command -v nft; }

pip() { .venv/bin/python -m pip --disable-pip-version-check install --quiet "$@"; }

has() { .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "$1" 2>/dev/null; }

install_for_building() {
  echo "Installing Python packages into .venv"
  [ -x .venv/bin/python ] || "$python" -m venv .venv
  pip cmake ninja 'nanobind>=2.4' 'scikit-build-core>=0.11'
  pip 'transformers==5.27.*'  # The one that the tests are written for.
  has_header boost/url.hpp || pip cmeel-boost==1.90.0  # That header came with Boost 1.81.
}

install_for_running() {
  if ! has torch; then
    theirs=$("$python" -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.origin if s else "")')
    if [ -n "$theirs" ]; then
      echo "Using the torch in $(dirname "$theirs")"
      dirname "$(dirname "$theirs")" >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/your-torch.pth"
    else
      pip torch==2.13.0
    fi
  fi
  pip --no-build-isolation --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace --editable '.[models]' pytest pytest-timeout
  touch .venv/.installed
}

install_for_testing() {
  local package missing=()
  # PyTorch's database of operators imports expecttest.
  for package in accelerate 'lightning==2.6.*' expecttest ipykernel matplotlib tensorboard s3fs 'moto[s3,server]' prodigyopt schedulefree torchao trl; do
    has "${package%%[=[]*}" || missing+=("$package")
  done
  has xdist || missing+=(pytest-xdist)
  has opentelemetry.exporter.otlp.proto.http || missing+=(opentelemetry-sdk opentelemetry-exporter-otlp-proto-http)
  [ ${#missing[@]} = 0 ] || pip "${missing[@]}"
}

[ .venv/.installed -nt pyproject.toml ] || install_for_building
python=$(command -v "$python")  # Before .venv hides it.
export PATH=$PWD/.venv/bin:$PATH
options=(-DCMAKE_BUILD_TYPE=Release "-DPython_EXECUTABLE=$PWD/.venv/bin/python")
[ -z "$tests" ] || options+=(-DVICEROY_TESTS=ON)
cmake -S . -B build -G Ninja --log-level=WARNING "${options[@]}" >/dev/null

# The build needs none of these packages, so it runs while they are installed.
cmake --build build --parallel "$(nproc)" &
building=$!
trap 'kill "$building" 2>/dev/null || true' EXIT
[ .venv/.installed -nt pyproject.toml ] || install_for_running
[ -z "$tests" ] || install_for_testing
wait "$building"
trap - EXIT
# As pip would. Where Python may not write bytecode, each proc would otherwise compile all that it imports.
.venv/bin/python -m compileall -q src
