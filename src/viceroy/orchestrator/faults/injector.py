"""Chooses when and whom `--fault` strikes, so that a run can always survive it."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable

from viceroy.orchestrator.faults.actor import SLOW_STEPS
from viceroy.orchestrator.replica_table import ReplicaTable
from viceroy.settings.run import Fault, RunConfig

_FAULT_SECONDS = 30.0  # A fault that has had no effect by then is forgotten.
_FOUND_WITHIN = {
    "corrupt": 3,
    "flip-gradient": 3,
    "flip-activation": 3,
    "flip-sum": 3,
    "bad-chip": 200,
}  # Commits.
_MAY_RETIRE = ("flip-gradient", "flip-activation", "bad-chip")


class Injector:
    def __init__(
        self,
        config: RunConfig,
        table: ReplicaTable,
        until: Callable[[Callable[[], object]], Awaitable[None]],
        inject: Callable[[Fault, int], None],
    ) -> None:
        self._config, self._table, self._until, self._inject = config, table, until, inject

    def _targets(self, kind: Fault) -> list[int]:
        """The state lives only in the replicas, so one that holds it is always spared."""
        table = self._table
        # A bit that flips after the last audit cannot be repaired.
        margin = 2 * (getattr(self._config, "steps_in_round", 1) if kind == "corrupt" else 1)
        if table.steps and table.step + margin >= table.steps:
            return []
        now = time.monotonic()
        healthy = {i: s for i, s in enumerate(table.replicas) if s.contributing and s.faulted_until < now}
        if kind == "host":
            return [
                i for i, s in healthy.items() if any(not {*o.hosts} & {*s.hosts} for o in healthy.values())
            ]
        if len(healthy) < {"bad-chip": 3, "lighthouse": 1}.get(kind, 2):
            return []
        # A straggler may get no work for long, and a fault in its next forward pass would come too late.
        return [replica for replica, state in healthy.items() if not state.straggles]

    async def run(self) -> None:
        config, table = self._config, self._table
        await self._until(lambda: config.fault and table.commits)
        for kind in itertools.cycle(config.fault):
            await asyncio.sleep(config.fault_every * random.uniform(0.75, 1.25))
            if kind in _MAY_RETIRE and len(table.staying()) < 3:
                continue
            await self._until(lambda: self._targets(kind))  # noqa: B023
            victim = table.replicas[replica := random.choice(self._targets(kind))]
            for state in table.replicas if kind not in ("slow", "lighthouse", "flip-sum") else ():
                if state is victim or (kind == "host" and {*state.hosts} & {*victim.hosts}):
                    state.faulted_until = time.monotonic() + _FAULT_SECONDS
            failed_at = victim.failed_at
            self._inject(kind, replica)
            if kind == "slow":  # Another fault would break the streak by which it is found.
                over = table.step + SLOW_STEPS
                await self._until(lambda: table.step >= over)  # noqa: B023
            found_by = table.commits + _FOUND_WITHIN.get(kind, 0)
            if kind in _FOUND_WITHIN:  # The majority must last until it has been needed.
                await self._until(lambda: not victim.contributing or table.commits > found_by)  # noqa: B023
            if kind == "bad-chip":  # A restart would mend this chip, unlike a real one.
                await self._until(lambda: victim.failed_at != failed_at or table.commits > found_by)  # noqa: B023
