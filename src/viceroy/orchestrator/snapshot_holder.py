"""The actor that holds a host's snapshots. Its proc imports no torch, so it costs little to start."""

import asyncio
from typing import Any

from viceroy.actor import Actor, concurrent_endpoint, endpoint
from viceroy.ft.snapshot_files import Holder
from viceroy.orchestrator import liveness
from viceroy.runlog import events
from viceroy.settings.run import RunConfig

_RETRY_SECONDS = 1.0


class HolderActor(Actor):
    """It outlives the controller for as long as a successor may come."""

    def __init__(self, config: RunConfig, name: str) -> None:
        self._name, self._controller = name, liveness.ControllerWatch(config)
        self._holder: Holder | None = None
        self._listen()

    def _listen(self) -> None:
        try:
            self._holder = Holder(self._name)
        except (
            OSError
        ):  # A holder that was cut off from the manager still has the name, and serves meanwhile.
            self._holder = None

    @endpoint
    async def introduce(self, controller: Any) -> events.ProcStarted:
        """Takes a new manager, and returns the event of its own start."""
        self._controller.follow(controller)
        return events.proc_started("snapshots")

    @concurrent_endpoint
    async def hold(self) -> None:
        """Lasts as long as the proc, so that its caller hears of the proc's death."""
        abandoned = asyncio.create_task(self._controller.abandoned())
        while not (await asyncio.wait([abandoned], timeout=None if self._holder else _RETRY_SECONDS))[0]:
            self._listen()
        liveness.end_this_proc()

    @endpoint
    async def keep_only(self, ranks: set[tuple[int, int]]) -> None:
        """Frees the snapshots of all other ranks. Each comes with its replica."""
        if self._holder:
            self._holder.keep_only(ranks)

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.
