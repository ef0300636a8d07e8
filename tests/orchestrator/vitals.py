"""What a run's long-lived processes hold, sampled after each fault."""

import collections
import contextlib
import os
import re
import statistics
from pathlib import Path

ROLES = ("controller", "lighthouse", "host")
LEAST_SAMPLES = 150
# How far the median of a life's last third may lie above that of its second.
SLACK = {"KiB": 2048, "shared KiB": 512, "descriptors": 3, "threads": 1}


def measure(pid):
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    files = len(os.listdir(f"/proc/{pid}/fd"))
    return int(status["RssAnon"]), int(status["RssShmem"]), files, int(status["Threads"])


class Vitals:
    def __init__(self):
        self._samples = collections.defaultdict(list)
        self._gone = set()

    def sample(self, run):
        for who in {
            (e["role"], e["pid"]) for e in run.all("proc_started") if e["role"] in ROLES
        } - self._gone:
            self._gone.add(who)
            with contextlib.suppress(OSError, KeyError):
                self._samples[who].append(measure(who[1]))
                self._gone.remove(who)

    def check_flat(self):
        lives = {who: samples for who, samples in self._samples.items() if len(samples) >= LEAST_SAMPLES}
        assert {role for role, _ in lives} == set(ROLES)
        grown = []
        for (role, _), samples in sorted(lives.items()):
            third, figures = len(samples) // 3, []
            for (what, slack), values in zip(SLACK.items(), zip(*samples, strict=True), strict=True):
                before, after = map(statistics.median, (values[third : 2 * third], values[2 * third :]))
                figures.append(f"{before:g} to {after:g} {what}")
                grown += [(role, figures[-1])] * (after > before + slack)
            print(f"{role}, over {len(samples)} faults: {', '.join(figures)}")
        assert not grown
