"""Whether a run is going in a folder, told by its locks, and how what is left of one is cleared away."""

import contextlib
import fcntl
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from viceroy._base.locks import is_locked
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.launch.allocation import Allocation
from viceroy.orchestrator import leases
from viceroy.orchestrator.liveness import some_may_save
from viceroy.runlog import events
from viceroy.runlog.folder import job_folder, log_path, program_path, stop_path
from viceroy.runlog.summary import last_event
from viceroy.storage.checkpoint_store import CheckpointStore
from viceroy.storage.locations import Location, is_url, retried

_SAVE_SECONDS = 600.0  # How long trainers that have lost their controller are given to save.
_POLL_SECONDS = 0.1


@contextlib.contextmanager
def as_host_watchdog(out: Path) -> Iterator[None]:
    """Shows others that this process is a watchdog on one of the run's hosts."""
    path = job_folder(out) / f"standby-{socket.gethostname()}-{os.getpid()}"
    with path.open("ab") as lock:
        with contextlib.suppress(OSError):  # The file system has no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        path.unlink(missing_ok=True)


def has_host_watchdogs(out: Path) -> bool:
    """Whether a watchdog on one of the run's hosts could take over."""
    return program_path(out).exists() and any(map(is_locked, job_folder(out).glob("standby-*")))


def is_going(out: Path) -> bool:
    """Whether the run has a controller, or will get one."""
    if is_locked(job_folder(out) / "lock") or is_locked(log_path(out)) or has_host_watchdogs(out):
        return True
    return bool((allocation := Allocation.saved(out)) and allocation.is_going())


def let_save(out: Path) -> None:
    """For a run whose controller has gone. Tells its trainers to save now, and waits for that."""
    if not some_may_save(out):
        return
    say(printable(f"waiting for the trainers in {out} to save"))
    with contextlib.suppress(OSError):
        stop_path(out).touch()
    deadline = time.monotonic() + _SAVE_SECONDS
    while some_may_save(out) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError):
        stop_path(out).unlink()


def await_checkpoint(out: Path, allocation: Allocation) -> None:
    """As `let_save`, for hosts that do not see `out`. If they save to a URL, it waits for that."""
    last, commit = last_event(out, events.Event), last_event(out, events.Commit)
    saved = last_event(out, events.Checkpoint)
    if not (last and commit and saved) or isinstance(last, events.RunEnded):
        return
    folder, deadline = Location.of(saved.path.rpartition("/")[0]), last.time + _SAVE_SECONDS
    with contextlib.suppress(Exception):  # Each store's library has errors of its own.
        while is_url(folder.text) and time.time() < deadline and allocation.job.alive():
            if retried(lambda: CheckpointStore(folder, 1).has(commit.step)):
                return
            time.sleep(2)


def release_leftovers(out: Path) -> None:
    """Ends what is left of a run that is no longer going, once it has saved."""
    program_path(out).unlink(missing_ok=True)
    let_save(out)
    leases.revoke_lease_files(out)
    if allocation := Allocation.saved(out):
        await_checkpoint(out, allocation)
        say(printable(f"releasing what is left of {allocation.job}"))
        allocation.job.kill()
    stop_path(out).unlink(missing_ok=True)


@contextlib.contextmanager
def occupy(out: Path) -> Iterator[int]:
    """Makes the job's folder, and gives a descriptor that shows the run to be going while it is open."""
    job_folder(out).mkdir(mode=0o700, parents=True, exist_ok=True)
    with (job_folder(out) / "lock").open("ab") as lock:
        try:
            if is_going(out):
                raise BlockingIOError
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"The run in {out} is still going.") from None
        except OSError:
            pass  # The file system has no locks.
        release_leftovers(out)
        yield lock.fileno()
