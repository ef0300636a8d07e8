"""How a run's procs learn that the controller has gone, and how others wait for them to save and end."""

import asyncio
import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from viceroy._base.text import printable
from viceroy.actor import Actor, ActorError, SupervisionError, concurrent_endpoint
from viceroy.job._trait import say
from viceroy.job._workers import WorkerJob
from viceroy.runlog import events
from viceroy.settings.run import RunConfig
from viceroy.storage.checkpoint_store import CheckpointStore
from viceroy.storage.locations import Location, is_url, retried

SAVE_SECONDS = 600.0  # How long others wait for that.
_CALL_SECONDS = 60.0
_POLL_SECONDS = 0.1


class Liveness(Actor):
    """In the controller's process. A call of `stay` fails as soon as that is dead or its host is given up."""

    @concurrent_endpoint
    async def stay(self) -> None:
        await asyncio.sleep(_CALL_SECONDS)

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The caller has ended.


class ControllerWatch:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._listener: asyncio.Task[None] | None = None
        self._gone = asyncio.Event()
        self._gone_at = 0.0

    def follow(self, presence: Any) -> None:
        """That of the first controller, or of a successor."""
        if self._listener:
            self._listener.cancel()
        self._gone.clear()
        self._listener = asyncio.create_task(self._listen(presence))

    async def _listen(self, presence: Any) -> None:
        with contextlib.suppress(SupervisionError, ActorError):
            while True:
                await presence.stay.call_one()
        self._gone_at = time.monotonic()
        self._gone.set()

    async def abandoned(self) -> None:
        """Returns when the controller has gone and no successor is expected any more."""
        while await self._gone.wait():
            waited = time.monotonic() - self._gone_at
            if waited >= self._config.succession_seconds or os.path.exists(
                events.stop_path(self._config.out)
            ):
                return
            await asyncio.sleep(_POLL_SECONDS)


def end_this_proc() -> NoReturn:
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError


def marker(out: Path) -> Path:
    """The manager makes it, and it is removed when the run has ended. Procs that may have to save lock it."""
    return out / ".running"


@contextlib.contextmanager
def may_have_to_save(out: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # This host does not see the folder, or that has no locks.
            fcntl.flock(stack.enter_context(marker(out).open("rb")), fcntl.LOCK_SH)
        yield


def some_may_save(out: Path) -> bool:
    try:
        with marker(out).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def let_save(out: Path) -> None:
    """For a run whose controller has gone. Tells what is left of it to save now, and waits for that."""
    if not some_may_save(out):
        return
    say(printable(f"waiting for the trainers in {out} to save"))
    with contextlib.suppress(OSError):
        events.stop_path(out).touch()
    deadline = time.monotonic() + SAVE_SECONDS
    while some_may_save(out) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError):
        events.stop_path(out).unlink()


def await_checkpoint(out: Path, job: WorkerJob) -> None:
    """The same for hosts that do not see `out`. They may be saving to a URL, which alone shows it."""
    last, commit, saved = (events.last_event(out, kind) for kind in (None, "commit", "checkpoint"))
    if not (last and commit and saved) or last["event"] in events.ENDINGS:
        return
    folder, deadline = Location.of(saved["path"].rpartition("/")[0]), last["time"] + SAVE_SECONDS
    with contextlib.suppress(Exception):  # Each store's library has errors of its own.
        while is_url(folder.text) and time.time() < deadline and job.alive():
            if retried(lambda: CheckpointStore(folder, 1).has(commit["step"])):
                return
            time.sleep(2)
