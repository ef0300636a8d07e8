"""The tensor engine, beside Monarch's and beside SPMD programs. `make bench` runs it."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from rows import Row, above, against, print_table

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def measure(python: Path | str, *workload: str) -> dict[str, list[float]]:
    print(f"Running {' '.join(workload)}", file=sys.stderr)
    env = os.environ | {"PYTHONPATH": f"{HERE}:{ROOT / 'examples/tensor'}", "GLOO_SOCKET_IFNAME": "lo"}
    command = [python, HERE / "workloads.py", *workload]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(workload)} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def operations(flags: argparse.Namespace) -> Iterator[Row]:
    own = measure(sys.executable, "small_operations", "viceroy")["wall"]
    peer = measure(flags.peers_python, "small_operations", "monarch")["wall"]
    what = "Small operations issued and finished a second, 4 procs"
    yield against(what, own, "Monarch", peer, 10, lambda cost: f"{1 / cost:,.0f}")


def training(flags: argparse.Namespace) -> Iterator[Row]:
    for kind in ("data_parallel", "tensor_parallel"):
        times = measure(sys.executable, "training", kind)
        yield above(
            f"Replayed step, {kind.replace('_', ' ')}", times["replayed"], "SPMD", times["spmd"], 0.05
        )


def scaling(flags: argparse.Namespace) -> Iterator[Row]:
    times = measure(sys.executable, "controller_time")
    yield above(
        "The controller's CPU time for an operation, 64 procs", times["64"], "With 4", times["4"], 0.5
    )


PARTS = {part.__name__: part for part in (operations, training, scaling)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers-python", type=Path, default=ROOT / ".venv-peers/bin/python")
    flags = parser.parse_args()
    print_table(row for name in flags.only for row in PARTS[name](flags))


if __name__ == "__main__":
    main()
