"""Actors, beside Monarch, Ray and bare sockets. `make bench` runs it."""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from workloads import PLANS, SIZE

sys.path.append(str(Path(__file__).parents[1]))
from rows import Row, Show, against, duration, print_table, speed, spread

HERE = Path(__file__).resolve().parent
PEERS_PYTHON = HERE.parents[1] / ".venv-peers/bin/python"
BOTH = ("monarch", "ray")
ACROSS_HOSTS = ("remote_call", "broadcast")
APART = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"]
MOST_COPIES = 2


# The key, its meaning, how to show it, the peers that it is held against, and by what factor.
ROWS: list[tuple[str, str, Show, tuple[str, ...], float]] = [
    ("round_trip", "Round trip of one small call", duration, ("monarch",), 25),
    ("in_flight", "Small calls a second, 1,000 in flight", lambda cost: f"{1 / cost:,.0f}", BOTH, 15),
    ("cast", "Call to 64 procs", duration, BOTH, 25),
    ("remote_call", "Small call to another host, ours under TLS", duration, ("monarch",), 10),
    ("tensor", "64 MiB tensor as an argument", speed(SIZE), BOTH, 15),
    ("array", "64 MiB NumPy array as an argument", speed(SIZE), ("ray",), 1),
    ("start", "Start 16 procs and get their replies", duration, BOTH, 15),
    ("first_step", "New proc to its first optimizer step", duration, BOTH, 20),
    ("death", "SIGKILL until the caller knows", duration, ("ray",), 1),
    ("imports", "Import of the actor API", duration, ("monarch",), 5),
    ("memory", "PSS of an idle proc", lambda size: f"{size / 2**20:.1f} MiB", BOTH, 5),
    ("cpu", "CPU of an idle proc", lambda share: f"{share:.3%}", ("monarch",), 1),
]


def measure(system: str, workloads: list[str], results: Path) -> None:
    print(f"Running {system}", file=sys.stderr)
    python = PEERS_PYTHON if system in BOTH else sys.executable
    commands = [[python, HERE / "workloads.py", system, results, *workloads]]
    across = [name for name in ACROSS_HOSTS if not workloads or name in workloads]
    if across and system in ("viceroy", "monarch"):
        commands.append([*APART, python, HERE / "hosts.py", system, results, *across])
    env = os.environ | {"PYTHONPATH": str(HERE)}
    for command in commands:
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900, check=False)
        if done.returncode != 0:
            sys.exit(f"{system} failed:\n{done.stderr[-4000:]}")


def rows(results: Path) -> Iterator[Row]:
    costs: dict[str, dict[str, list[float]]] = collections.defaultdict(dict)
    for line in results.read_text().splitlines():
        for system, measured in json.loads(line).items():
            for key, trials in measured.items():
                costs[key].setdefault(system.capitalize(), []).extend(trials)
    for key, what, show, peers, target in ROWS:
        if own := costs[key].pop("Viceroy", None):
            others = {name: statistics.median(trials) for name, trials in costs[key].items()}
            best = min(filter(lambda name: name.lower() in peers, others), key=others.get, default=None)
            row = (
                against(what, own, best, costs[key][best], target, show)
                if best
                else Row(what, spread(own, show))
            )
            rest = [f"{name} {show(cost)}" for name, cost in others.items() if name != best]
            yield row._replace(peer="; ".join(filter(None, [row.peer, *rest])))
    if own := costs["broadcast"].pop("Viceroy", None):
        show = "{:.2f} copies".format
        peer = "; ".join(f"{name} {spread(trials, show)}" for name, trials in costs["broadcast"].items())
        what = "64 MiB array to 16 hosts: what leaves the controller"
        yield Row(what, spread(own, show), peer, "", f"{MOST_COPIES} copies", max(own) <= MOST_COPIES)
    if costs["life_1024"]:
        large, small = costs["life_1024"]["Viceroy"], costs["life_100"]["Viceroy"]
        yield against("Start, call and stop one proc of 1,024", large, "One of 100", small, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--systems", nargs="*", choices=PLANS, default=list(PLANS))
    parser.add_argument("--workloads", nargs="+", default=[], help="functions of workloads.py and hosts.py")
    parser.add_argument("--results", type=Path, help="add to this file, and report all that is in it")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = flags.results or Path(folder, "results.jsonl")
        for system in flags.systems:
            measure(system, flags.workloads, results)
        print_table(rows(results))


if __name__ == "__main__":
    main()
