"""How a run's procs learn that the controller has gone, and how others see that they may yet have to save."""

import asyncio
import contextlib
import fcntl
import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from viceroy.actor import Actor, ActorError, SupervisionError, concurrent_endpoint
from viceroy.runlog.folder import running_path, stop_path
from viceroy.settings.run import RunConfig

_CALL_SECONDS = 60.0
_POLL_SECONDS = 0.1


class Liveness(Actor):
    """In the controller's process. A call of `stay` fails as soon as that is dead or its host is given up."""

    @concurrent_endpoint
    async def stay(self) -> None:
        """Returns after a while, to be called again."""
        await asyncio.sleep(_CALL_SECONDS)

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The caller has ended.


class ControllerWatch:
    """Keeps a call to the controller's `Liveness` pending."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._listener: asyncio.Task[None] | None = None
        self._gone = asyncio.Event()
        self._gone_at = 0.0

    def follow(self, liveness: Any) -> None:
        """Watches that one from now on: the first controller's, or a successor's."""
        if self._listener:
            self._listener.cancel()
        self._gone.clear()
        self._listener = asyncio.create_task(self._listen(liveness))

    async def _listen(self, liveness: Any) -> None:
        with contextlib.suppress(SupervisionError, ActorError):
            while True:
                await liveness.stay.call_one()
        self._gone_at = time.monotonic()
        self._gone.set()

    async def abandoned(self) -> None:
        """Returns when the controller has gone and no successor is expected any more."""
        while await self._gone.wait():
            waited = time.monotonic() - self._gone_at
            if waited >= self._config.succession_seconds or os.path.exists(stop_path(self._config.out)):
                return
            await asyncio.sleep(_POLL_SECONDS)


def end_this_proc() -> NoReturn:
    """A leased proc has no owner left to stop it, so it kills itself."""
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError


@contextlib.contextmanager
def may_have_to_save(out: Path) -> Iterator[None]:
    """During the block, a later launch in that folder waits for this proc."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # This host does not see the folder, or that has no locks.
            fcntl.flock(stack.enter_context(running_path(out).open("rb")), fcntl.LOCK_SH)
        yield


def some_may_save(out: Path) -> bool:
    """Whether any proc is inside `may_have_to_save`."""
    try:
        with running_path(out).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
