"""One replica that goes on from its snapshots, beside `torchrun --max-restarts` with checkpoints."""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))
sys.path.append(str(Path(__file__).parents[2] / "tests/support"))

import restores
import torch
from rows import Row, duration, print_table, spread
from runs import Run, command, parent_of

from viceroy.train.settings import make_config

Train = Callable[..., Run]
BUDGET = 0.01  # The share of the time that the peer's checkpoints may take.
PEER_TRIALS = 3
LINK_BYTES_A_SECOND = 125e6
LARGE = {"model": "llama3.2-1b", "device": "gpu", "precision": "bf16", "seq_len": 2048, "micro_batch": 4}
SMALL = {"model": "small", "device": "cpu", "seq_len": 128, "micro_batch": 4}
ENDLESS = ["--steps", 10**6, "--checkpoint-every", "off"]


@contextlib.contextmanager
def runs_in_a_folder() -> Iterator[tuple[Train, Path]]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="viceroy-bench-")))

        def train(*flags: object, **options: Any) -> Run:
            return stack.enter_context(contextlib.closing(Run(folder, *flags, **options)))

        yield train, folder


def flags_of(settings: dict[str, Any]) -> list[object]:
    return [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]


def mean_step(run: Run, warm_up: int, steps: int) -> float:
    times = [run.wait_for("commit")["time"] for _ in range(warm_up + steps + 1)]
    return (times[-1] - times[warm_up]) / steps


def copies_in_memory(holder: int, part_bytes: float) -> float:
    return sum(512 * file.stat().st_blocks for file in restores.snapshot_files(holder)) / part_bytes


def kill_once(run: Run, pid: int, step: float) -> dict[str, Any]:
    """At a random moment of a step. The time lost is all but one step between two new steps."""
    time.sleep(random.uniform(0, step))
    killed = time.time()
    os.kill(pid, signal.SIGKILL)
    restored = run.wait_for("restored")
    committed = run.wait_for("commit")["time"]
    lost = run.wait_for("caught_up")["seconds"] - step
    times = [killed, run.all("failure")[-1]["time"], restored["time"], committed]
    phases = [after - before for before, after in itertools.pairwise(times)]
    return restored | {
        "committed": committed,
        "to_commit": committed - killed,
        "lost": lost,
        "phases": phases,
    }


def kills(run: Run, count: int, step: float) -> list[dict[str, Any]]:
    outcomes = []
    for _ in range(count):
        outcomes.append(kill_once(run, run.pid("trainer"), step))
        for _ in range(3):
            run.wait_for("commit")
    return outcomes


def peer(settings: dict[str, Any]) -> tuple[float, float, float, float]:
    """Its step, a checkpoint's write, the pause between two that costs `BUDGET`, and a restart."""
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-") as folder:
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--max-restarts=1",
            "--monitor-interval=0.1",
        ]
        script = [str(Path(__file__).with_name("peer.py")), folder, json.dumps(settings)]
        place = ["--nproc-per-node=1", "--master-addr=127.0.0.1"]
        ended = subprocess.run([*torchrun, *place, *script], capture_output=True, text=True, check=False)
        if ended.returncode:
            raise RuntimeError(ended.stderr)
        notes = [line.split() for line in Path(folder, "times").read_text().splitlines()]
    gaps: dict[str, list[float]] = {}
    for (_, before), (what, after) in itertools.pairwise(notes):
        gaps.setdefault(what, []).append(float(after) - float(before))
    step, write = statistics.median(gaps["calm"]), sum(gaps["saving"])
    pause = max(write, (write - step * len(gaps["saving"])) / BUDGET)
    (restart,) = gaps["restarted"]
    return step, write, pause, restart


def kill_rows(outcomes: list[dict[str, Any]], settings: dict[str, Any], most: float | None) -> Iterator[Row]:
    repeated = max(each["repeated"] for each in outcomes)
    yield Row(
        f"The most committed steps repeated, in {len(outcomes)} kills",
        str(repeated),
        "",
        "",
        "1",
        repeated <= 1,
    )
    own, lost = ([each[key] for each in outcomes] for key in ("to_commit", "lost"))
    trials = [peer(settings) for _ in range(PEER_TRIALS)]
    step, write, affordable, restart = map(statistics.median, zip(*trials, strict=True))
    restarts = spread([trial[-1] for trial in trials])
    shown = spread(own), f"torchrun {restarts}", f"{restart / statistics.median(own):.3g}"
    met = not most or statistics.median(own) <= most
    yield Row("From a kill to the next commit", *shown, duration(most) if most else "", met)
    phases = (statistics.median(each) for each in zip(*(each["phases"] for each in outcomes), strict=True))
    yield Row(
        "Of that: the process's end; the restart and restore; the first step",
        "; ".join(map(duration, phases)),
    )
    pauses = {"Time lost to a kill": affordable, "The same, if the peer's saves cost it nothing": write}
    for (name, pause), target in zip(pauses.items(), (10 if most else 0, 0), strict=True):
        # A kill finds the last whole checkpoint, on average, half a pause and one write behind.
        peer_lost = restart - step + pause / 2 + write
        ratio = peer_lost / statistics.mean(lost)
        theirs = f"torchrun {duration(peer_lost)}, saving every {duration(pause)}"
        yield Row(name, spread(lost), theirs, f"{ratio:.3g}", str(target or ""), ratio >= target)


def cost_row(tokens: int, own: float, plain: float, most: float) -> Row:
    extra = own / plain - 1
    shown = f"{own * 1e3:,.1f} ms", f"No snapshots {plain * 1e3:,.1f} ms", f"{extra:+.1%}"
    return Row(
        f"Fault-free step of {tokens:,} tokens",
        *shown,
        f"{most:+.0%}" * bool(most),
        not most or extra <= most,
    )


def one_rank(settings: dict[str, Any], tokens: int, steps: int, most: float, count: int = 0) -> Iterator[Row]:
    """With a `count`, the run is then killed so many times."""
    settings = settings | {"global_batch": tokens // settings["seq_len"]}
    flags, warm_up = [*flags_of(settings), "--replicas", 1, *ENDLESS], max(8, steps // 3)
    with runs_in_a_folder() as (train, _):
        plain = mean_step(train(*flags, "--snapshots", "off"), 3, min(steps, 24))
    with runs_in_a_folder() as (train, _):
        run = train(*flags, patience=600)
        step = mean_step(run, warm_up, steps)
        yield cost_row(tokens, step, plain, most)
        copies = copies_in_memory(run.pid("snapshots"), 12 * make_config(**settings).shape.parameters)
        outcomes = kills(run, count, step)
    if count:
        yield Row("Host memory, in copies of the state", f"{copies:.2f}", "", "", "2", round(copies, 1) <= 2)
        yield from kill_rows(outcomes, settings, 4.0 if settings["device"] == "gpu" else None)


@contextlib.contextmanager
def workers(count: int, folder: Path) -> Iterator[list[tuple[str, subprocess.Popen]]]:
    command("credentials", folder)
    with contextlib.ExitStack() as stack:
        started = []
        for index in range(count):
            address = f"tcp://127.0.0.1:{26700 + index}"
            worker = [sys.executable, "-m", "viceroy", "worker", address, "--credentials", str(folder)]
            process = stack.enter_context(subprocess.Popen(worker, stdout=subprocess.DEVNULL))
            stack.callback(process.terminate)
            started.append((address, process))
        yield started


@contextlib.contextmanager
def slow_loopback() -> Iterator[None]:
    """Only in a network namespace that has nothing else, as `scripts/isolated.sh` makes."""
    interfaces = [line.split(":")[0].strip() for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    if any(name.startswith(("eth", "en", "wl", "ib")) for name in interfaces):
        sys.exit("This slows the loopback interface, so run it under scripts/isolated.sh.")
    rate = ["tbf", "rate", f"{8 * LINK_BYTES_A_SECOND:.0f}bit", "burst", "256kb", "latency", "100ms"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *rate], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def lost_hosts() -> Iterator[Row]:
    """Four hosts and a spare, over TLS, all on one link of 1 Gbit/s."""
    settings = SMALL | {"global_batch": 4, "seq_len": 32}
    before = ["env", "VICEROY_TRANSPORT=tcp"]
    with slow_loopback(), runs_in_a_folder() as (train, folder), workers(5, folder / "keys") as hosts:
        addresses = ",".join(address for address, _ in hosts)
        cluster = ["--workers", addresses, "--credentials", folder / "keys", *restores.FOUR_HOSTS]
        with contextlib.closing(
            train(*flags_of(settings), *cluster, *ENDLESS, before=before, patience=900)
        ) as run:
            step = mean_step(run, 3, 6)
            copies = copies_in_memory(run.pid("snapshots"), 3 * make_config(**settings).shape.parameters)
            yield Row("Host memory with parity among 4 hosts", f"{copies:.2f}", "", "", "under 4", copies < 4)
            restart = statistics.median(each["to_commit"] for each in kills(run, 3, step))
            for name in ("a spare host", "a new host, which must import torch"):
                for _ in range(4):
                    run.wait_for("commit")
                # A worker whose agent is killed starts another, which is a host with nothing on it.
                lost = hosts[2][1].pid if "spare" in name else parent_of(run.pid("trainer", rank=1))
                outcome = kill_once(run, lost, step)
                if outcome["tier"] != "parity":
                    raise RuntimeError(f"the run went back to {outcome}")
                new_hosts = [e["time"] for e in run.all("proc_started") if e["role"] == "host"]
                arrival = max(outcome["committed"] - outcome["to_commit"], *new_hosts)
                rebuilt = run.all("snapshot_rebuilt")[-1]
                own, link = outcome["committed"] - arrival, rebuilt["bytes"] / LINK_BYTES_A_SECOND
                shown = f"{duration(own)}; the rebuild {duration(rebuilt['seconds'])}"
                parts = f"A restart {duration(restart)}; {rebuilt['bytes'] / 1e6:.0f} MB in {duration(link)}"
                bound = restart + 1.5 * link
                yield Row(
                    f"From the arrival of {name}, to the next commit",
                    shown,
                    parts,
                    "",
                    duration(bound),
                    own <= bound,
                )


def mixed_faults(count: int) -> Iterator[Row]:
    with runs_in_a_folder() as (train, _):
        same, run = restores.through_mixed_faults(train, count, patience=3000)
    tiers = ", ".join(f"{times} from {tier}" for tier, times in restores.tiers(run).most_common())
    shown = f"{'The same' if same else 'Other'} bits; restores: {tiers}"
    yield Row(
        f"Weights after {count} mixed faults, 4 ranks on 4 hosts", shown, "", "", "the fault-free bits", same
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="the 1B model, in place of the rows for the CPU")
    parser.add_argument("--only", nargs="+", choices=["kills", "short", "hosts", "faults"])
    parser.add_argument("--faults", type=int, default=100)
    flags = parser.parse_args()
    random.seed(0)
    parts = {
        "kills": one_rank(SMALL, 1024, 20, 0, count=7),
        "hosts": lost_hosts(),
        "faults": mixed_faults(flags.faults),
    }
    if flags.gpu:
        parts = {"kills": one_rank(LARGE, 32768, 10, 0.01, count=3), "short": one_rank(LARGE, 8192, 60, 0.02)}
    chosen = [rows for name, rows in parts.items() if name in (flags.only or parts)]
    print_table(itertools.chain(*chosen) if not flags.gpu or torch.cuda.is_available() else [])


if __name__ == "__main__":
    main()
