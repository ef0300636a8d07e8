"""Keeps two commands from writing to one folder."""

import fcntl
from pathlib import Path
from typing import IO, Any

from viceroy._base.usage import UsageError


def lock_or_refuse(file: int | IO[Any], refusal: str) -> None:
    """Locks the file for as long as it is open. If another has it, raises UsageError with the refusal."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(refusal) from None
    except OSError:
        pass  # The file system has no locks.


def is_locked(path: Path) -> bool:
    """Whether a process holds that file's lock."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
