"""Faults and heals on the paced workload."""

import contextlib
import itertools
import os
import random
import signal
import statistics
import time
from pathlib import Path

from own_runs import Run
from peer_runs import WARM_UP_STEPS, gaps

from viceroy.orchestrator import scale_socket


def _start(workdir: Path, replicas: int, **variables: object) -> contextlib.closing[Run]:
    script = Path(__file__).with_name("paced.py")
    command = ["run", "--replicas", replicas, "--bulk", "plain"]
    return contextlib.closing(Run(workdir, command, [script], {"INITIAL_HOLDERS": replicas, **variables}))


def _steps(run: Run, count: int) -> list[float]:
    """The times of the last commit and of that many more."""
    run.refresh()
    first = len(run.commits())
    run.reach(first + count)
    return [commit["time"] for commit in run.commits()[first - 1 : first + count]]


def _until_all_take_part(run: Run, replicas: int) -> None:
    run.wait_for("commit", len(run.events), lambda event: len(event["replicas"]) == replicas)


def faults(workdir: Path, kills: int, rng: random.Random) -> dict[str, list[float]]:
    """Seconds: calm steps, the mean step from each kill to the next, and the longest gap at other faults."""
    with _start(workdir, 4) as run:
        run.reach(WARM_UP_STEPS)
        step = statistics.mean(calm := gaps(_steps(run, 20)))

        def strike(pid: int, number: int, steps: int) -> list[float]:
            first = len(run.commits())
            time.sleep(rng.uniform(0, step))
            os.kill(pid, number)
            run.reach(first + steps)
            return gaps(commit["time"] for commit in run.commits()[first - 1 : first + steps])

        def victim() -> int:
            return rng.choice(list(run.trainers().values()))

        results = {"calm": calm}
        for every in (10, 5):
            results[f"kills_{every}"] = [
                statistics.mean(strike(victim(), signal.SIGKILL, every)) for _ in range(kills)
            ]
        frozen, lighthouse = [], []
        for _ in range(5):
            _until_all_take_part(run, 4)
            frozen.append(max(strike(pid := victim(), signal.SIGSTOP, 3)))
            os.kill(pid, signal.SIGCONT)
            _until_all_take_part(run, 4)
            pids = [event["pid"] for event in run.events if event.get("role") == "lighthouse"]
            lighthouse.append(max(strike(pids[-1], signal.SIGKILL, 3)))
        return results | {"frozen": frozen, "lighthouse": lighthouse}


def heals(workdir: Path, mebibytes: int, rate: float, count: int) -> dict[str, tuple[float, ...]]:
    """A fourth replica joins three. The seconds from its Job's start to the first commit with its work, the
    heal's steps, and their step before and during it."""
    results = []
    with _start(workdir, 3, BALLAST_MIB=mebibytes, HEAL_RATE=rate) as run:
        run.reach(3)
        for _ in range(count):
            before = statistics.mean(gaps(_steps(run, 6)))
            start = len(run.events)
            scale_socket.scale(run.folder / "run", 4)
            healed = run.wait_for("healed", start)
            if healed["bytes"] < mebibytes << 20:
                raise RuntimeError("the heal did not carry the whole state")
            committed = run.wait_for("commit", start, lambda commit: len(commit["replicas"]) == 4)["time"]
            began = healed["time"] - healed["seconds"]
            seconds = committed - float((run.folder / "trace").read_text())
            during = [
                later["time"] - earlier["time"]
                for earlier, later in itertools.pairwise(run.commits())
                if later["time"] > began and later["step"] <= healed["step"]
            ]
            results.append((seconds, len(during), before, statistics.mean(during)))
            scale_socket.scale(run.folder / "run", 3)
            run.wait_for("left", start)
            _steps(run, 2)
    return dict(zip(["seconds", "steps", "before", "during"], zip(*results, strict=True), strict=True))
