"""What the policy is told, besides events that go into the log as they are."""

import json
from dataclasses import dataclass, replace

import msgspec

from viceroy.runlog import events
from viceroy.runlog.events import Commit, Json
from viceroy.settings.run import Fault


@dataclass(frozen=True)
class Message:
    """The base of the inputs that are not events of the log."""


Input = Message | events.Event
"""Anything that `Policy.step` takes."""


# From the manager itself


@dataclass(frozen=True)
class Launched(Message):
    """The first input of a launch. `term` is for its first lighthouse."""

    term: int


@dataclass(frozen=True)
class TookOver(Message):
    """The first input of a manager's successor, with the commits logged since the policy was saved."""

    term: int
    commits: list[Commit]
    local_hosts: list[int]
    """Those that are the successor's machine, which may be another than its predecessor's."""


@dataclass(frozen=True)
class Tick(Message):
    """`Policy.wake_at` has come."""


@dataclass(frozen=True)
class Interrupted(Message):
    """Ctrl-C or its like. The first stops the run with a checkpoint, and the second at once."""

    signal: int = 15


@dataclass(frozen=True)
class ScaleAsked(Message):
    """`viceroy scale`."""

    replicas: int


@dataclass(frozen=True)
class FaultDue(Message):
    """`--fault` has chosen its next victim."""

    kind: Fault
    replica: int


@dataclass(frozen=True)
class HostProbed(Message):
    """Answers `ProbeHost` with the pid of the host's agent, or None if that was silent."""

    probe: int
    agent: int | None


@dataclass(frozen=True)
class HostGranted(Message):
    """Answers `RequestHost`. The new host has the next free number."""

    lost: int
    name: str
    local: bool


@dataclass(frozen=True)
class HostDenied(Message):
    """Answers `RequestHost`."""

    lost: int
    cause: str


@dataclass(frozen=True)
class CheckpointsAbandoned(Message):
    """Answers `AbandonCheckpoints` with the step of the newest one that is left."""

    newest: int | None
    failed: bool = False
    """Some may still have their names."""


@dataclass(frozen=True)
class Finalized(Message):
    """Answers `Finalize`. With no outcome, no replica was left to give the result."""

    outcome: events.RunFinished | events.RunFailed | None


# About the lighthouse's process


@dataclass(frozen=True)
class LighthouseSpawned(Message):
    """Answers `StartLighthouse`. It takes orders from now on."""

    host: int | None


@dataclass(frozen=True)
class LighthouseClaimed(Message):
    """Answers `ClaimLighthouse`."""


@dataclass(frozen=True)
class LighthouseUp(Message):
    """Answers `MeetLighthouse`."""


@dataclass(frozen=True)
class LighthouseDrained(Message):
    """Answers `DrainLighthouse`."""


@dataclass(frozen=True)
class LighthouseDown(Message):
    """It has died or fallen silent. With `host_lost`, its whole host is silent while others answer."""

    cause: str
    host_lost: bool = False


@dataclass(frozen=True)
class LighthouseEnded(Message):
    """Answers `EndLighthouse`. Unless that is `confirmed`, it may still live and commit."""

    confirmed: bool


# From the lighthouse


@dataclass(frozen=True)
class Evicted(Message):
    """An incarnation has been put out of the job. If it is `alive`, its supervisor must kill it."""

    replica: int
    incarnation: int
    reason: str
    alive: bool


@dataclass(frozen=True)
class Released(Message):
    """A replica has left the job between two steps."""

    replica: int


@dataclass(frozen=True)
class GoingBack(Message):
    """The lighthouse has begun to look for an earlier state: before that doubt, or else after a loss."""

    doubt: events.InDoubt | None = None


@dataclass(frozen=True)
class StateLost(Message):
    """No replica holds the last commit."""

    can_go_back: bool
    cause: str = ""
    """Why no snapshot could be used, if any was looked for."""


@dataclass(frozen=True)
class WentBack(Message):
    """The job goes on from that commit."""

    event: events.Restored
    commit: Commit


@dataclass(frozen=True)
class JobStopped(Message):
    """Answers `StopJob`: no replica is left. `savable` says that there were steps to save."""

    savable: bool


# About one supervisor


@dataclass(frozen=True)
class SupervisorReport(Message):
    """The base of what counts only while that generation is still the replica's supervisor."""

    replica: int
    generation: int


@dataclass(frozen=True)
class SupervisorDown(SupervisorReport):
    """It has died, and its trainers with it."""

    cause: str


@dataclass(frozen=True)
class HostsLost(SupervisorReport):
    """It starts no more trainers, since the hosts at those places among its own do not answer."""

    places: list[int]


@dataclass(frozen=True)
class SupervisorAdopted(SupervisorReport):
    """Answers `AdoptSupervisor` with the reports that the earlier manager may have missed."""

    missed: list[Input]


@dataclass(frozen=True)
class Exhausted(SupervisorReport):
    """Its trainers have spent their budget of restarts. `rank` failed last."""

    rank: int | None


@dataclass(frozen=True)
class Stuck(SupervisorReport):
    """A trainer has outlived SIGKILL."""

    rank: int | None


@dataclass(frozen=True)
class Unfit(SupervisorReport):
    """A restart of this replica would fail in the same way."""

    cause: str


@dataclass(frozen=True)
class Departed(SupervisorReport):
    """Its trainers have left on purpose, and it starts no more."""


@dataclass(frozen=True)
class Finished(SupervisorReport):
    """All ranks of that incarnation have run the workload to its end."""

    incarnation: int
    digest: str | None


# From trainers


@dataclass(frozen=True)
class Refused(Message):
    """No restart of any replica can help. The cause says what the user must change."""

    cause: str


def not_restarted(cause: str, restarts: int) -> str:
    """The cause with which a group that cannot be restored ends the run."""
    why = "The script has used up its --max-restarts" if restarts else "The script has failed"
    return f"{why}{', and nothing protects it' * (not restarts)}: {cause}"


@dataclass(frozen=True)
class ImportsLearnt(Message):
    """The modules that a fork server can import for a group's script. None if they must be learnt again."""

    modules: list[str] | None


@dataclass(frozen=True)
class DeviceNamed(Message):
    """What a rank computes on."""

    replica: int
    rank: int
    device: str


@dataclass(frozen=True)
class JobEnded(Message):
    """A script's rank has left a job, with these digests of its tensors, if it has taken them."""

    replica: int
    rank: int
    step: int
    digests: list[tuple[str, int]]


@dataclass(frozen=True)
class ForeignCommit(Message):
    """Another library has decided this commit, and any of its replicas may report it."""

    commit: Commit


def _commit(fields: Json) -> Commit:
    commit = events.from_json(fields | {"event": "commit"})
    assert isinstance(commit, Commit)
    return commit


def from_lighthouse(fields: Json) -> Input:
    """Translates one of `ft.Lighthouse`'s events."""
    match fields["event"]:
        case "evicted":
            return msgspec.convert(fields, Evicted)
        case "left":
            return Released(fields["replica"])
        case "going_back" if "first" in fields:
            return GoingBack(events.InDoubt(fields["first"], fields["last"], fields["cause"]))
        case "going_back":
            return GoingBack()
        case "lost":
            return StateLost(
                fields["checkpoint"] is not None or fields["fallback"] is not None, fields["cause"]
            )
        case "restored":
            event = events.from_json({name: value for name, value in fields.items() if name != "commit"})
            assert isinstance(event, events.Restored)
            return WentBack(event, _commit(fields["commit"]))
        case "stopped":
            return JobStopped(fields["savable"])
    return events.from_json(fields)


def from_trainer(fields: Json) -> Input:
    """Translates what is given to `ft.launcher.on_event`. It raises in the trainer if that is not JSON."""
    fields = json.loads(json.dumps(fields))
    match fields["event"]:
        case "fatal":
            return Refused(fields["cause"])
        case "device":
            return msgspec.convert(fields, DeviceNamed)
        case "job_ended":
            return msgspec.convert(fields, JobEnded)
        case "commit":
            return ForeignCommit(_commit(fields))
    return events.from_any_json(fields)


def dated(message: Input, time: float) -> Input:
    """The same input, which will be logged with that time and not with the time of its arrival."""
    if isinstance(message, WentBack):
        return replace(message, event=msgspec.structs.replace(message.event, time=time))
    return msgspec.structs.replace(message, time=time) if isinstance(message, events.Event) else message
