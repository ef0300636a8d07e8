"""What a run's long-lived processes hold, sampled after each fault."""

import collections
import contextlib
import os
import re
import statistics
import subprocess
from collections.abc import Iterable
from pathlib import Path

LEAST_SAMPLES = 15
# How far the median of a life's last third may lie above that of its second.
SLACK = {"KiB": 2048, "shared KiB": 512, "descriptors": 3, "threads": 1}
# Of the whole machine. Each trainer caches a little more or less than the one that it replaces.
SLACK |= {"MiB on the card": 1024, "MiB in memory files": 1024}


def _fields(path: str) -> dict[str, int]:
    return {name: int(value) for name, value in re.findall(r"(\w+):\s+(\d+)", Path(path).read_text())}


def measure(pid: int) -> dict[str, int]:
    status = _fields(f"/proc/{pid}/status")
    return {
        "KiB": status["RssAnon"],
        "shared KiB": status["RssShmem"],
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": status["Threads"],
    }


def card_mib(what: str) -> int:
    """The first card's `total` or `used` memory. Torch would take some of it to answer."""
    query = ["nvidia-smi", f"--query-gpu=memory.{what}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query, text=True, timeout=60).split()[0])


def measure_machine(gpu: bool) -> dict[str, int]:
    """What a dead trainer may leave behind, which need not count toward any process."""
    card = {"MiB on the card": card_mib("used")} if gpu else {}
    return card | {"MiB in memory files": _fields("/proc/meminfo")["Shmem"] >> 10}


class Vitals:
    def __init__(self) -> None:
        self._samples: dict[tuple[str, int], list[dict[str, int]]] = collections.defaultdict(list)

    def sample(self, processes: Iterable[tuple[str, int]]) -> None:
        """Each is a role and a pid."""
        for role, pid in processes:
            with contextlib.suppress(OSError, KeyError):
                self._samples[role, pid].append(measure(pid))

    def sample_machine(self, gpu: bool) -> None:
        self._samples["machine", 0].append(measure_machine(gpu))

    def growth(self) -> dict[str, tuple[float, str]]:
        """For each quantity, its largest rise from a life's second third to its last, and whose it is."""
        rises = collections.defaultdict(list)
        for (role, _), samples in self._samples.items():
            if len(samples) < LEAST_SAMPLES:
                continue
            third = len(samples) // 3
            for what in samples[0]:
                values = [sample[what] for sample in samples]
                before, after = map(statistics.median, (values[third : 2 * third], values[2 * third :]))
                rises[what].append((after - before, role))
        return {what: max(each) for what, each in rises.items()}
