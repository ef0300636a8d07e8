"""Keeps two commands from writing to one folder."""

import fcntl
from pathlib import Path
from typing import IO, Any

from viceroy._base.usage import UsageError


def lock_or_refuse(file: int | IO[Any], refusal: str) -> None:
    """The lock lasts while the file is open."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(refusal) from None
    except OSError:
        pass  # The file system has no locks.


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
