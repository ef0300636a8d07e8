"""A run's folder and its log, `events.jsonl`."""

import contextlib
import io
import json
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from viceroy._base.locks import lock_or_refuse
from viceroy._base.usage import UsageError

FORMAT = 1
SUMMARY_EVERY = 1 << 17  # Bytes of the log.
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)  # From a damaged event.
_MOST_UNWRITTEN = 256 << 20
_parse = json.JSONDecoder(parse_constant=lambda _: None).decode  # As the writer has NaN and infinity.
ENDINGS = {"run_finished": ("Finished", 0), "run_failed": ("Failed", 1), "run_interrupted": ("Stopped", 130)}
Event = dict[str, Any]


def log_path(out: Path) -> Path:
    return out / "events.jsonl"


def model_path(out: Path) -> Path:
    return out / "model" / "model.safetensors"


def stop_path(out: Path) -> Path:
    return out / "stop"


def _taken(out: Path) -> UsageError:
    return UsageError(f"{out} already holds a run; choose another --out, or --resume it.")


def check_free(out: Path) -> None:
    try:
        if log_path(out).exists() or model_path(out).parent.exists() or (out / "checkpoints").exists():
            raise _taken(out)
        if out.exists() and not out.is_dir():
            raise UsageError(f"--out must be a folder, and {out} is not one.")
    except OSError as error:
        raise UsageError(f"Cannot use {out} as --out: {error.strerror}.") from None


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


def write_model(path: Path, write: Callable[[Path], object]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    try:
        write(draft)
        draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask.
        with draft.open("rb") as file:
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def proc_started(role: str, pid: int | None = None, **fields: Any) -> Event:
    return {
        "event": "proc_started",
        "role": role,
        "pid": pid or os.getpid(),
        "host": socket.gethostname(),
        **fields,
    }


def as_line(event: Event) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in event.items()}
    )


class _SummaryWriter:
    """Keeps the log's summary, on a thread of its own, since a long log may have none yet."""

    def __init__(self, out: Path) -> None:
        self._out, self._due = out, SUMMARY_EVERY
        self._summary: Any = None
        self._thread: threading.Thread | None = None
        self._closed = False

    def log_has(self, size: int) -> None:
        if size >= self._due and not (self._thread and self._thread.is_alive()):
            self._due = size + SUMMARY_EVERY
            self._thread = threading.Thread(target=self._write, name="summary", daemon=True)
            self._thread.start()

    def _write(self) -> None:
        from viceroy.runlog import summary  # It is built on this module.

        with contextlib.suppress(OSError):
            self._summary = self._summary or summary.stored(self._out)
            while not self._closed and not self._summary.advance(self._out, summary.BRIEF):
                pass

    def wait(self) -> None:
        """Briefly, so that the process does not end in the middle of a write."""
        if self._thread:
            self._thread.join(1.0)
            self._closed = True
            self._thread.join(1.0)


class EventLog:
    """Lines that cannot be written, for whatever reason, are kept until `flush` has written them."""

    def __init__(self, out: Path) -> None:
        self._path, self._summary_writer = log_path(out), _SummaryWriter(out)
        self._file: io.FileIO | None = None
        self._unwritten = bytearray()
        self._began = False
        self.error: OSError | None = None
        """Why some lines are only in memory, if they are."""
        self.flush()

    def append(self, event: Event) -> Event:
        """Returns the event with its time."""
        event = {"time": time.time(), **event}
        # Training pauses long before commits alone could take that much.
        if event["event"] == "commit" or len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten += as_line(event).encode() + b"\n"
        if not self.error:
            self.flush()
        return event

    def flush(self) -> bool:
        """After an error it opens the file again, since a network file system may have dropped the handle."""
        try:
            self._file = file = self._file or self._path.open("a+b", buffering=0)
            if not self._began and (size := file.seek(0, os.SEEK_END)):
                self._unwritten[:0] = b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"
            self._began = True
            while self._unwritten:
                del self._unwritten[: file.write(self._unwritten)]
            self.error = None
            self._summary_writer.log_has(file.tell())
        except OSError as error:
            self.error = error
            self.close()
        return not self.error

    def close(self) -> None:
        if not self.error:
            self._summary_writer.wait()
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()


def parse(line: bytes) -> Event | None:
    with contextlib.suppress(ValueError, RecursionError):  # It was cut off.
        if isinstance(event := _parse(line.decode()), dict) and isinstance(event.get("event"), str):
            return event
    return None


class Reader:
    def __init__(self, out: Path, offset: int = 0) -> None:
        self._path, self._offset = log_path(out), offset

    def __iter__(self) -> Iterator[Event]:
        """Those that it has not given before."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as log:
            log.seek(self._offset)
            while (line := log.readline()).endswith(b"\n"):
                self._offset += len(line)
                if event := parse(line):
                    yield event


def search(log: IO[bytes], kind: str | None, first: int, end: int) -> Event | None:
    """The last whole event, of that kind or of any, from the line at `first` up to `end`."""
    word, size = json.dumps(kind or "event").encode(), SUMMARY_EVERY
    while end > first:
        start = max(first, end - size)
        block = os.pread(log.fileno(), end - start, start)
        low, high = block.find(b"\n") + 1 if start > first else 0, block.rfind(b"\n") + 1
        if low >= high and start > first:  # A long line.
            size *= 2
            continue
        while (found := block.rfind(word, low, high)) >= 0:
            high = block.rfind(b"\n", 0, found) + 1
            if (event := parse(block[high : block.index(b"\n", found)])) and kind in (None, event["event"]):
                return event
        end = start + low
    return None


def last_event(out: Path, kind: str | None = None) -> Event | None:
    from viceroy.runlog import summary  # It is built on this module.

    known = summary.stored(out)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), log_path(out).open("rb") as log:
        return search(log, kind, known.offset, os.fstat(log.fileno()).st_size) or known.last.get(kind)
    return None
