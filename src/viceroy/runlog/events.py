"""The events of a run's log, with a class for each. docs/run-files.md describes them for users.

On disk an event is one JSON object. A field whose default is None is left out while it is None, unless its
class lists it in `written_as_null`. A field that an earlier release did not write needs a default.
"""

import functools
import json
import math
import os
import socket
from typing import Any, ClassVar, TypedDict

import msgspec
from msgspec import UNSET, UnsetType

FORMAT = 1
"""The version of the log's format."""

Json = dict[str, Any]
"""A JSON object."""


class Event(msgspec.Struct, kw_only=True, tag_field="event"):
    """One line of the log."""

    written_as_null: ClassVar[tuple[str, ...]] = ()

    time: float = 0.0
    """In Unix seconds. The writer fills it in if it is zero."""
    extra: Json = {}
    """The fields that the class does not declare. They are written as they were read."""

    @property
    def tag(self) -> str:
        """Its name in the log."""
        return str(self.__struct_config__.tag)


class Unknown(Event, tag=""):
    """An event of a later release, or one whose fields are damaged. All of them are in `extra`."""

    @property
    def tag(self) -> str:
        """Its name in the log."""
        return str(self.extra["event"])


class StackGroup(TypedDict):
    """The procs that have the same stack."""

    procs: list[str]
    stack: str


# The run


class RunStarted(Event, tag="run_started"):
    """A launch has begun. What the workload says of its inputs is in `extra`."""

    format: int = FORMAT
    config: Json = {}
    launcher: str | None = None


class RunEnded(Event, tag="run_ended"):
    """The base of a launch's last event."""

    word: ClassVar[str]
    status: ClassVar[int]


class RunFinished(RunEnded, tag="run_finished"):
    """The run has its result. `digests` maps each replica to a hash of its weights."""

    word, status = "Finished", 0

    digests: dict[str, str] = {}
    model: str | None = None
    step: int = 0


class RunFailed(RunEnded, tag="run_failed"):
    """The run cannot go on, or its result cannot be trusted."""

    word, status = "Failed", 1

    cause: str
    step: int | None = None


class RunInterrupted(RunEnded, tag="run_interrupted"):
    """The run was stopped before its end."""

    word, status = "Stopped", 130

    step: int = 0
    cause: str | None = None


class Stopping(Event, tag="stopping"):
    """The replicas have been told to stop at the next commit, and to save it."""


class Warned(Event, tag="warned"):
    """The scheduler is about to take the machines back."""


class Requeued(Event, tag="requeued"):
    """The run is in the scheduler's queue again."""


class Scaled(Event, tag="scaled"):
    """The user has asked for that many replicas."""

    replicas: int


class Waiting(Event, tag="waiting"):
    """Training waits, since there are too few replicas."""

    replicas: int
    needed: int


class ProcStarted(Event, tag="proc_started"):
    """One of the run's processes has started."""

    role: str
    pid: int = 0
    host: str = ""
    replica: int | None = None
    rank: int | None = None
    incarnation: int | None = None


class SettingsChanged(Event, tag="settings_changed"):
    """A resumed run uses other settings. Each name maps to its old and its new value."""

    settings: dict[str, tuple[Any, Any]]
    replica: int | None = None


class SettingsKept(Event, tag="settings_kept"):
    """A checkpoint's settings stay. Each name maps to its value and the script's."""

    settings: dict[str, tuple[Any, Any]]
    replica: int


# Steps


class Commit(Event, tag="commit", kw_only=True):
    """A round has been committed. The rest of the lighthouse's record, such as `samples`, is in `extra`."""

    written_as_null = ("loss",)

    step: int
    round: int = 0
    epoch: int = 0
    replicas: list[int]
    loss: float | None = None
    tokens: int = 0
    skipped: bool = False
    stands_for: int | None = None
    """Never on disk. A reader that skims sets it to the number of commits that this one ends."""


class Restored(Event, tag="restored"):
    """The run has gone back to that step. Later commits replace the earlier ones of their steps."""

    step: int
    tier: str = "disk"
    seconds: float = 0.0
    path: str = ""
    replicas: list[int] = []
    repeated: int = 0
    """How many committed steps are computed again."""
    cause: str = ""
    """Why no snapshot, or no newer one, could be used."""


class CaughtUp(Event, tag="caught_up"):
    """After going back, the run has committed a step that it never had before."""

    step: int
    seconds: float
    """Since the last commit before the run went back. All but one step of that time is lost."""


class SnapshotRebuilt(Event, tag="snapshot_rebuilt"):
    """A rank has made its lost snapshot anew, from that many bytes of other hosts' snapshots and parity."""

    replica: int
    rank: int
    bytes: int
    seconds: float


class Protected(Event, tag="protected"):
    """A script with torchrun's flags will be restored. Without `memory`, that is from its checkpoints."""

    loop: str
    state: list[str]
    memory: bool = True


class Unprotected(Event, tag="unprotected"):
    """A script with torchrun's flags cannot be restored. The cause says what it lacks."""

    cause: str


class Remembered(Event, tag="remembered"):
    """A value that a rank gets again after each restart, such as the name of its logger's run."""

    key: str
    value: Any


class SnapshotsOff(Event, tag="snapshots_off"):
    """The replica takes no snapshots, so only another replica or a checkpoint can restore it."""

    replica: int
    cause: str


class ParityOff(Event, tag="parity_off"):
    """The replica's snapshots have no parity, so they do not survive the loss of a host."""

    replica: int
    cause: str


class Parted(Event, tag="parted"):
    """The replicas' states differ, and nothing shows which is right."""

    step: int
    cause: str


class InDoubt(Event, tag="in_doubt"):
    """The steps from `first` to `last` may have been computed wrongly."""

    written_as_null = ("checkpoint",)

    first: int
    last: int
    cause: str
    checkpoint: int | UnsetType | None = UNSET
    """After `SetAside`: the step of the checkpoint that the run goes back to, or None if it has none."""

    @property
    def no_older_checkpoint(self) -> bool:
        """Whether it is known that no checkpoint is older than those steps."""
        return self.checkpoint is not UNSET and (self.checkpoint is None or self.checkpoint >= self.first)


class WrongSum(Event, tag="wrong_sum"):
    """The all-reduce has erred, and the step is computed again."""

    step: int
    cause: str


class Unchecked(Event, tag="unchecked"):
    """Gradients do not repeat, so none is computed twice any more."""

    step: int


class Mismatch(Event, tag="mismatch"):
    """The replicas of a TorchFT script made different calls, and the step is discarded."""

    step: int
    cause: str


# Replicas


class FaultInjected(Event, tag="fault_injected"):
    """`--fault` has caused one. It has no replica if the lighthouse is the victim."""

    written_as_null = ("replica", "rank")

    kind: str
    replica: int | None = None
    rank: int | None = None


class Failure(Event, tag="failure", kw_only=True):
    """An incarnation of a replica has failed, and its processes have been killed."""

    written_as_null = ("rank",)

    replica: int
    cause: str
    incarnation: int = 0
    rank: int | None = None
    host: str = ""
    log: list[str] = []
    stacks: list[StackGroup] | None = None


class Restarted(Event, tag="restarted"):
    """An incarnation that had not failed has been ended, so that the next loads an earlier state."""

    replica: int
    incarnation: int
    cause: str


class Suspended(Event, tag="suspended"):
    """A replica is left out of the steps, and keeps its processes."""

    replica: int
    kind: str
    cause: str


class SetAside(Event, tag="set_aside"):
    """A rank has computed wrongly twice."""

    replica: int
    incarnation: int
    rank: int
    cause: str
    host: str | None = None
    device: str | None = None


class Straggler(Event, tag="straggler"):
    """A replica takes that many times as long as its peers. With 1, it keeps pace again."""

    replica: int
    slowdown: float


class Stacks(Event, tag="stacks"):
    """A replica's stacks, after an event of the kind `of`. `rank` is the one that stands out."""

    replica: int
    of: str
    stacks: list[StackGroup]
    rank: int | None = None
    host: str | None = None


class Healing(Event, tag="healing"):
    """A replica has begun to copy the state from its peers."""

    replica: int


class HealProgress(Event, tag="heal_progress"):
    """A healer holds that many bytes of the state."""

    replica: int
    bytes: int
    total: int


class HealWait(Event, tag="heal_wait"):
    """The others wait for a replica's heal."""

    replica: int
    step: int
    cause: str


class Healed(Event, tag="healed"):
    """A replica holds the whole state again."""

    replica: int
    step: int
    donors: list[int]
    bytes: int
    seconds: float
    waited: float = 0.0


class Rejoined(Event, tag="rejoined"):
    """A replica has had a part in a commit, that many seconds after its failure."""

    replica: int
    step: int
    seconds: float


class Standby(Event, tag="standby"):
    """A replica is a spare. With a `cause`, it does not keep up with the state."""

    replica: int
    current: bool = True
    cause: str = ""


class Left(Event, tag="left"):
    """A replica has left on purpose."""

    replica: int


class Retired(Event, tag="retired"):
    """A replica has spent its budgets, and is not started again."""

    replica: int
    cause: str | None


class PathBroken(Event, tag="path_broken"):
    """The first replica cannot read from the second."""

    replicas: tuple[int, int]
    cause: str


class PathMended(Event, tag="path_mended"):
    """Two replicas reach each other again."""

    replicas: tuple[int, int]


class Route(Event, tag="route"):
    """The paths by which gradients and healed state travel between the replicas."""

    gradients: list[str]
    heals: list[str]


class FastPathOff(Event, tag="fast_path_off"):
    """A path such as verbs has failed its trial, and the rank takes a slower one."""

    replica: int
    rank: int
    host: str
    path: str
    cause: str


# Hosts


class HostStuck(Event, tag="host_stuck"):
    """A replica's trainer has outlived SIGKILL."""

    replica: int
    rank: int | None
    cause: str


class HostSetAside(Event, tag="host_set_aside"):
    """A host gets no more replicas."""

    host: str
    replica: int
    cause: str


class HostRequested(Event, tag="host_requested"):
    """The scheduler has been asked for a host in place of that one."""

    host: str


class HostReplaced(Event, tag="host_replaced"):
    """The scheduler has given another host."""

    host: str
    by: str
    seconds: float


class HostRefused(Event, tag="host_refused"):
    """The scheduler has given no other host."""

    host: str
    cause: str


class Moved(Event, tag="moved"):
    """A replica goes on from another host."""

    replica: int
    to: str
    cause: str


# The lighthouse and the manager


class LighthouseFailed(Event, tag="lighthouse_failed"):
    """The lighthouse has died, or has stopped answering."""

    cause: str


class Rebuilt(Event, tag="rebuilt"):
    """A new lighthouse has learnt the job from those replicas."""

    term: int
    step: int
    replicas: list[int]


class Fenced(Event, tag="fenced"):
    """The lighthouse commits nothing until it hears from the controller."""

    step: int


class ManagerReplaced(Event, tag="manager_replaced"):
    """A detached run's new manager has taken over."""

    term: int
    step: int


class Adopted(Event, tag="adopted"):
    """The new manager has taken over a replica's supervisor."""

    replica: int


# Files and evaluations


class Checkpoint(Event, tag="checkpoint"):
    """A whole checkpoint has been published. It took `cost` seconds from training."""

    step: int
    path: str
    cost: float | None = None


class CheckpointFailed(Event, tag="checkpoint_failed"):
    """A checkpoint could not be written or read."""

    step: int
    cause: str
    cost: float | None = None


class LowStorage(Event, tag="low_storage"):
    """The checkpoints' folder has fewer bytes free than two of them need."""

    path: str
    free: int
    needed: int


class LogFailed(Event, tag="log_failed"):
    """The events around this one reached the file late."""

    cause: str


class ModelFailed(Event, tag="model_failed"):
    """The final model could not be saved, and that is tried again for so many seconds."""

    cause: str
    seconds: float


class Evaluated(Event, tag="evaluated"):
    """The loss on held-out data. That of the final weights has a `prompt` and a `sample`."""

    loss: float | None
    step: int | None = None
    replica: int | None = None
    prompt: str | None = None
    sample: str | None = None


class EvaluationSkipped(Event, tag="evaluation_skipped"):
    """That step's weights were not evaluated."""

    cause: str
    step: int | None = None
    replica: int | None = None


class EvaluationFailed(Event, tag="evaluation_failed"):
    """An evaluation has failed. The run can still succeed."""

    cause: str
    step: int | None = None
    replica: int | None = None


_CLASSES: dict[object, type[Event]] = {
    each.__struct_config__.tag: each
    for each in (*Event.__subclasses__(), *RunEnded.__subclasses__())
    if each not in (Unknown, RunEnded)
}


def proc_started(role: str, replica: int | None = None) -> ProcStarted:
    """The event of this process's start."""
    return ProcStarted(role, os.getpid(), socket.gethostname(), replica)


def replica_of(event: Event) -> int | None:
    """The replica that an event is about, if it is about one."""
    return getattr(event, "replica", None)


@functools.cache
def _fields(kind: type[Event]) -> dict[str, bool]:
    """The class's own fields, and whether each is left out while it is None."""
    return {
        field.name: field.default is None and field.name not in kind.written_as_null
        for field in msgspec.structs.fields(kind)
        if field.name not in ("time", "extra")
    }


def to_json(event: Event) -> Json:
    """The event as the log has it."""
    fields: Json = {"time": event.time, "event": event.tag}
    for name, optional in _fields(type(event)).items():
        if (value := getattr(event, name)) is not UNSET and not (optional and value is None):
            fields[name] = value
    return fields | event.extra


def from_json(fields: Json) -> Event:
    """The event with those fields. Raises ValueError if its kind is known and they do not fit that."""
    kind = _CLASSES.get(fields["event"], Unknown)
    declared, known, extra = _fields(kind), {}, {}
    for name, value in fields.items():
        if name in declared or name == "time":
            known[name] = value
        elif name != "event" or kind is Unknown:
            extra[name] = value
    try:
        return msgspec.convert(known | {"extra": extra}, kind)
    except msgspec.ValidationError as error:
        raise ValueError(f"the event {fields['event']} is malformed: {error}") from None


def from_any_json(fields: Json) -> Event:
    """As `from_json`, but a malformed event is `Unknown`."""
    try:
        return from_json(fields)
    except ValueError:
        return Unknown(extra=fields)


def as_line(fields: Json) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(
        {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    )
