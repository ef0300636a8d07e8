"""What the policy has the manager do. Hosts are named by their numbers in `RunState.hosts`."""

from dataclasses import dataclass, field
from typing import Any, Literal

from viceroy.runlog import events
from viceroy.settings.run import Fault


@dataclass(frozen=True)
class Log:
    """Append this to the run's log, and show it."""

    event: events.Event


@dataclass(frozen=True)
class ProbeHost:
    """Ask the host's agent for a sign of life."""

    probe: int
    host: int


@dataclass(frozen=True)
class RequestHost:
    """Ask the scheduler for a host in place of that one, on none of the machines in `avoid`."""

    lost: int
    avoid: list[str]


@dataclass(frozen=True)
class AbandonCheckpoints:
    """Rename the checkpoints of that step and of later ones, so that nothing goes on from them."""

    first: int


@dataclass(frozen=True)
class Finalize:
    """Training is over. Have the workload make the run's result."""


@dataclass(frozen=True)
class EndRun:
    """The last effect: end every proc, and then log the event."""

    event: events.RunEnded
    save_first: bool = False
    """The job has not been stopped, so the trainers are first given time to save by themselves."""
    abandon_from: int | None = None
    """The checkpoints from this step on must be abandoned, once no trainer can write another."""
    note: str = ""
    """For the terminal."""


# Supervisors


@dataclass
class GroupState:
    """What is known of a run that is one group. The policy and the supervisor each keep it current."""

    protected: bool
    restarts_left: int
    """For as long as it is not protected."""
    remembered: dict[str, Any] = field(default_factory=dict)
    imports: list[str] | None = None
    """None until they have been learnt."""


@dataclass(frozen=True)
class StartSupervisor:
    """Start a replica's supervisor on the first of those hosts, which have all just answered."""

    replica: int
    generation: int
    incarnation: int
    hosts: list[int]
    slot: int
    blank: bool
    """Its trainers' initial weights would only be overwritten."""
    group: GroupState | None = None


@dataclass(frozen=True)
class AdoptSupervisor:
    """Claim a supervisor that an earlier manager has started."""

    replica: int


@dataclass(frozen=True)
class EndSupervisor:
    """Kill a replica's supervisor. Its trainers end with it."""

    replica: int


@dataclass(frozen=True)
class RestartTrainers:
    """Replace that incarnation. A `planned` restart is no failure, and costs none of the budget."""

    replica: int
    incarnation: int
    cause: str
    planned: bool


@dataclass(frozen=True)
class RenewBudget:
    """The replica has had a part in a commit, so its earlier failures no longer count."""

    replica: int


@dataclass(frozen=True)
class SkipInitialWeights:
    """A step has been committed, so a restarted trainer's initial weights would only be overwritten."""

    replica: int
    skip: bool = True
    """False when the run starts over."""


@dataclass(frozen=True)
class Examine:
    """Report the trainers' stacks, after an event of the kind `of`."""

    replica: int
    of: Literal["suspended", "straggler"]


@dataclass(frozen=True)
class Dismiss:
    """Have the replica leave at the next commit, or at once if it has not joined."""

    replica: int


@dataclass(frozen=True)
class StopGroup:
    """Have a group save its next step and leave. One that cannot be restored is sent the signal instead."""

    replica: int
    signal: int


@dataclass(frozen=True)
class InjectFault:
    """Cause that fault in one of the replica's trainers."""

    replica: int
    kind: Fault


SupervisorOrder = (
    RestartTrainers | RenewBudget | SkipInitialWeights | Examine | Dismiss | StopGroup | InjectFault
)
"""The effects that are sent on to the replica's supervisor."""


# The lighthouse


@dataclass(frozen=True)
class StartLighthouse:
    """Start one on that host, or with None on the manager's machine."""

    term: int
    host: int | None
    replicas: int
    from_checkpoint: bool
    """It starts from the newest checkpoint, whatever the replicas hold."""
    is_successor: bool
    last: events.Commit | None
    """The newest commit that the manager knows."""
    history: dict[int, int]
    """As in `Progress`. It says which snapshots the job may go back to."""
    predecessor_may_live: bool
    """Then it must wait out that one's lease before it commits."""
    idle: bool = False
    """No trainer will join it, and the checkpoints are not its own."""


@dataclass(frozen=True)
class ClaimLighthouse:
    """Take over the lighthouse that an earlier manager has started."""


@dataclass(frozen=True)
class MeetLighthouse:
    """Learn its address, give that to the supervisors, and pass on its events from then on."""


@dataclass(frozen=True)
class DrainLighthouse:
    """Pass on all the events that it has now, and then say so."""


@dataclass(frozen=True)
class EndLighthouse:
    """Kill it, and wait at most that long for its death."""

    seconds: float


@dataclass(frozen=True)
class DeclareDead:
    """That incarnation and all before it are gone for good."""

    replica: int
    incarnation: int


@dataclass(frozen=True)
class ScaleJob:
    """Give work to that many replicas."""

    replicas: int


@dataclass(frozen=True)
class StopJob:
    """Release all replicas at the next commit, once one has saved it."""

    restarts: bool = False
    """If no replica holds it, a restarted one may bring a snapshot, and that is saved."""


@dataclass(frozen=True)
class ConfirmLogged:
    """The commits up to this one are on the disk, so the replicas may forget their records."""

    round: int
    epoch: int


@dataclass(frozen=True)
class MakeRoom:
    """The disk is full. Remove all checkpoints but the newest whole one."""


@dataclass(frozen=True)
class KillLighthouse:
    """For `--fault lighthouse`."""


LighthouseOrder = DeclareDead | ScaleJob | StopJob | ConfirmLogged | MakeRoom | KillLighthouse
"""The effects that are sent on to the lighthouse. One that it misses is lost."""

Effect = (
    Log | ProbeHost | RequestHost | AbandonCheckpoints | Finalize | EndRun
    | StartSupervisor | AdoptSupervisor | EndSupervisor | SupervisorOrder
    | StartLighthouse | ClaimLighthouse | MeetLighthouse | DrainLighthouse | EndLighthouse | LighthouseOrder
)  # fmt: skip
"""Anything that `Policy.step` returns."""
