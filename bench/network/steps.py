"""Training steps of replicas that share one GPU, and talk over loopback as they would between hosts."""

import argparse
import json
import os
import random
import signal
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peer_runs
from own_runs import Run, train
from peer_runs import gaps
from rows import Row, above, duration, spread

from viceroy.train.settings import make_config

TCP = {"VICEROY_TRANSPORT": "tcp"}


def _settings(flags: argparse.Namespace, replicas: int, layers: int = 0, **more: Any) -> dict[str, Any]:
    """Llama 3.2 1B with four samples of 2,048 tokens for each replica. More fit with fewer layers."""
    model = {"model": "llama3.2-1b", "device": "gpu", "seq_len": 2048} | (
        {"shape": {"layers": layers}} if layers else {}
    )
    model = {"model": "tiny", "device": "cpu", "seq_len": 16} if flags.tiny else model
    return (
        model | {"replicas": replicas, "micro_batch": 1, "global_batch": 4 * replicas, "steps": 10**6} | more
    )


def _library(flags: argparse.Namespace) -> dict[str, str]:
    return {"reduce": "gloo" if flags.tiny else "nccl", "bulk": "plain"}


def _next_steps(run: Run, replicas: int, count: int) -> list[float]:
    """Seconds from each commit to the next, from the next one in which all replicas take part."""
    run.refresh()
    first = run.wait_for("commit", len(run.events), lambda commit: len(commit["replicas"]) == replicas)
    run.wait_for("commit", 0, lambda _: len(run.commits()) > run.commits().index(first) + count)
    return gaps(commit["time"] for commit in run.commits()[run.commits().index(first) :][: count + 1])


def _wait_for_library(run: Run, start: int) -> None:
    run.wait_for("route", start, lambda event: event["gradients"] != event["heals"])


def tls(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    steps = []
    for variables in (TCP, {}):
        with train(_settings(flags, 2), workdir, **variables) as run:
            run.reach(3)
            steps.append(_next_steps(run, 2, 6))
    extra = statistics.median(steps[0]) - statistics.median(steps[1])
    shown = spread(steps[0]), f"GPU IPC {spread(steps[1])}", f"+{duration(extra)}", "+0.5 s"
    yield Row("A step of two 1B replicas over TLS", *shown, extra <= 0.5)


def nccl(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = _settings(flags, 2)
    folder = workdir / "trace"
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    with train(
        settings | _library(flags), workdir, "overlap", PYTHONPATH=path, TRACE_FOLDER=str(folder)
    ) as run:
        _wait_for_library(run, 0)
        own = _next_steps(run, 2, 4)
        folder.mkdir()
        run.wait_for("commit", len(run.events), lambda _: len(list(folder.glob("*.summary"))) == 2)
    ddp = gaps(peer_runs.ddp_run(make_config(**settings | {"steps": 7}), workdir, len)[2:])
    yield above("The same through NCCL, on sockets", own, "DistributedDataParallel", ddp, 0.01)
    early, buckets, lead = max(json.loads(each.read_text()) for each in folder.glob("*.summary"))
    shown = f"{early} of {buckets} buckets; the first by {duration(lead)}"
    yield Row("Handed to NCCL before the backward pass ends, in a trace", shown, target="Some", met=early > 0)


def _gaps_at_kills(run: Run, count: int, through_library: bool) -> tuple[list[float], float]:
    """The time from the last commit before each kill to the first after it, less a step, and that step."""
    rng, extra, steps, start = random.Random(0), [], [], 0
    for _ in range(count):
        _wait_for_library(run, start) if through_library else run.reach(3)
        steps += _next_steps(run, 3, 2)
        time.sleep(rng.uniform(0, statistics.median(steps)))
        run.refresh()
        os.kill(run.trainers()[2], signal.SIGKILL)
        after = run.wait_for("commit", len(run.events), lambda commit: len(commit["replicas"]) == 2)
        before = run.commits()[run.commits().index(after) - 1]
        extra.append(after["time"] - before["time"] - statistics.median(steps))
        start = run.events.index(run.wait_for("rejoined", run.events.index(before)))
    return extra, statistics.median(steps)


def kills(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = _settings(flags, 3, layers=2, bulk="plain")
    with train(settings | _library(flags), workdir, **TCP) as run:
        library, step = _gaps_at_kills(run, flags.repeats, True)
    with train(settings, workdir, **TCP) as run:
        own, own_step = _gaps_at_kills(run, flags.repeats, False)
    more = (statistics.median(library) - statistics.median(own)) / own_step
    yield Row(
        "Survivors' gap at a kill on NCCL, less a step: three replicas of two of those layers",
        f"{spread(library)}; a step takes {duration(step)}",
        f"Viceroy's own path {spread(own)}; a step takes {duration(own_step)}",
        f"{more:+.2f} steps",
        "+1",
        more < 1,
    )


def diloco(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    def cycles(options: dict[str, Any], **variables: str) -> list[float]:
        settings = _settings(flags, 2, layers=4, sync="diloco", sync_every=20, global_batch=4, diloco=options)
        with train(settings, workdir, **variables) as run:
            run.reach(60)
        return gaps(commit["time"] for commit in run.commits() if commit["step"] % 20 == 0)

    base = cycles({})
    for what, options in [
        ("in one piece", {}),
        ("in 4 fragments, 4 steps ahead", {"fragments": 4, "delay": 4, "carry": True}),
    ]:
        row = above(
            f"20 steps of DiLoCo with four of those layers, synced over TLS {what}",
            cycles(options, **TCP),
            "GPU IPC",
            base,
            0.03,
        )
        yield row if options else row._replace(target="", met=True)
