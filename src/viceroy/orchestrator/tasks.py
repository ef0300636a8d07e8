"""The manager's background tasks."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any


class Tasks:
    """Keeps tasks alive, notices one that raises, and lets any of them wait for a condition."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        """The first exception of any task."""
        self._running: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs it until it ends or is cancelled."""
        self._running.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._running.discard(task)
        if not task.cancelled():
            self.error = self.error or task.exception()
        self.notify()

    def cancel(self) -> None:
        """Cancels all that are running."""
        for task in self._running:
            task.cancel()

    def notify(self) -> None:
        """Makes those that wait look at their conditions again."""
        self._changed.set()

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Returns when the condition holds, or after that many seconds."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._changed.clear()
                    await self._changed.wait()
