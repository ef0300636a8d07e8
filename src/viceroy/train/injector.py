"""Chooses when and whom `--fault` strikes, so that a run can always survive it."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable

from viceroy.train.faults import SLOW_STEPS
from viceroy.train.fleet import Fault, Fleet
from viceroy.train.roster import Roster

_STRUCK_SECONDS = 30.0  # A fault that has had no effect by then is forgotten.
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
        fleet: Fleet,
        roster: Roster,
        until: Callable[[Callable[[], object]], Awaitable[None]],
        strike: Callable[[Fault, int], None],
    ) -> None:
        self._fleet, self._roster, self._until, self._strike = fleet, roster, until, strike

    def _targets(self, kind: Fault) -> list[int]:
        """The state lives only in the replicas, so one that holds it is always spared."""
        roster = self._roster
        # A bit that flips after the last audit cannot be repaired.
        margin = 2 * (getattr(self._fleet, "steps_in_round", 1) if kind == "corrupt" else 1)
        if roster.steps and roster.step + margin >= roster.steps:
            return []
        now = time.monotonic()
        healthy = {i: s for i, s in enumerate(roster.replicas) if s.contributing and s.struck_until < now}
        if kind == "host":
            return [
                i for i, s in healthy.items() if any(not {*o.hosts} & {*s.hosts} for o in healthy.values())
            ]
        if len(healthy) < {"bad-chip": 3, "lighthouse": 1}.get(kind, 2):
            return []
        # A straggler may get no work for long, and a fault in its next forward pass would come too late.
        return [replica for replica, standing in healthy.items() if not standing.straggles]

    async def run(self) -> None:
        fleet, roster = self._fleet, self._roster
        await self._until(lambda: fleet.fault and roster.commits)
        for kind in itertools.cycle(fleet.fault):
            await asyncio.sleep(fleet.fault_every * random.uniform(0.75, 1.25))
            if kind in _MAY_RETIRE and len(roster.staying()) < 3:
                continue
            await self._until(lambda: self._targets(kind))  # noqa: B023
            victim = roster.replicas[replica := random.choice(self._targets(kind))]
            for standing in roster.replicas if kind not in ("slow", "lighthouse", "flip-sum") else ():
                if standing is victim or (kind == "host" and {*standing.hosts} & {*victim.hosts}):
                    standing.struck_until = time.monotonic() + _STRUCK_SECONDS
            failed_at = victim.failed_at
            self._strike(kind, replica)
            if kind == "slow":  # Another fault would break the streak by which it is found.
                over = roster.step + SLOW_STEPS
                await self._until(lambda: roster.step >= over)  # noqa: B023
            found_by = roster.commits + _FOUND_WITHIN.get(kind, 0)
            if kind in _FOUND_WITHIN:  # The majority must last until it has been needed.
                await self._until(lambda: not victim.contributing or roster.commits > found_by)  # noqa: B023
            if kind == "bad-chip":  # A restart would mend this chip, unlike a real one.
                await self._until(lambda: victim.failed_at != failed_at or roster.commits > found_by)  # noqa: B023
