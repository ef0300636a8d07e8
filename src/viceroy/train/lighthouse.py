"""The actor that houses a run's lighthouse. It keeps each event until a manager has taken it."""

import asyncio
import collections
import contextlib
import itertools
import os
import signal
import threading
import time
from pathlib import Path
from typing import Any

from viceroy import ft
from viceroy.actor import Actor, concurrent_endpoint, endpoint
from viceroy.job._workers import tcp
from viceroy.train.events import Event, proc_started

POLL_SECONDS = 0.5
LEASE_SECONDS = 3.0
_ALONE_SECONDS = 2.0
_MOST_HELD = 1 << 18  # Training pauses at a quarter as many commits.
_MOST_TAKEN = 1024


class LighthouseActor(Actor):
    """With no manager, it goes on only while the file `warrant` is there, so that a successor or a later run
    can end it. The manager's calls and that file both renew its lease.
    """

    def __init__(self, options: dict[str, Any], warrant: Path | None) -> None:
        if options["address"].endswith(":0") and (host := os.environ.get("VICEROY_HOST")):
            options["address"] = tcp(host, 0)  # By its worker's --interface.
        self._lighthouse = ft.Lighthouse(**options)
        self._manager_term = self._count = 0
        self._asked = time.monotonic()
        self._held: collections.deque[tuple[int, float, Event]] = collections.deque()
        self._news = asyncio.Event()
        if warrant:
            threading.Thread(target=self._watch_warrant, args=[warrant], name="warrant", daemon=True).start()

    @endpoint
    async def introduce(self) -> tuple[str, Event]:
        return self._lighthouse.address, proc_started("lighthouse")

    @concurrent_endpoint
    async def collect(self) -> None:
        while len(self._held) < _MOST_HELD:
            for event in await asyncio.to_thread(self._lighthouse.take_events, POLL_SECONDS):
                self._count += 1
                self._held.append((self._count, time.monotonic(), event))
                self._news.set()
        os.kill(os.getpid(), signal.SIGKILL)

    def _watch_warrant(self, warrant: Path) -> None:
        while True:
            now = time.monotonic()
            try:
                warrant.read_bytes()  # Over NFS, only opening a file asks the server.
                self._lighthouse.renew(now, heard=False)
            except FileNotFoundError:
                if now - self._asked > _ALONE_SECONDS:
                    os.kill(os.getpid(), signal.SIGKILL)
            except OSError:
                pass  # The file system is in trouble, which says nothing about the run.
            time.sleep(POLL_SECONDS)

    def _obeys(self, manager_term: int) -> bool:
        self._manager_term = max(self._manager_term, manager_term)
        return manager_term == self._manager_term

    @concurrent_endpoint
    async def take(
        self, manager_term: int, heard: int, heard_at: float, wait: float
    ) -> tuple[float, list[tuple[int, float, Event]]]:
        """This host's time, and the events after that one, each with its number and its age in seconds.

        `heard_at` is the time of the last answer. The lease counts from then, however late this call comes.
        """
        if not self._obeys(manager_term):
            await asyncio.sleep(wait)
            return 0.0, []
        self._asked = time.monotonic()
        self._lighthouse.renew(heard_at, heard=True)
        while self._held and self._held[0][0] <= heard:
            self._held.popleft()
        if not self._held and wait and heard_at:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._news.wait()
        now, oldest = time.monotonic(), itertools.islice(self._held, _MOST_TAKEN)
        return now, [(number, now - when, event) for number, when, event in oldest]

    @endpoint
    async def do(self, manager_term: int, method: str, *arguments: object) -> None:
        if self._obeys(manager_term):
            getattr(self._lighthouse, method)(*arguments)

    @endpoint
    async def die(self) -> None:
        """For `--fault lighthouse`."""
        os.kill(os.getpid(), signal.SIGKILL)

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.
