"""From a kill until the replacement contributes, between hosts on slow and distant links, over TLS."""

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "bench/train", "tests/network")]

from namespaces import Cluster, lacks  # noqa: E402
from own_runs import Run  # noqa: E402
from peer_runs import gaps  # noqa: E402
from rows import Row, duration, print_table, spread  # noqa: E402

from viceroy.train.settings import make_config  # noqa: E402

MODEL = "small"
STATE_BYTES = 3 * 4 * make_config(model=MODEL).shape.parameters  # Weights and two moments, in fp32.


def measure(replicas: int, megabits: int, delay_ms: int, kills: int) -> Row:
    rng = random.Random(0)
    with contextlib.ExitStack() as stack:
        workdir, hidden = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        cluster = Cluster(stack, hidden, workdir)
        flags = [
            "--model",
            MODEL,
            "--global-batch",
            4,
            "--replicas",
            replicas,
            "--steps",
            10**6,
            "--device",
            "cpu",
        ]
        flags += cluster.flags(replicas, megabits, delay_ms)
        run = stack.enter_context(
            contextlib.closing(Run(workdir, ["train", *flags], [], {}, before=cluster.inside))
        )
        first = run.wait_for("commit", 0, lambda event: len(event["replicas"]) == replicas)
        run.reach(first["step"] + 4)
        step = statistics.median(gaps(commit["time"] for commit in run.commits()[first["step"] :]))
        took, allowed, waited = [], [], []
        for _ in range(kills):
            victim, pid = rng.choice(list(run.trainers().items()))
            pid = cluster.pid_outside(victim, pid)
            time.sleep(rng.uniform(0, step))
            run.refresh()
            killed_at, start = time.time(), len(run.events)
            os.kill(pid, signal.SIGKILL)
            restart = run.wait_for("healing", start)["time"] - killed_at
            waited.append(run.wait_for("healed", start)["waited"])
            took.append(run.wait_for("rejoined", start)["time"] - killed_at)
            allowed.append(restart + 2 * STATE_BYTES * 8 / (megabits * 1e6) + 3 * step)
    link = f"{megabits} Mbit/s" if megabits < 1000 else f"{megabits / 1000:g} Gbit/s"
    worst = max(each / bound for each, bound in zip(took, allowed, strict=True))
    return Row(
        f"{replicas} replicas, {link}, {delay_ms} ms; a step takes {duration(step)}",
        f"{spread(took)}; the others wait {duration(statistics.median(waited))}",
        f"The bound {spread(allowed)}",
        f"{1 / worst:.2f}",
        "1",
        worst <= 1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--megabits", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--delay-ms", type=int, nargs="+", default=[0, 20], help="each way")
    parser.add_argument("--kills", type=int, default=3)
    flags = parser.parse_args()
    if lack := lacks("tc"):
        sys.exit(f"This benchmark {lack}.")
    cases = itertools.product(flags.replicas, flags.megabits, flags.delay_ms)
    print_table(measure(*case, flags.kills) for case in cases)


if __name__ == "__main__":
    main()
