"""Trains the published layout on the CPU, without faults and with them. A missed target gives status 1."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import results

from viceroy._base import linux

ROUNDS_BETWEEN_FAULTS = 2


def train(out: Path, flags: list[str]) -> results.Log:
    config = Path(__file__).with_name("cpu.toml")
    status = subprocess.call(
        [sys.executable, "-m", "viceroy", "train", "--config", config, "--out", out, *flags],
        preexec_fn=linux.die_with_parent,
    )
    if status:
        sys.exit(f"The run in {out} ended with status {status}.")
    return results.Log(out)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to both runs of `viceroy train`.", allow_abbrev=False
    )
    folder = Path("runs", time.strftime("case-study-%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=folder, help="for the two runs and the plots")
    flags, others = parser.parse_known_args()

    calm = train(flags.out / "calm", others)
    if len(calm.commits) < 2:
        sys.exit("There must be at least two syncs; give more --steps.")
    # By the first run's pace, so that a fast machine and a slow one lose about the same share of the work.
    seconds = ROUNDS_BETWEEN_FAULTS * calm.round_seconds()
    faults = ["--fault", ",".join(results.KINDS), "--fault-every", f"{seconds:.3f}"]
    faulty = train(flags.out / "faulty", [*others, *faults])

    results.draw(calm, faulty, flags.out)
    print(f"\n{results.table(calm, faulty)}\n")
    print(f"Faults changed the held-out loss by {results.loss_gap(calm, faulty):+.2%}. Plots: {flags.out}")
    for miss in (misses := results.misses(calm, faulty)):
        print(f"Missed: {miss}.", file=sys.stderr)
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
