"""A run's folder and its log, `events.jsonl`."""

import contextlib
import io
import json
import math
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from viceroy.train.limits import UsageError
from viceroy.train.locks import lock_or_refuse

FORMAT = 1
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


class EventLog:
    """Lines that cannot be written, for whatever reason, are kept until `flush` has written them."""

    def __init__(self, out: Path) -> None:
        self._path = log_path(out)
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
        except OSError as error:
            self.error = error
            self.close()
        return not self.error

    def close(self) -> None:
        if file := self._file:
            self._file = None
            with contextlib.suppress(OSError):
                file.close()


class Reader:
    def __init__(self, out: Path, offset: int = 0) -> None:
        self._path, self._offset = log_path(out), offset

    def __iter__(self) -> Iterator[Event]:
        """Those that it has not given before."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as log:
            log.seek(self._offset)
            while (line := log.readline()).endswith(b"\n"):
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # It was cut off.
                    if isinstance(event := _parse(line.decode()), dict) and "event" in event:
                        yield event


def last_event(out: Path, kind: str | None = None) -> Event | None:
    size = os.path.getsize(log_path(out)) if log_path(out).exists() else 0
    for offset in (max(0, size - (1 << 20)), 0):
        last = None
        for event in Reader(out, offset):
            last = event if kind in (None, event["event"]) else last
        if last:
            return last
    return None
