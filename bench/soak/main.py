"""Training on hosts with slow, distant and lossy links, through faults that overlap. See docs/benchmarks.md.

It exits with status 1 if a run fails, ends with other bits than a run with no fault, or leaks.
"""

import argparse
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
from faults import OF_LONG_LIVED, OTHERS, Faults  # noqa: E402
from namespaces import Cluster, lacks  # noqa: E402
from pairs import Soak, growth_row, recovery_row  # noqa: E402
from rows import Row, duration, print_table  # noqa: E402
from ways import WAYS, Way  # noqa: E402

LINK = {"delay_ms": 2, "loss": 0.001}
DISK_BYTES = 256 << 20
INJECT_EVERY = 12  # Seconds. Most recoveries are over by then, and so can be timed.
PATIENCE = 900  # For one recovery. After a hang, that takes --step-timeout.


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
        (each := Soak(way.replicas, run, faults := Faults(run, cluster, disk, rng), rng)).recover()
        times = [commit["time"] for commit in run.all("commit")]
        cold_start = times[0] - began
        step = statistics.median(after - before for before, after in itertools.pairwise(times))
        for _ in each.until(lambda: each.counts.total() >= count // 2, OF_LONG_LIVED + OTHERS):
            pass
        for _ in each.until(lambda: each.counts.total() >= count, OTHERS):
            each.vitals.sample(faults.long_lived())
        counts = each.counts
        steps, same = way.finish(run, disk, elsewhere)
        if not same:
            raise RuntimeError(f"step {steps} has other bits than with no fault, after {dict(counts)}")
    print(dict(counts), file=sys.stderr)
    faults_had = f"{counts.total():,} faults of {len(counts)} kinds and {steps:,} steps"
    yield Row(f"{way.title}: weights after {faults_had}", "The same bits", "A run with no fault")
    yield Row("Its state's time on a link", duration(way.state_seconds), f"A step {duration(step)}")
    yield recovery_row(each.recoveries, cold_start, way.state_seconds, step)
    yield growth_row(each.vitals)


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
