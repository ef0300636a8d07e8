"""The process that sends a run to one tracker: `python -m viceroy.dashboard.reporter DIR NAME SECONDS`.

It follows the log until its standard input closes, and then has that many seconds for the rest. The
controller shows what it prints, and starts it again if it fails.
"""

import contextlib
import fcntl
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from viceroy._base import urls
from viceroy.dashboard.trackers import MLflow, Tracker, WeightsAndBiases
from viceroy.launch.reporting import tracker_id
from viceroy.runlog import events
from viceroy.runlog.folder import tensorboard_folder, trackers_folder
from viceroy.runlog.reader import MALFORMED, Reader
from viceroy.runlog.timeline import Timeline

_POLL_SECONDS = 1.0
_NICENESS = 10


def _follow(
    out: Path, add: Callable[[events.Event, int], None], flush: Callable[[], None], complete: threading.Event
) -> events.RunEnded | None:
    """Returns how the last launch ended."""
    reader, timeline, ending = Reader(out), Timeline(), None
    while True:
        is_last = complete.is_set()
        for event in reader:
            usable = False
            with contextlib.suppress(*MALFORMED):
                usable = timeline.add(event)
            if usable:
                add(event, timeline.incidents.counts.total())
            if isinstance(event, events.RunStarted | events.RunEnded):
                ending = event if isinstance(event, events.RunEnded) else None
        flush()
        if is_last:
            return ending
        complete.wait(_POLL_SECONDS)


def report(out: Path, name: str, complete: threading.Event, tell: Callable[[str], None]) -> None:
    """Sends the run's log until it is `complete`."""
    while not (start := Reader(out).last(events.RunStarted)):
        if complete.wait(_POLL_SECONDS) and not Reader(out).last(events.RunStarted):
            return
    if name == "tensorboard":
        from viceroy.dashboard.board import Board

        with contextlib.closing(Board(tensorboard_folder(out))) as board:
            tell(f"writing to {tensorboard_folder(out)}")
            _follow(out, board.add, lambda: None, complete)
        return
    kinds: dict[str, Callable[[Path, str], Tracker]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
    tracker = kinds[name](out, tracker_id(out, start.extra))
    tell(f"writing to {urls.scrubbed(tracker.address)}")
    tracker.finish(_follow(out, tracker.add, tracker.flush, complete))


def _main(out: Path, name: str, last_seconds: float) -> int:
    os.nice(_NICENESS)
    # The clients and their children get only the log. A child that held the pipe would outlast us on it.
    controller, lifeline, complete = os.dup(1), os.dup(0), threading.Event()
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def tell(line: str) -> None:
        with contextlib.suppress(OSError):  # The controller may have been killed.
            os.write(controller, line.encode(errors="replace") + b"\n")

    def end_in_time() -> None:
        os.read(lifeline, 1)
        complete.set()
        time.sleep(last_seconds)
        os._exit(1)

    threading.Thread(target=end_in_time, daemon=True).start()
    try:
        with (trackers_folder(out) / f"{name}.lock").open("a") as lock:
            with contextlib.suppress(OSError):  # The file system may have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)  # An earlier controller's reporter may still be sending.
            report(out, name, complete, tell)
    except Exception as error:  # Each client has errors of its own.
        server = os.environ.get("MLFLOW_TRACKING_URI" if name == "mlflow" else "WANDB_BASE_URL", "")
        print(urls.scrubbed(traceback.format_exc(), server), end="", file=sys.stderr)
        cause = " ".join(urls.scrubbed(str(error), server).split())[:300].rstrip(".") or type(error).__name__
        tell(f"{cause}. Training does not wait for it, and nothing is lost")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_main(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
