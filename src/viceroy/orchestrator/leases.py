"""Which of a detached run's watchdogs keeps its controller: the one that made the newest `reign-N` file.

It rewrites that file every second. Clocks are never compared, and locks are not needed.
"""

import contextlib
import os
import secrets
import signal
import time
from collections.abc import Callable
from pathlib import Path

from viceroy.job._workers import Companion
from viceroy.launch.provider import job_folder

VARIABLE = "VICEROY_REIGN"
RENEW_SECONDS = 1.0
_MISSED_RENEWALS = 20


def daemon_arguments(role: str, out: Path) -> list[str]:
    return ["-m", "viceroy.launch.daemon", role, str(out)]


def watchdog(out: Path, needs: str | None = None) -> Companion:
    return Companion(daemon_arguments("watchdog", out), str(job_folder(out) / "controller.log"), needs)


def _path(out: Path, number: int) -> Path:
    return job_folder(out) / f"reign-{number}"


def _newest(out: Path) -> tuple[int, bytes]:
    number = max((int(path.name[6:]) for path in job_folder(out).glob("reign-*")), default=0)
    return number, _path(out, number).read_bytes() if number else b""


def acquire(out: Path, wanted: Callable[[], object], may_begin: bool) -> int | None:
    """Waits until nobody reigns, and returns the new reign's number. None once it is no longer `wanted`."""
    seen, silent = None, 0
    while wanted():
        with contextlib.suppress(OSError):  # Another was quicker, or the file system is in trouble.
            now = _newest(out)
            seen, silent = now, silent + 1 if now == seen else 0
            if (may_begin and now[0] == 0) or silent >= _MISSED_RENEWALS:
                _path(out, now[0] + 1).touch(exist_ok=False)
                return now[0] + 1
        time.sleep(RENEW_SECONDS)
    return None


def is_over(out: Path, number: int) -> bool:
    return os.path.exists(_path(out, number + 1))


def renew(out: Path, number: int) -> None:
    """In place, since the disk may be full."""
    with contextlib.suppress(OSError), _path(out, number).open("r+b") as file:
        file.write(secrets.token_bytes(8))


def exit_if_superseded(out: Path) -> None:
    """For a controller, before it acts. It may have been frozen, or cut off, for longer than it knows."""
    if VARIABLE in os.environ and is_over(out, int(os.environ[VARIABLE])):
        os.kill(os.getpid(), signal.SIGKILL)


def issue_lease_file(out: Path, name: str) -> Path | None:
    """A file without which a lighthouse does not go on alone."""
    try:
        (path := job_folder(out) / f"warrant-{name}").touch()
    except OSError:
        return None
    return path


def revoke_lease_files(out: Path) -> None:
    for path in job_folder(out).glob("warrant-*"):
        path.unlink(missing_ok=True)


def clear(out: Path) -> None:
    for path in job_folder(out).glob("reign-*"):
        path.unlink()
