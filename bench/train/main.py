"""Training through faults, beside TorchFT and DistributedDataParallel. `make bench` runs it."""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import own_runs
import paced
import paced_runs
import peer_runs
from own_runs import over_tcp

from viceroy import ft
from viceroy.actor import make_credentials
from viceroy.doctor import collectives
from viceroy.train.settings import make_config

sys.path.append(str(Path(__file__).parents[1]))
from rows import Row, above, against, print_table, spread

TINY = {"model": "tiny", "replicas": 4, "device": "cpu", "bulk": "plain"}
# Gradients of 97 MiB, so that a copy of them stands out from the noise of an interpreter.
WIDE = TINY | {
    "steps": 6,
    "seq_len": 16,
    "micro_batch": 1,
    "shape": {"dim": 512, "layers": 8, "hidden_dim": 1536},
}
MIB = 2**20


def recovery(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    with over_tcp():
        ours, repeated = own_runs.kills(TINY, workdir, flags.kills, random.Random(0))
    theirs = peer_runs.torchft_kills(
        make_config(**TINY, steps=10**6), workdir, flags.peer_kills, random.Random(0)
    )
    yield Row(
        f"Micro-batches that survivors computed twice, over {len(ours)} kills",
        str(repeated),
        "",
        "",
        "0",
        not repeated,
    )
    gaps = [[kill["gap_s"] / kill["step_s"] for kill in kills] for kills in (ours, theirs)]
    shown = [f"{spread(each, '{:.2f} steps'.format)}; worst {max(each):.1f}" for each in gaps]
    met = statistics.median(gaps[0]) <= 1.5
    yield Row(
        "Longest gap between commits around a kill", shown[0], f"TorchFT {shown[1]}", "", "1.5 steps", met
    )
    own, peer = ([kill["rejoin_s"] for kill in kills] for kills in (ours, theirs))
    yield against("From a kill to the first commit with the replacement's work", own, "TorchFT", peer, 10)
    shared, _ = own_runs.kills(TINY, workdir, flags.peer_kills, random.Random(0))
    yield Row("The same through shared memory", spread([kill["rejoin_s"] for kill in shared]))


def step(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = TINY | {"steps": 110}
    own_gaps, peer_gaps, shared_gaps = [], [], []

    def own() -> list[float]:
        return peer_runs.gaps(own_runs.plain_run(settings, workdir, len)[peer_runs.WARM_UP_STEPS :])

    for _ in range(flags.repeats):  # In turns, so that a slow minute of the machine falls on both.
        shared_gaps += own()
        with over_tcp():
            own_gaps += own()
        peer_gaps += peer_runs.gaps(
            peer_runs.ddp_run(make_config(**settings), workdir, len)[peer_runs.WARM_UP_STEPS :]
        )
    yield against("Fault-free step", own_gaps, "DDP", peer_gaps, 1)
    yield Row("The same through shared memory", spread(shared_gaps))


def exact(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = TINY | {"steps": 25, "micro_batch": 16, "seq_len": 64}
    steps: dict[bool, list[float]] = {False: [], True: []}
    for is_exact in [False, True] * flags.repeats:
        steps[is_exact] += peer_runs.gaps(
            own_runs.plain_run(settings | {"exact": is_exact}, workdir, len)[5:]
        )
    yield above(
        "Step under `--exact`, with 1,024 tokens a micro-batch", steps[True], "Ordinary", steps[False], 0.3
    )


def checkpoints(workdir: Path, _flags: argparse.Namespace) -> Iterator[Row]:
    settings = {"model": "small", "replicas": 2, "device": "cpu", "global_batch": 2, "seq_len": 64}
    text, early, late = own_runs.describe_checkpoints(own_runs.checkpoint_costs(settings, workdir, "4s", 10))
    shown = f"{late:+.2%}; at their closest {early:+.2%}"
    yield Row("Training time that a default checkpoint of 52 MB takes", text, "", shown, "+1%", early <= 0.01)


def faults(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    with over_tcp():
        own = paced_runs.faults(workdir, 15, random.Random(0))
    calm = statistics.mean(own["calm"])
    for every, target in [(10, 0.9), (5, 0.85)]:
        kept = calm / statistics.mean(steps := own[f"kills_{every}"])
        shown = spread(steps), f"With none {spread(own['calm'])}", f"{kept:.1%}", f"{target:.0%}"
        yield Row(f"Step with a kill every {every} steps", *shown, kept >= target)
    peer = peer_runs.torchft_frozen_seconds(make_config(**TINY, steps=10**6), workdir, flags.repeats)
    yield against("Survivors' wait for a frozen replica", own["frozen"], "TorchFT", peer, 3)
    wait = statistics.median(own["lighthouse"]) / calm
    shown = spread(own["lighthouse"]), "", f"{wait:.2f} steps", "3 steps"
    yield Row("Longest gap around the lighthouse's death", *shown, wait <= 3)


def heal(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    rate = 1024 * MIB / (10 * paced.STEP_SECONDS * 4 / 3)
    with over_tcp():
        free, throttled = (paced_runs.heals(workdir, 1024, each, flags.repeats) for each in (0, rate))
    peer = peer_runs.torchft_heal_seconds(make_config(**TINY, steps=10**6), workdir, 1024, flags.repeats)
    yield against("Heal of 1 GiB", free["seconds"], "TorchFT", peer, 5)
    shared = paced_runs.heals(workdir, 1024, 0, flags.repeats)
    yield Row("The same through shared memory", spread(shared["seconds"]))
    slow = f"one throttled to {statistics.median(throttled['steps'])} steps"
    for what, own in [("that heal", free), (slow, throttled)]:
        yield above(f"Survivors' step during {what}", own["during"], "Before it", own["before"], 0.1)


def on_both(measure: Callable[..., Any], workdir: Path, *arguments: object) -> Iterator[Any]:
    """TorchFT's script with its import changed, and then as it is. Both are restarted cold."""
    for library in ("viceroy.ft", "torchft"):
        with mock.patch.dict(os.environ, LIBRARY=library, VICEROY_TRANSPORT="tcp"):
            yield measure(make_config(**TINY, steps=10**6), workdir, *arguments)


def script(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    both = list(on_both(peer_runs.torchft_kills, workdir, flags.peer_kills, random.Random(0)))
    own, peer = ([kills[0]["step_s"]] for kills in both)
    yield against("Fault-free step", own, "TorchFT", peer)
    own, peer = ([kill["gap_s"] for kill in kills] for kills in both)
    yield against("Survivors' longest gap around a kill", own, "TorchFT", peer)


def script_paced(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    own, peer = on_both(peer_runs.torchft_frozen_seconds, workdir, flags.repeats)
    yield against("Survivors' wait for a frozen replica, paced", own, "TorchFT", peer)
    own, peer = on_both(peer_runs.torchft_heal_seconds, workdir, 1024, flags.repeats)
    yield against("From a new Manager to its first work, with 1 GiB of state, paced", own, "TorchFT", peer)


def copy_seconds(size: int, ranks: int) -> float:
    """The least that an all-reduce must move: each rank's input is read once, and its result written once."""
    pairs = [(np.ones(size, np.uint8), np.ones(size, np.uint8)) for _ in range(ranks)]
    times = []
    with ThreadPoolExecutor(ranks) as pool:
        for _ in range(21):
            start = time.perf_counter()
            list(pool.map(lambda pair: np.copyto(*pair), pairs))
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def reduce(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    networks = [None, *(ft.Network(make_credentials(), bulk, transport="tcp") for bulk in ("plain", "tls"))]
    turns = [
        (
            *(collectives.our_seconds(64 << 20, 4, False, 21, network) for network in networks),
            peer_runs.gloo_all_reduce_seconds(workdir),
            copy_seconds(64 << 20, 4),
        )
        for _ in range(flags.repeats)
    ]
    shared, plain, tls, gloo, copies = zip(*turns, strict=True)
    yield against("All-reduce of 64 MiB among 4", shared, "Gloo", gloo, 3)
    yield against("The same, against the memory's bandwidth", shared, "A copy for each rank", copies, 0.7)
    yield against("The same over TCP, with `--bulk plain`", plain, "Gloo", gloo, 1)
    yield against("The same over TLS", tls, "Plain", plain)


def peak_bytes(run: Callable[[Callable[[list[int]], None]], object]) -> int:
    """The most that a trainer holds: all its anonymous memory, even what it still shares with the process
    that it was forked from, and its proportional share of shared memory."""
    pids: list[int] = []
    peaks = [0]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            for pid in pids:
                with contextlib.suppress(OSError):
                    lines = [
                        line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
                    ]
                    peaks.append(1024 * sum(int(x[1]) for x in lines if x[0] in ("Anonymous:", "Pss_Shmem:")))

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        run(pids.extend)
    finally:
        done.set()
        sampler.join()
    return max(peaks)


def memory(workdir: Path, _flags: argparse.Namespace) -> Iterator[Row]:
    config = make_config(**WIDE)
    own = peak_bytes(lambda on_started: own_runs.plain_run(WIDE, workdir, on_started))
    unsaved = WIDE | {"checkpoint_every": "off", "snapshots": "off"}
    without = peak_bytes(lambda on_started: own_runs.plain_run(unsaved, workdir, on_started))
    peer = peak_bytes(lambda on_started: peer_runs.ddp_run(config, workdir, on_started))
    copies = (own - peer) / (4 * config.shape.parameters)
    shown = f"{own / MIB:,.0f} MiB", f"DDP {peer / MIB:,.0f} MiB", f"{copies:+.2f} gradients"
    yield Row("A trainer's peak memory, with 97 MiB of gradients", *shown, "+1", copies <= 1)
    copies = (without - peer) / (4 * config.shape.parameters)
    shown = f"{without / MIB:,.0f} MiB", f"DDP {peer / MIB:,.0f} MiB", f"{copies:+.2f} gradients"
    yield Row("The same with no checkpoint or snapshot", *shown, "+1", copies <= 1)
    own = peak_bytes(lambda on_started: own_runs.healing_run(unsaved, workdir, on_started))
    peer = peak_bytes(lambda on_started: peer_runs.lone_run(config, workdir, on_started))
    copies = (own - peer) / (4 * config.shape.parameters)
    shown = f"{own / MIB:,.0f} MiB", f"A plain loop {peer / MIB:,.0f} MiB", f"{copies:+.2f} gradients"
    yield Row("A donor's, through a kill and a heal, with neither", *shown, "+1.5", copies <= 1.5)


def main() -> None:
    parts = {
        part.__name__: part
        for part in (recovery, faults, heal, step, exact, checkpoints, reduce, memory, script, script_paced)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--peer-kills", type=int, default=10, help="each takes TorchFT several seconds")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-") as workdir:
        print_table(row for name in flags.only for row in parts[name](Path(workdir), flags))


if __name__ == "__main__":
    main()
