"""Training on hosts with slow, distant and lossy links, through faults that overlap. See docs/benchmarks.md.

It exits with status 1 if a run fails, ends with other bits than a run with no fault, or leaks.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT / folder) for folder in ("bench", "tests/support", "tests/network", "tests/job")]

from cluster import Training  # noqa: E402
from faults import OF_LONG_LIVED, OTHERS, OUTAGE_SECONDS, Faults  # noqa: E402
from namespaces import Cluster, lacks  # noqa: E402
from rows import Row, duration, print_table, spread  # noqa: E402
from vitals import SLACK, Vitals  # noqa: E402
from ways import WAYS, Way  # noqa: E402

LINK = {"delay_ms": 2, "loss": 0.001}
DISK_BYTES = 256 << 20
INJECT_EVERY = 12  # Seconds. Most recoveries are over by then, and so can be timed.
PATIENCE = 900  # For one recovery. After a hang, that takes --step-timeout.


class Soak:
    """Pairs of faults from outside, while `--fault` causes others inside the trainers."""

    def __init__(self, way: Way, run: Training, faults: Faults, rng: random.Random) -> None:
        self._way, self._run, self._faults, self._rng = way, run, faults, rng
        self._caused: collections.Counter[str] = collections.Counter()
        self._read, self._furthest, self._injected_at = 0, 0, 0.0
        self.vitals = Vitals()
        self.recoveries: list[tuple[float, list[str]]] = []

    @property
    def counts(self) -> collections.Counter[str]:
        return self._caused + collections.Counter(
            f"--fault {e['kind']}" for e in self._run.all("fault_injected")
        )

    def recover(self) -> float:
        """Waits until all replicas have taken part in three steps that the run never had.

        Returns how long the first of them came after this call, or after the last `--fault` before it.
        """
        began, waits = time.time(), []
        self._run.extend_patience()

        def whole() -> bool:
            if self._run.process.poll() is not None:
                raise RuntimeError(f"the run has ended\n{self._run.output[-3000:]}")
            staying = self._way.replicas - len(self._run.all("retired"))
            for event in self._run.events[self._read :]:
                if event["event"] == "fault_injected":
                    self._injected_at = event["time"]
                if event["event"] == "commit" and event["step"] > self._furthest:
                    self._furthest = event["step"]
                    if event["time"] > began and len(event["replicas"]) == staying:
                        waits.append(event["time"] - max(began, self._injected_at))
            self._read = len(self._run.events)
            return len(waits) >= 3

        self._run.wait_until(whole)
        return waits[0]

    def pair(self, kinds: list[str]) -> None:
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                with contextlib.suppress(LookupError, ProcessLookupError, FileNotFoundError):
                    stack.enter_context(self._faults.cause(kind))
                    self._caused[kind] += 1
                    time.sleep(self._rng.uniform(0, 0.6) * (kind is kinds[0]))
            self._faults.outage(kinds)
        self.recoveries.append((self.recover(), kinds))
        print(self.counts.total(), *kinds, duration(self.recoveries[-1][0]), file=sys.stderr)

    def until(self, count: int, kinds: tuple[str, ...]) -> Iterator[None]:
        """Yields after each pair."""
        pairs = list(itertools.permutations(kinds, 2))
        for pair in itertools.cycle(self._rng.sample(pairs, len(pairs))):
            if self.counts.total() >= count:
                return
            yield self.pair(list(pair))


@contextlib.contextmanager
def small_disk(name: str) -> Iterator[Path]:
    """What the run has left on it is kept in runs/soak-failed if anything goes wrong."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", folder], check=True)
        try:
            yield Path(folder)
        except BaseException:
            shutil.rmtree(kept := ROOT / "runs/soak-failed" / name, ignore_errors=True)
            with contextlib.suppress(shutil.Error):
                shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("filling"))
            raise
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def soak(way: Way, count: int, seed: int, hangs: bool) -> Iterator[Row]:
    """In the second half the long-lived processes are spared, so that a leak in them would show."""
    rng = random.Random(seed)
    with contextlib.ExitStack() as stack:
        scratch, hidden, elsewhere = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(3)
        )
        disk = stack.enter_context(small_disk(way.title))
        cluster = Cluster(stack, hidden, scratch)
        flags, options = way.options(disk)
        # Each new controller begins the list again, so the last kinds come only in the second half.
        last_kinds = [kind for kind in way.last_kinds if hangs or kind != "hang"]
        kinds = [*rng.sample(way.kinds, len(way.kinds)) * max(1, count // 8 // len(way.kinds)), *last_kinds]
        kinds += way.kinds * (count // len(way.kinds))
        flags += [
            *cluster.flags(way.hosts, way.megabits, **LINK),
            "--fault",
            ",".join(kinds),
            "--fault-every",
            INJECT_EVERY,
        ]
        began = time.time()
        run = Training(disk, *flags, "--detach", before=cluster.inside, patience=PATIENCE, **options)
        stack.callback(run.close)
        run.wait_for("checkpoint")
        (each := Soak(way, run, faults := Faults(run, cluster, disk, rng), rng)).recover()
        times = [commit["time"] for commit in run.all("commit")]
        cold_start = times[0] - began
        step = statistics.median(after - before for before, after in itertools.pairwise(times))
        for _ in each.until(count // 2, OF_LONG_LIVED + OTHERS):
            pass
        for _ in each.until(count, OTHERS):
            each.vitals.sample(faults.long_lived())
        counts = each.counts
        steps, same = way.finish(run, disk, elsewhere)
        if not same:
            raise RuntimeError(f"step {steps} has other bits than with no fault, after {dict(counts)}")
    print(dict(counts), file=sys.stderr)
    faults_had = f"{counts.total():,} faults of {len(counts)} kinds and {steps:,} steps"
    yield Row(f"{way.title}: weights after {faults_had}", "The same bits", "A run with no fault")
    yield Row("Its state's time on a link", duration(way.state_seconds), f"A step {duration(step)}")
    yield recovery_row(each.recoveries, cold_start + 2 * way.state_seconds + 3 * step)
    yield growth_row(each.vitals)


def recovery_row(recoveries: list[tuple[float, list[str]]], restart: float) -> Row:
    """After an outage, TCP may wait as long again before it retransmits."""
    seconds = [each for each, _ in recoveries]
    worst, kinds = max(recoveries)
    bound = restart + OUTAGE_SECONDS[1]
    shown = f"{spread(seconds)}; worst {duration(worst)}, after {' and '.join(kinds)}"
    return Row(
        "From a pair's end until a new step with all replicas",
        shown,
        "",
        "",
        duration(bound),
        worst <= bound,
    )


def growth_row(vitals: Vitals) -> Row:
    growth = vitals.growth()
    shown = ", ".join(f"{rise:g} {what}" for what, (rise, _) in growth.items())
    if grown := {what: each for what, each in growth.items() if each[0] > SLACK[what]}:
        raise RuntimeError(f"processes have grown: {grown}")
    return Row("The most that a long-lived process grew", shown or "Too few faults to tell")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--faults", type=int, default=340, help="for each way of training")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--no-long-hangs", action="store_true", help="leave out those that take --step-timeout"
    )
    flags = parser.parse_args()
    if lack := lacks("tc", "nft"):
        sys.exit(f"The soak {lack}.")
    if os.getpid() != 2:  # In these namespaces it may mount, and all that it starts ends with it.
        inside = ["unshare", "--map-root-user", "--mount", "--pid", "--kill-child", "--mount-proc"]
        reaper = ["sh", "-c", '"$@"; exit', "sh"]
        os.execvp("unshare", [*inside, *reaper, sys.executable, *sys.argv])
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    runs = (soak(WAYS[name], flags.faults, flags.seed, not flags.no_long_hangs) for name in flags.only)
    print_table(itertools.chain.from_iterable(runs))


if __name__ == "__main__":
    main()
