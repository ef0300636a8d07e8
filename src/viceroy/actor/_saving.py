"""After a failure, tells a cleanup that saves work from one that may be waiting for a dead peer."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

from viceroy import config

_LEAST_BYTES = 64 << 10  # More than the runtime's own wake-ups, or a few lines of output, come to.


def may_save(actor: object) -> bool:
    """Takes an actor or its class. Viceroy's own cleanups save nothing, and may be stuck on a dead peer."""
    cleanup = getattr(actor, "__cleanup__", None)
    return cleanup is not None and not str(getattr(cleanup, "__module__", "")).startswith("viceroy.")


def _bytes_written() -> int:
    try:
        return int(Path("/proc/self/io").read_text().partition("wchar:")[2].split()[0])
    except (OSError, IndexError):
        return 0


def _waits_for_a_disk() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if (thread / "stat").read_bytes().rpartition(b") ")[2].startswith(b"D"):
                return True
    return False


class Saving:
    """Whether this process has been writing lately."""

    def __init__(self) -> None:
        self.patience = config.seconds("process_exit_timeout")
        self.begin()

    def begin(self) -> None:
        """A cleanup may need some time before its first write."""
        self._bytes, self._due = _bytes_written(), time.monotonic() + self.patience

    def has_stalled(self) -> bool:
        """Ask often, since it knows only what it sees when asked."""
        if _bytes_written() >= self._bytes + _LEAST_BYTES or _waits_for_a_disk():
            self.begin()
        return time.monotonic() > self._due


watch: Saving | None = None
"""Set once this proc has been told to stop because of a failure."""


def has_stalled() -> bool:
    """Whether the cleanups in this process are to be given up."""
    return watch is not None and watch.has_stalled()
