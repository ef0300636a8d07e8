"""What an open dashboard costs a job. `make bench` runs it."""

import argparse
import bisect
import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))
from rows import Row, print_table, spread

VICEROY = [sys.executable, "-m", "viceroy"]
POLL_SECONDS = 2.0  # The page's.
WARM_UP_SECONDS = 15.0
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def running(command: list[Any], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def look(url: str, seconds: float) -> None:
    """Asks what the page asks with its costliest tab open."""
    for _ in range(round(seconds / POLL_SECONDS)):
        due = time.monotonic() + POLL_SECONDS
        for what in ("run", "tree"):
            with _direct.open(url.replace("/?", f"/api/{what}?"), timeout=60) as reply:
                reply.read()
        time.sleep(max(0, due - time.monotonic()))


def cost(folder: Path, ticks: Callable[[], list[float]], flags: argparse.Namespace) -> list[float]:
    """The mean time between ticks in each period. The dashboard is open in the odd ones, and else frozen."""
    time.sleep(WARM_UP_SECONDS)
    with running([*VICEROY, "dashboard", folder, "--listen", "0"], stdout=subprocess.PIPE) as dashboard:
        url = dashboard.stdout.readline().split()[-1]
        look(url, POLL_SECONDS)
        edges = [time.time()]
        for period in range(2 * flags.rounds + 1):
            dashboard.send_signal(signal.SIGCONT if period % 2 else signal.SIGSTOP)
            look(url, flags.seconds) if period % 2 else time.sleep(flags.seconds)
            edges.append(time.time())
    times = ticks()
    places = [min(bisect.bisect(times, edge), len(times) - 1) for edge in edges]
    return [(times[end] - times[start]) / (end - start) for start, end in itertools.pairwise(places)]


def calls(folder: Path, flags: argparse.Namespace) -> list[float]:
    program, env = Path(__file__).with_name("calls.py"), os.environ | {"VICEROY_INSPECT": str(folder)}
    with (folder / "ticks").open("w") as log, running([sys.executable, program], env=env, stdout=log):
        periods = cost(folder, lambda: list(map(float, (folder / "ticks").read_text().split())), flags)
    return [seconds / 1000 for seconds in periods]


def training(folder: Path, flags: argparse.Namespace) -> list[float]:
    def commits() -> list[float]:
        events = map(json.loads, (folder / "events.jsonl").read_text().split("\n")[:-1])
        return [event["time"] for event in events if event["event"] == "commit"]

    train = ["train", "--replicas", "4", "--steps", "1000000", "--device", "cpu", "--out", folder]
    with running([*VICEROY, *train], stdout=subprocess.DEVNULL):
        return cost(folder, commits, flags)


def row(
    what: str, measure: Callable[[Path, argparse.Namespace], list[float]], flags: argparse.Namespace
) -> Row:
    with tempfile.TemporaryDirectory(prefix="viceroy-") as folder:
        periods = measure(Path(folder), flags)
    extras = [2 * periods[i] / (periods[i - 1] + periods[i + 1]) - 1 for i in range(1, len(periods), 2)]
    shown = spread(periods[1::2]), f"Frozen {spread(periods[::2])}", spread(extras, "{:+.1%}".format)
    return Row(what, *shown, "+3%", statistics.median(extras) <= 0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=4.0, help="of each half of a round")
    flags = parser.parse_args()
    print_table(row(*each, flags) for each in [("One small call", calls), ("A training step", training)])


if __name__ == "__main__":
    main()
