"""A run's folder and its log, `events.jsonl`."""

import contextlib
import errno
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
Event = dict[str, Any]


def log_path(out: Path) -> Path:
    return out / "events.jsonl"


def model_path(out: Path) -> Path:
    return out / "model" / "model.safetensors"


def checkpoints_path(out: Path) -> Path:
    return out / "checkpoints"


def _taken(out: Path) -> UsageError:
    return UsageError(f"{out} already holds a run; choose another --out, or --resume it.")


def check_free(out: Path) -> None:
    try:
        if log_path(out).exists() or model_path(out).parent.exists() or checkpoints_path(out).exists():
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
        log = log_path(out).open("r+b" if resume else "xb", buffering=0)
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
    write(draft)
    draft.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask.
    draft.replace(path)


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
    """Lines that a full disk refuses are kept, up to a bound, and written when there is room."""

    def __init__(self, out: Path) -> None:
        self._file = log_path(out).open("a+b", buffering=0)
        size = self._file.seek(0, os.SEEK_END)
        cut_off = size and os.pread(self._file.fileno(), 1, size - 1) != b"\n"
        self._unwritten = bytearray(b"\n" if cut_off else b"")

    def append(self, event: Event) -> Event:
        """Returns the event with its time."""
        event = {"time": time.time(), **event}
        self._unwritten += as_line(event).encode() + b"\n"
        try:
            while self._unwritten:
                del self._unwritten[: self._file.write(self._unwritten)]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or len(self._unwritten) > _MOST_UNWRITTEN:
                raise
        return event

    def close(self) -> None:
        self._file.close()
