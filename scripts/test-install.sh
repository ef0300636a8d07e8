#!/usr/bin/env bash
# Installs the wheel that scripts/build-wheel.sh left in dist/, and then the last commit from its git URL, into a new
# environment outside the checkout, and trains through kills with each. PYTHON must be the wheel's; TORCH is a version.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
"${PYTHON:-python3}" -m venv env
pip() { env/bin/python -m pip --disable-pip-version-check --quiet "$@"; }
pip install "torch==${TORCH:-2.13.0}"
tag=$(env/bin/python -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
cat >loop.py <<'END'
import time, torch
from viceroy import ft
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.AdamW(model.parameters())
loop = ft.Loop(model, optimizer)
for _ in loop.epochs(1):
    for batch in loop.batches(torch.utils.data.DataLoader(torch.ones(80, 1))):
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.05)
END

for package in "$checkout"/dist/*-"$tag"-*.whl "git+file://$checkout"; do
  echo "== $package"
  pip install "$package"
  env/bin/viceroy train --steps 60 --fault kill --fault-every 1 --out run
  grep -q '"event": "healed"' run/events.jsonl
  env/bin/viceroy run --nproc-per-node 2 --fault kill --fault-every 2 --out script loop.py
  grep -q '"event": "restored"' script/events.jsonl
  rm -r run script
  pip uninstall --yes viceroy-mesh
done
