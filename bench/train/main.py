"""Training through faults, beside TorchFT and DistributedDataParallel. `make bench` runs it."""

import argparse
import contextlib
import os
import random
import statistics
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

from viceroy import ft
from viceroy.actor import make_credentials
from viceroy.doctor import collectives
from viceroy.train.settings import make_config

TINY = {"model": "tiny", "replicas": 4, "device": "cpu"}
# Gradients of 97 MiB, so that a copy of them stands out from the noise of an interpreter.
WIDE = TINY | {
    "steps": 6,
    "seq_len": 16,
    "micro_batch": 1,
    "shape": {"dim": 512, "layers": 8, "hidden_dim": 1536},
}
MIB = 2**20

Row = tuple[str, str, str, str, str, bool | None]


def milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"


def faster(what: str, own: float, name: str, peer: float, target: int) -> Row:
    shown = milliseconds(own), f"{name} {milliseconds(peer)}", f"{peer / own:.2f}x"
    return what, *shown, f"{target}x", peer >= target * own


def recovery(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    ours, repeated = own_runs.kills(TINY, workdir, flags.kills, random.Random(0))
    theirs = peer_runs.torchft_kills(
        make_config(**TINY, steps=10**6), workdir, flags.peer_kills, random.Random(0)
    )
    yield (
        f"Micro-batches computed twice by survivors, {len(ours)} kills",
        str(repeated),
        "",
        "",
        "0",
        not repeated,
    )
    gaps = [[kill["gap_s"] / kill["step_s"] for kill in kills] for kills in (ours, theirs)]
    shown = [f"{statistics.median(each):.2f} steps (worst {max(each):.2f})" for each in gaps]
    yield (
        "Longest gap around a kill",
        shown[0],
        f"TorchFT {shown[1]}",
        "",
        "1.5 steps",
        statistics.median(gaps[0]) <= 1.5,
    )
    own, peer = (statistics.median(kill["rejoin_s"] for kill in kills) for kills in (ours, theirs))
    yield faster("Kill to the replacement's first commit", own, "TorchFT", peer, 10)


def step(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = TINY | {"steps": 110}
    own_gaps, peer_gaps = [], []
    for _ in range(flags.repeats):  # In turns, so that a slow minute of the machine falls on both.
        own_gaps += peer_runs.gaps(own_runs.plain_run(settings, workdir, len)[peer_runs.WARM_UP_STEPS :])
        peer_gaps += peer_runs.gaps(
            peer_runs.ddp_run(make_config(**settings), workdir, len)[peer_runs.WARM_UP_STEPS :]
        )
    own, peer = statistics.median(own_gaps), statistics.median(peer_gaps)
    yield faster("Fault-free step", own, "DDP", peer, 1)


def exact(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    settings = TINY | {"steps": 25, "micro_batch": 16, "seq_len": 64}
    steps: dict[bool, list[float]] = {False: [], True: []}
    for is_exact in [False, True] * flags.repeats:
        steps[is_exact] += peer_runs.gaps(
            own_runs.plain_run(settings | {"exact": is_exact}, workdir, len)[5:]
        )
    usual, own = map(statistics.median, steps.values())
    shown = milliseconds(own), f"Ordinary {milliseconds(usual)}", f"{own / usual:.2f} steps"
    yield "A step under `--exact`, 1,024 tokens a micro-batch", *shown, "1.3 steps", own <= 1.3 * usual


def faults(workdir: Path, _flags: argparse.Namespace) -> Iterator[Row]:
    own = paced_runs.faults(workdir, 15, random.Random(0))
    for every, target in [(10, 0.9), (5, 0.85)]:
        kept = own["calm"] / (step := own[f"kills_{every}"])
        shown = f"{milliseconds(step)} a step", f"Fault-free {milliseconds(own['calm'])}", f"{kept:.1%}"
        yield f"Speed with a kill every {every} steps, paced", *shown, f"{target:.0%}", kept >= target
    peer = peer_runs.torchft_frozen_seconds(make_config(**TINY, steps=10**6), workdir)
    yield faster("Wait for a frozen replica, paced", own["frozen"], "TorchFT", peer, 3)
    wait = own["lighthouse"] / own["calm"]
    shown = milliseconds(own["lighthouse"]), "", f"{wait:.2f} steps"
    yield "Longest gap around the lighthouse's death, paced", *shown, "3 steps", wait <= 3


def heal(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    free = paced_runs.heals(workdir, 1024, 0, flags.repeats)
    peer = peer_runs.torchft_heal_seconds(make_config(**TINY, steps=10**6), workdir, 1024, flags.repeats)
    yield faster("Heal of 1 GiB, paced", free["seconds"], "TorchFT", peer, 5)
    throttled = paced_runs.heals(workdir, 1024, 1024 * MIB / (10 * paced.STEP_SECONDS * 4 / 3), flags.repeats)
    for what, own in [("that heal", free), (f"one throttled to {throttled['steps']} steps", throttled)]:
        slower = own["during"] / own["before"] - 1
        shown = milliseconds(own["during"]), f"Before it {milliseconds(own['before'])}", f"{slower:+.1%}"
        yield f"Survivors' step during {what}", *shown, "+10%", slower <= 0.1


def on_both(measure: Callable[..., Any], workdir: Path, *arguments: object) -> Iterator[Any]:
    """TorchFT's script with its import changed, and then as it is. Both are restarted cold."""
    for library in ("viceroy.ft", "torchft"):
        with mock.patch.dict(os.environ, LIBRARY=library, VICEROY_TRANSPORT="tcp"):
            yield measure(make_config(**TINY, steps=10**6), workdir, *arguments)


def script_row(what: str, own: float, peer: float) -> Row:
    return *faster(f"A TorchFT script: {what}", own, "TorchFT", peer, 1)[:4], "", None


def script(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    both = list(on_both(peer_runs.torchft_kills, workdir, flags.peer_kills, random.Random(0)))
    for what, key in [("fault-free step", "step_s"), ("longest gap around a kill", "gap_s")]:
        yield script_row(what, *(statistics.median(kill[key] for kill in kills) for kills in both))


def script_paced(workdir: Path, flags: argparse.Namespace) -> Iterator[Row]:
    yield script_row("wait for a frozen replica", *on_both(peer_runs.torchft_frozen_seconds, workdir))
    yield script_row("heal of 1 GiB", *on_both(peer_runs.torchft_heal_seconds, workdir, 1024, flags.repeats))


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
    shared, plain, tls, gloo, copies = map(statistics.median, zip(*turns, strict=True))
    yield faster("All-reduce of 64 MiB among 4", shared, "Gloo", gloo, 3)
    shown = milliseconds(shared), f"Four copies {milliseconds(copies)}", f"{copies / shared:.0%}"
    yield "The same, against the memory's bandwidth", *shown, "70%", copies >= 0.7 * shared
    yield faster("The same over TCP, `--bulk plain`", plain, "Gloo", gloo, 1)
    yield (
        "The same over TLS",
        milliseconds(tls),
        f"Plain {milliseconds(plain)}",
        f"{plain / tls:.2f}x",
        "",
        None,
    )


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
    peer = peak_bytes(lambda on_started: peer_runs.ddp_run(config, workdir, on_started))
    copies = (own - peer) / (4 * config.shape.parameters)
    shown = f"{own / MIB:,.0f} MiB", f"DDP {peer / MIB:,.0f} MiB", f"{copies:+.2f} gradients"
    yield "A trainer's peak memory", *shown, "+1 gradient", copies <= 1
    own = peak_bytes(lambda on_started: own_runs.healing_run(WIDE, workdir, on_started))
    peer = peak_bytes(lambda on_started: peer_runs.lone_run(config, workdir, on_started))
    copies = (own - peer) / (4 * config.shape.parameters)
    shown = f"{own / MIB:,.0f} MiB", f"A plain loop {peer / MIB:,.0f} MiB", f"{copies:+.2f} gradients"
    yield "A donor's peak memory, through a kill and a heal", *shown, "+1.5 gradients", copies <= 1.5


def main() -> None:
    parts = {
        part.__name__: part
        for part in (recovery, faults, heal, step, exact, reduce, memory, script, script_paced)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--peer-kills", type=int, default=10, help="each takes TorchFT several seconds")
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    print("| What | Viceroy | Peer | Ratio | Target | Met |\n|---|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-") as workdir:
        for name in flags.only:
            for *cells, met in parts[name](Path(workdir), flags):
                print("|", " | ".join([*cells, {True: "yes", False: "no", None: ""}[met]]), "|", flush=True)


if __name__ == "__main__":
    main()
