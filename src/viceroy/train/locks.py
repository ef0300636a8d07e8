"""Keeps two commands from writing to one folder."""

import fcntl
from typing import IO, Any

from viceroy.train.limits import UsageError


def lock_or_refuse(file: int | IO[Any], refusal: str) -> None:
    """The lock lasts while the file is open."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(refusal) from None
    except OSError:
        pass  # The file system has no locks.
