"""The manager's side of `Workload.finalize`."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from viceroy.actor import ActorError
from viceroy.orchestrator.lighthouse_client import LighthouseClient
from viceroy.orchestrator.policy import Policy, effects, inputs
from viceroy.orchestrator.supervisors import Supervisors
from viceroy.orchestrator.tasks import Tasks
from viceroy.orchestrator.workload import FinalizeError, Workload
from viceroy.runlog import events

T = TypeVar("T")


@dataclass(frozen=True)
class Finalizing:
    """It is the workload's `FinishedRun`, where its methods are described."""

    policy: Policy
    supervisors: Supervisors
    lighthouse: LighthouseClient
    tasks: Tasks
    feed: Callable[[inputs.Input], None]

    async def run(self, workload: Workload) -> None:
        """Carries out `Finalize`."""
        try:
            self.feed(inputs.Finalized(await workload.finalize(self)))
        except FinalizeError as error:
            self.feed(inputs.Finalized(events.RunFailed(str(error))))

    def digests(self) -> dict[str, str]:
        """See `FinishedRun`."""
        return self.policy.run.digests()

    def unsaved(self) -> str | None:
        """See `FinishedRun`."""
        return self.policy.run.progress.unsaved()

    def log(self, event: events.Event) -> None:
        """See `FinishedRun`."""
        self.feed(event)

    def make_room(self) -> None:
        """See `FinishedRun`."""
        self.lighthouse.tell(effects.MakeRoom())

    async def pause(self, seconds: float) -> bool:
        """See `FinishedRun`."""

        def cut_short() -> object:
            return self.policy.run.interruptions or self.policy.ending.failing

        await self.tasks.until(cut_short, seconds)
        return not cut_short()

    async def ask(self, call: Callable[[Any], T], verb: str) -> T | None:
        """See `FinishedRun`."""
        run, died = self.policy.run, set[tuple[int, int]]()
        while True:
            await self.tasks.until(lambda: run.finisher(died) is not None or self.policy.ending.given_up)
            if (replica := run.finisher(died)) is None:
                return None
            died.add((replica, run.replicas[replica].incarnation))  # Unless it answers.
            try:
                async with asyncio.timeout(run.config.patience):
                    if (answer := await self.supervisors.ask(replica, call)) is not None:
                        return answer
            except (ActorError, TimeoutError) as error:
                raise FinalizeError(
                    f"Could not {verb} the final weights: {str(error) or 'timed out'}"
                ) from None
