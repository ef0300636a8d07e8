"""The two leases that a run keeps as files in its job folder.

The *leader lease* says which of a detached run's watchdogs keeps its controller: the one that made the newest
`reign-N` file. It rewrites that file every second. Clocks are never compared, and locks are not needed.

A lighthouse's *lease file*, `warrant-...`, lets it go on while it hears from no manager.
"""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from viceroy.runlog.folder import job_folder

VARIABLE = "VICEROY_LEADER_LEASE"
"""In a controller's environment: the number of its watchdog's lease."""
RENEW_SECONDS = 1.0
"""How often the leader rewrites its file."""

_MISSED_RENEWALS = 20
_LEADER, _LIGHTHOUSE = "reign-", "warrant-"


def _path(out: Path, number: int) -> Path:
    return job_folder(out) / f"{_LEADER}{number}"


def _newest(out: Path) -> tuple[int, bytes]:
    numbers = (int(path.name.removeprefix(_LEADER)) for path in job_folder(out).glob(f"{_LEADER}*"))
    number = max(numbers, default=0)
    return number, _path(out, number).read_bytes() if number else b""


def acquire(out: Path, wanted: Callable[[], object], may_begin: bool) -> int | None:
    """Waits until the leader stops renewing, and returns the new lease's number. None once not `wanted`."""
    seen, missed = None, 0
    while wanted():
        with contextlib.suppress(OSError):  # Another watchdog was quicker, or the file system is in trouble.
            now = _newest(out)
            seen, missed = now, missed + 1 if now == seen else 0
            if (may_begin and now[0] == 0) or missed >= _MISSED_RENEWALS:
                _path(out, now[0] + 1).touch(exist_ok=False)
                return now[0] + 1
        time.sleep(RENEW_SECONDS)
    return None


def is_superseded(out: Path, number: int) -> bool:
    """Whether another watchdog has acquired a later lease."""
    return os.path.exists(_path(out, number + 1))


def renew(out: Path, number: int) -> None:
    """Rewrites the file in place, since the disk may have no room for another."""
    with contextlib.suppress(OSError), _path(out, number).open("r+b") as file:
        file.write(secrets.token_bytes(8))


def exit_if_superseded(out: Path) -> None:
    """A controller calls this before it acts, since it may have been frozen or cut off without knowing."""
    if VARIABLE in os.environ and is_superseded(out, int(os.environ[VARIABLE])):
        os.kill(os.getpid(), signal.SIGKILL)


def clear_leaders(out: Path) -> None:
    """For a new launch in that folder."""
    for path in job_folder(out).glob(f"{_LEADER}*"):
        path.unlink()


def issue_lease_file(out: Path, name: str) -> Path | None:
    """Makes one for a new lighthouse. None if the folder cannot be written."""
    try:
        (path := job_folder(out) / f"{_LIGHTHOUSE}{name}").touch()
    except OSError:
        return None
    return path


def revoke_lease_files(out: Path) -> None:
    """Every lighthouse that has no manager then ends."""
    for path in job_folder(out).glob(f"{_LIGHTHOUSE}*"):
        path.unlink(missing_ok=True)
