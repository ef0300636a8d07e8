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

if [ ! .venv/.installed -nt pyproject.toml ]; then
  echo "Installing Python packages into .venv"
  [ -x .venv/bin/python ] || "$python" -m venv .venv
  if ! .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
    theirs=$("$python" -c 'import importlib.util as u; s = u.find_spec("torch"); print(s.origin if s else "")')
    if [ -n "$theirs" ]; then
      echo "Using the torch in $(dirname "$theirs")"
      dirname "$(dirname "$theirs")" >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/your-torch.pth"
    else
      pip torch==2.13.0
    fi
  fi
  pip cmake ninja 'nanobind>=2.4' 'scikit-build-core>=0.11' pytest pytest-timeout
  has_header boost/url.hpp || pip cmeel-boost==1.90.0  # That header came with Boost 1.81.
  pip --no-build-isolation --config-settings=wheel.cmake=false --config-settings=editable.mode=inplace --editable .
  touch .venv/.installed
fi

# PyTorch's database of operators imports expecttest.
for package in ${tests:+'transformers==5.27.*' accelerate 'lightning==2.6.*' expecttest ipykernel matplotlib tensorboard s3fs 'moto[s3,server]' prodigyopt schedulefree torchao}; do
  .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))' "${package%%[=[]*}" || pip "$package"
done
[ -z "$tests" ] || .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("xdist"))' || pip pytest-xdist
[ -z "$tests" ] || .venv/bin/python -c 'import opentelemetry.exporter.otlp.proto.http' 2>/dev/null ||
  pip opentelemetry-sdk opentelemetry-exporter-otlp-proto-http

export PATH=$PWD/.venv/bin:$PATH
options=(-DCMAKE_BUILD_TYPE=Release "-DPython_EXECUTABLE=$PWD/.venv/bin/python")
[ -z "$tests" ] || options+=(-DVICEROY_TESTS=ON)
cmake -S . -B build -G Ninja --log-level=WARNING "${options[@]}" >/dev/null
cmake --build build --parallel "$(nproc)"
# As pip would. Where Python may not write bytecode, each proc would otherwise compile all that it imports.
.venv/bin/python -m compileall -q src
