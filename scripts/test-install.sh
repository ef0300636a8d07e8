#!/usr/bin/env bash
# Installs the wheel and the source package that scripts/build-wheel.sh left in dist/ into a new environment
# outside the checkout, and trains through kills with each. PYTHON must be the wheel's; TORCH is a version.
set -euo pipefail
dist=$(cd "$(dirname "$0")/../dist" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --disable-pip-version-check --quiet "$@"; }
pip install "torch==${TORCH:-2.13.0}"
tag=$(env/bin/python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')

for package in "$dist"/*-"$tag"-*.whl "$dist"/*.tar.gz; do
  echo "== $package"
  pip install "$package"
  env/bin/viceroy train --steps 60 --fault kill --fault-every 1 --out run
  grep -q '"event": "healed"' run/events.jsonl
  rm -r run
  pip uninstall --yes viceroy-mesh
done
