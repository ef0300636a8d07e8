"""The one writer of a run's log."""

import contextlib
import io
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from viceroy._base.locks import lock_or_refuse
from viceroy._base.usage import UsageError
from viceroy.runlog import summary
from viceroy.runlog.events import Commit, Event, as_line, to_json
from viceroy.runlog.folder import check_free, log_path

E = TypeVar("E", bound=Event)

_MOST_UNWRITTEN = 256 << 20


@contextlib.contextmanager
def claim(out: Path, resume: bool) -> Iterator[None]:
    """Makes the folder and its log, and locks that. Of two runs that race for it, one is refused."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        log = log_path(out).open("a+b" if resume else "xb", buffering=0)
    except OSError as error:
        if not resume:
            check_free(out)
        raise UsageError(f"Cannot write to {out}: {error.strerror}.") from None
    with log:
        lock_or_refuse(log, f"The run in {out} is still going.")
        yield


class _SummaryWriter:
    """Keeps the log's summary, on a thread of its own, since a long log may have none yet."""

    def __init__(self, out: Path) -> None:
        self._out, self._due = out, summary.EVERY_BYTES
        self._summary: summary.Summary | None = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def log_has(self, size: int) -> None:
        if size >= self._due and not (self._thread and self._thread.is_alive()):
            self._due = size + summary.EVERY_BYTES
            self._thread = threading.Thread(target=self._write, name="summary", daemon=True)
            self._thread.start()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            self._summary = self._summary or summary.stored(self._out)
            while not self._closed and not self._summary.advance(self._out, summary.BRIEF):
                pass

    def wait(self) -> None:
        """Waits briefly, so that the process does not end in the middle of a write."""
        if self._thread:
            self._thread.join(1.0)
            self._closed = True
            self._thread.join(1.0)


class EventLog:
    """Appends events. Lines that cannot be written are kept in memory until `flush` has written them."""

    def __init__(self, out: Path) -> None:
        self._path, self._summary_writer = log_path(out), _SummaryWriter(out)
        self._file: io.FileIO | None = None
        self._unwritten = bytearray()
        self._began = False
        self.error: OSError | None = None
        """Why some lines are only in memory, if they are."""
        self.flush()

    def append(self, event: E) -> E:
        """Returns the event with its time."""
        event = event if event.time else replace(event, time=time.time())
        # No commit is dropped: training pauses long before commits alone could fill that much memory.
        if isinstance(event, Commit) or len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += as_line(to_json(event)).encode() + b"\n"
        if not self.error:
            self.flush()
        return event

    def flush(self) -> bool:
        """Returns whether all is written."""
        try:
            self._file = file = self._file or self._path.open("a+b", buffering=0)
            if not self._began and (size := file.seek(0, os.SEEK_END)):
                # A crash may have cut off the last line, and the next must not be joined to it.
                self._unwritten[:0] = b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"
            self._began = True
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]
            self.error = None
            self._summary_writer.log_has(file.tell())
        except OSError as error:
            self.error = error
            self.close()  # A network file system may have dropped the handle, so the next try opens another.
        return not self.error

    def close(self) -> None:
        """Closes the file."""
        if not self.error:
            self._summary_writer.wait()
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()


def append(out: Path, event: Event) -> None:
    """Adds one event to a log that no manager has open. It is lost if it cannot be written."""
    with contextlib.closing(EventLog(out)) as log:
        log.append(event)
