"""Chooses the time and the victim of each `--fault`, so that a run can always survive it."""

import asyncio
import functools
import itertools
import random
from collections.abc import Awaitable, Callable

from viceroy.orchestrator.faults.actor import SLOW_STEPS
from viceroy.orchestrator.policy.inputs import FaultDue
from viceroy.orchestrator.policy.state import RunState
from viceroy.settings.run import Fault

# The commits within which wrong numbers are found.
_FOUND_WITHIN = {"corrupt": 3, "flip-gradient": 3, "flip-activation": 3, "flip-sum": 3, "bad-chip": 200}
_MAY_RETIRE = ("flip-gradient", "flip-activation", "bad-chip")


def targets(run: RunState, kind: Fault, steps_per_commit: int) -> list[int]:
    """The replicas that may be given that fault now. Of several, one that holds the state is spared."""
    # A bit that flips after the last audit cannot be repaired.
    margin = 2 * (steps_per_commit if kind == "corrupt" else 1)
    if run.setup.steps and run.progress.step + margin >= run.setup.steps:
        return []
    if run.wanted == 1 and len(run.staying()) == 1 and run.config.snapshots == "on":
        # Faults that came faster than it gains ground would use up its restarts.
        ready = not run.progress.setback and (kind != "host" or run.config.hosts_per_replica > 1)
        return [each for each in run.staying() if ready and run.replicas[each].contributing]
    healthy = {
        i: each for i, each in enumerate(run.replicas) if each.contributing and each.faulted_until < run.now
    }
    if kind == "host":
        return [
            i for i, each in healthy.items() if any(not {*o.hosts} & {*each.hosts} for o in healthy.values())
        ]
    # Between two replicas, a bit that flips during an update sends the job back. A third one settles it.
    voters = max(2, min(3, run.wanted, len(run.staying())))
    if len(healthy) < {"bad-chip": 3, "corrupt": voters, "lighthouse": 1}.get(kind, 2):
        return []
    # A straggler may get no work for long, and a fault in its next forward pass would come too late.
    return [replica for replica, each in healthy.items() if not each.straggles]


class Injector:
    """It reads the policy's state, and feeds it a `FaultDue` for each fault."""

    def __init__(
        self,
        run: RunState,
        steps_per_commit: int,
        until: Callable[[Callable[[], object]], Awaitable[None]],
        feed: Callable[[FaultDue], None],
    ) -> None:
        self._run, self._steps_per_commit, self._until, self._feed = run, steps_per_commit, until, feed

    async def run(self) -> None:
        """Takes the kinds in turn, from the first commit on."""
        config = self._run.config
        await self._until(lambda: not config.fault or self._run.progress.commits)
        for kind in itertools.cycle(config.fault):
            await asyncio.sleep(config.fault_every * random.uniform(0.75, 1.25))
            if kind not in _MAY_RETIRE or len(self._run.staying()) >= 3:
                await self._inject(kind)

    async def _inject(self, kind: Fault) -> None:
        """Returns when the next fault would not hide this one."""
        progress, possible = (
            self._run.progress,
            functools.partial(targets, self._run, kind, self._steps_per_commit),
        )
        await self._until(possible)
        victim = self._run.replicas[replica := random.choice(possible())]
        failed_at, step, found_by = (
            victim.failed_at,
            progress.step,
            progress.commits + _FOUND_WITHIN.get(kind, 0),
        )
        self._feed(FaultDue(kind, replica))
        if self._run.wanted == 1:  # One more commit may be under way.
            await self._until(lambda: progress.setback or progress.step > step + 1)
        if kind == "slow":  # Another fault would break the streak by which it is found.
            await self._until(lambda: progress.step >= step + SLOW_STEPS)
        if kind in _FOUND_WITHIN:  # The majority must last until it has been needed.
            await self._until(lambda: not victim.contributing or progress.commits > found_by)
        if kind == "bad-chip":  # A restart would mend this chip, unlike a real one.
            await self._until(lambda: victim.failed_at != failed_at or progress.commits > found_by)
