"""What a run's long-lived processes hold, sampled after each fault."""

import collections
import contextlib
import os
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

LEAST_SAMPLES = 15
# How far the median of a life's last third may lie above that of its second.
SLACK = {"KiB": 2048, "shared KiB": 512, "descriptors": 3, "threads": 1}


def measure(pid: int) -> tuple[int, ...]:
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    files = len(os.listdir(f"/proc/{pid}/fd"))
    return int(status["RssAnon"]), int(status["RssShmem"]), files, int(status["Threads"])


class Vitals:
    def __init__(self) -> None:
        self._samples: dict[tuple[str, int], list[tuple[int, ...]]] = collections.defaultdict(list)

    def sample(self, processes: Iterable[tuple[str, int]]) -> None:
        """Each is a role and a pid."""
        for role, pid in processes:
            with contextlib.suppress(OSError, KeyError):
                self._samples[role, pid].append(measure(pid))

    def growth(self) -> dict[str, tuple[float, str]]:
        """For each quantity, its largest rise from a life's second third to its last, and whose it is."""
        rises = collections.defaultdict(list)
        for (role, _), samples in self._samples.items():
            if len(samples) < LEAST_SAMPLES:
                continue
            third = len(samples) // 3
            for what, values in zip(SLACK, zip(*samples, strict=True), strict=True):
                before, after = map(statistics.median, (values[third : 2 * third], values[2 * third :]))
                rises[what].append((after - before, role))
        return {what: max(each) for what, each in rises.items()}
