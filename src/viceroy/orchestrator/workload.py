"""All that the orchestrator knows of a run's work, and all that the work knows of the orchestrator."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self, TypeVar

from viceroy import ft
from viceroy.actor import Port
from viceroy.orchestrator.policy.effects import GroupState
from viceroy.orchestrator.policy.inputs import Input
from viceroy.runlog import events
from viceroy.runlog.view import PlainView, View

T = TypeVar("T")


@dataclass(frozen=True)
class Started:
    """A trainer's report that its process is there."""

    event: events.ProcStarted


@dataclass(frozen=True)
class Noted:
    """A trainer's report that is for the manager. Only the supervisor knows the manager's successors."""

    message: Input


@dataclass(frozen=True)
class Joined:
    """A trainer's report that its start is over. From now on the lighthouse notices if it hangs."""


@dataclass(frozen=True)
class Done:
    """A trainer's report that the workload has returned, or was `released` from the job before its end."""

    digest: str | None
    released: bool = False


@dataclass(frozen=True)
class Failed:
    """Why an incarnation must end."""

    rank: int | None
    cause: str
    secondary: bool = False
    """It is probably the effect of another failure, whose own report is still on its way."""
    excluded: bool = False
    """The lighthouse has put it out of the job, and the manager is about to say why."""
    fatal: Literal["", "replica", "job"] = ""
    hung: bool = False
    """Its procs live, and their stacks say why."""
    log: list[str] | None = None
    """Its last lines, if they came with the news of its end."""
    in_preload: bool = False
    planned: bool = False
    """Nothing is wrong with it. The manager has ordered a restart."""


@dataclass(frozen=True)
class Active:
    """A group's trainer reports that it does not hang. With a `rank`, that begins or ends its training."""

    rank: int | None = None
    training: bool = False


Report = Started | Noted | Joined | Active | Done | Failed
"""What a supervisor hears of its trainers."""


@dataclass(frozen=True)
class RankPlacement:
    """What a trainer is told besides its seat."""

    slot: int
    """Its replica's number among those on the host."""
    store: int
    """The port of the replica's store, if it has several ranks."""
    blank: bool
    """Initial weights would only be overwritten."""
    local_ranks: int
    """How many of the replica's ranks each of its hosts has."""
    store_host: str
    owner: Port[Report] | None = None
    group: GroupState | None = None
    checkpoints: str = ""
    """Where this host finds the run's."""

    def report(self, report: Report) -> None:
        """Sends it to the replica's supervisor."""
        if self.owner:
            self.owner.send(report)

    def tell(self, message: Input) -> None:
        """Sends it to the manager, who puts an event in the run's log."""
        self.report(Noted(message))

    def gpu(self, rank: int, gpus: int) -> int:
        """The index of that rank's GPU, on a host with so many."""
        return (self.slot * self.local_ranks + rank % self.local_ranks) % gpus


class Fatal(Exception):
    """Raised by `Workload.train` if a restart would fail in the same way. The text says what to change."""

    def __init__(self, advice: str, for_all: bool) -> None:
        super().__init__(advice)
        self.for_all = for_all


class Outdated(Exception):
    """Raised by `Workload.train` if the fork server has imported other code than the launch's."""


class FinalizeError(Exception):
    """The run has no result. The text is the cause in `run_failed`."""


class FinishedRun(Protocol):
    """What `Workload.finalize` may ask of the manager."""

    def digests(self) -> dict[str, str]:
        """What `Workload.train` has returned, by replica."""

    def unsaved(self) -> str | None:
        """Why the last step has no checkpoint, if it has none."""

    def log(self, event: events.Event) -> None:
        """Puts it in the run's log."""

    def make_room(self) -> None:
        """Removes all checkpoints but the newest."""

    async def pause(self, seconds: float) -> bool:
        """Waits, and returns False as soon as the run is told to stop or cannot go on."""

    async def ask(self, call: Callable[[Any], T], verb: str) -> T | None:
        """Calls it with the workload of each rank of a finished replica, and if that one dies, of another.

        Returns rank 0's answer, or None if no replica is left.
        Raises FinalizeError, saying that it could not `verb` the final weights.
        """


@dataclass(frozen=True)
class GroupRules:
    """For a workload that is one group, which restarts as a whole and has no part in the lighthouse."""

    plain_restarts: int
    """How often it is restarted if it cannot be restored."""
    shutdown_seconds: float
    """How long it then has after a signal."""
    remembered: dict[str, Any]
    """What an earlier launch has logged as `remembered`."""


class Workload(ABC):
    """What a run's trainers do. The manager has one, and a copy is pickled to each trainer."""

    preload: list[str]
    """The modules that the trainers' fork server imports."""

    @property
    def steps(self) -> int | None:
        """The last step. With None, the run is over when `train` has returned on all replicas."""
        return None

    @property
    def steps_per_commit(self) -> int:
        """More than one in DiLoCo."""
        return 1

    @property
    def group(self) -> GroupRules | None:
        """None for replicas."""
        return None

    def with_imports(self, modules: list[str]) -> Self:
        """For a group: the same, with those modules preloaded too, in place of any from an earlier call."""
        return self

    def unusable_imports(self) -> list[str]:
        """In a proc: those from `with_imports` that a fork server cannot do. It imports them all to see."""
        return []

    def was_forked(self) -> bool:
        """In a proc that was spawned with `preload`: whether a fork server has done those imports."""
        return True

    def open_view(self) -> View:
        """In the controller: what shows the run on its terminal."""
        return PlainView()

    def on_this_host(self) -> Self:
        """Called once by each replica's supervisor, and by the trainers of one that spans hosts."""
        return self

    def without_own_preloads(self) -> Self:
        """For when the user's modules are no longer on the disk as they were at the launch."""
        return self

    @abstractmethod
    def train(self, seat: ft.Seat, placement: RankPlacement) -> str | None:
        """In a trainer. Returns a digest of the final weights, and leaves the job open for late replicas."""

    async def finalize(self, run: FinishedRun) -> events.RunFinished | None:
        """In the manager, after training: makes the result. None if no replica was left to give it."""
        return events.RunFinished()
