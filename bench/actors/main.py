"""Actors, beside Monarch, Ray and bare sockets. `make bench` runs it."""

import argparse
import collections
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from workloads import PLANS, SIZE

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = HERE.parents[1] / ".venv-peers/bin/python"
BOTH = ("monarch", "ray")


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def speed(seconds: float) -> str:
    return f"{SIZE / seconds / 1e9:.2f} GB/s"


# The key, its meaning, how to show it, the peers that it is held against, and by what factor.
ROWS: list[tuple[str, str, Callable[[float], str], tuple[str, ...], float]] = [
    ("round_trip", "Round trip of one small call", duration, BOTH, 25),
    ("in_flight", "Small calls a second, 1,000 in flight", lambda cost: f"{1 / cost:,.0f}", BOTH, 15),
    ("cast", "Call to 64 procs", duration, BOTH, 10),
    ("tensor", "64 MiB tensor as an argument", speed, BOTH, 15),
    ("array", "64 MiB NumPy array as an argument", speed, ("ray",), 1),
    ("start", "Start 16 procs and get their replies", duration, BOTH, 15),
    ("first_step", "New proc to its first optimizer step", duration, BOTH, 20),
    ("death", "SIGKILL until the caller knows", duration, ("ray",), 1),
    ("imports", "Import of the actor API", duration, ("monarch",), 5),
    ("memory", "PSS of an idle proc", lambda size: f"{size / 2**20:.1f} MiB", BOTH, 5),
    ("cpu", "CPU of an idle proc", lambda share: f"{share:.3%}", ("monarch",), 1),
]


def measure(system: str, workloads: list[str], results: Path) -> None:
    print(f"Running {system}", file=sys.stderr)
    command = [
        PEERS_PYTHON if system in BOTH else sys.executable,
        HERE / "workloads.py",
        system,
        results,
        *workloads,
    ]
    env = os.environ | {"PYTHONPATH": str(HERE)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, check=False)
    if done.returncode != 0:
        sys.exit(f"{system} failed:\n{done.stderr[-4000:]}")


def report(results: Path) -> None:
    costs: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for line in results.read_text().splitlines():
        for system, measured in json.loads(line).items():
            costs[system] |= measured
    table = [["Workload", *(system.capitalize() for system in PLANS), "Ratio", "Target", ""]]
    for key, what, show, peers, target in ROWS:
        row = [
            what,
            *(show(costs[system][key]) if key in costs[system] else "" for system in PLANS),
            "",
            "",
            "",
        ]
        if all(key in costs[system] for system in ("viceroy", *peers)):
            own, best = costs["viceroy"][key], min(costs[peer][key] for peer in peers)
            row[-3:] = (
                f"{best / own:.1f}x" if own > 0 else "",
                f"{target}x",
                "met" if own * target <= best else "MISSED",
            )
        table.append(row)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if "life_1024" in costs["viceroy"]:
        small, large = costs["viceroy"]["life_100"], costs["viceroy"]["life_1024"]
        verdict = "met" if large <= small else "MISSED"
        each = f"{duration(small)} among 100, {duration(large)} among 1,024"
        print(f"Start, call and stop, per proc: {each}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="*", choices=PLANS, default=list(PLANS))
    parser.add_argument("--workloads", nargs="+", default=[], help="names of functions in workloads.py")
    parser.add_argument("--results", type=Path, help="add to this file, and report all that is in it")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = flags.results or Path(folder, "results.jsonl")
        for system in flags.systems:
            measure(system, flags.workloads, results)
        report(results)


if __name__ == "__main__":
    main()
