#!/usr/bin/env bash
# Makes .venv-peers, the environment in which the benchmarks run the systems that Viceroy is compared with.
set -euo pipefail
cd "$(dirname "$0")/.."
[ .venv-peers/.installed -nt scripts/peers.sh ] && exit

pip() { .venv-peers/bin/python -m pip --disable-pip-version-check install --quiet "$@"; }

echo "Installing the benchmark's peers into .venv-peers"
[ -x .venv-peers/bin/pip ] || "${PYTHON:-python3}" -m venv .venv-peers
pip torch==2.13.0  # First and alone, or TorchFT's own requirement would choose the version.
# TorchFT does not import with later releases of OpenTelemetry.
pip numpy safetensors "backports.zstd; python_version < '3.14'"  # For Viceroy's model and data, which the peers train too.
pip torchft==0.2.0 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
pip torchmonarch==0.7.0 ray==2.61.0 pytest pytest-timeout
touch .venv-peers/.installed
