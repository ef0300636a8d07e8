"""What the parts of the policy share: the replicas, the hosts, the job's progress, and the time."""

import enum
from collections.abc import Collection
from dataclasses import dataclass, field

from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.effects import Effect, GroupState, Log, ProbeHost, StopJob
from viceroy.orchestrator.policy.progress import Progress
from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig


@dataclass(frozen=True)
class Setup:
    """What the policy must know of a run besides its settings."""

    steps: int | None = None
    """The last step, if the workload knows it beforehand."""
    group: GroupState | None = None
    """For a run that is one group, as under torchrun."""
    can_allocate: bool = False
    """Whether a scheduler may give a host in place of a lost one."""
    preemptible: bool = False
    """Whether the scheduler sends SIGTERM when it takes a single host away."""
    lighthouse_on_hosts: bool = False
    """Whether the lighthouse runs on one of the hosts, and not on the manager's machine."""
    logs_agents: bool = False
    """Whether the hosts have other agents than the manager's own, which belong in the log."""
    set_aside: frozenset[str] = frozenset()
    """The names of the hosts that the run had set aside before it was requeued."""


@dataclass
class Host:
    """A machine. One that takes another's place is a new Host, even if it has the same name."""

    name: str
    local: bool = False
    """Whether it is the manager's machine."""
    faulty: bool = False
    """It has been set aside for good."""
    lost: bool = False
    """It was silent for so long that another was asked for."""
    requested_at: float | None = None
    """Set while the scheduler is being asked for another."""
    successor: int | None = None
    agent: int | None = None
    """The pid of its agent, as last logged."""

    @property
    def usable(self) -> bool:
        """Whether it may be given more work."""
        return not self.faulty and not self.lost


class Supervisor(enum.Enum):
    """How a replica stands with its supervisor."""

    NONE = enum.auto()
    SEEKING_HOSTS = enum.auto()
    ADOPTING = enum.auto()
    RUNNING = enum.auto()


@dataclass
class Replica:
    """What the policy knows of one replica."""

    supervisor_restarts: RestartBudget
    allocations: RestartBudget
    hosts: list[int] = field(default_factory=list)
    slot: int = 0
    """Its number among the replicas on those hosts, which decides its GPUs."""
    supervisor: Supervisor = Supervisor.NONE
    generation: int = 0
    """Counts its supervisors, so that a late report of an earlier one is not acted on."""
    incarnation: int = 0
    """The lowest that is not known to be dead."""
    started: dict[int, int] = field(default_factory=dict)
    """By rank, the last incarnation whose start is in the log."""
    devices: dict[int, str] = field(default_factory=dict)
    """By rank."""
    contributing: bool = False
    """It has had a part in a commit, and is still a member."""
    unresponsive: bool = False
    """It was left out for silence or a hang, and has not been heard of since."""
    straggles: bool = False
    faulted_until: float = 0.0
    """Until then it is taken to have an injected fault that has yet to show."""
    failed_at: float | None = None
    """The time of its first failure since its last commit."""
    cause: str | None = None
    """Of that failure."""
    dismissed: bool = False
    left: bool = False
    retired: bool = False
    finished: bool = False
    past_loop: bool = False
    """Its script has ended a job since its last commit."""
    digest: str | None = None

    @property
    def gone(self) -> bool:
        """Whether it will never run again."""
        return self.left or self.retired

    @property
    def supervised(self) -> bool:
        """Whether it has a supervisor that takes orders."""
        return self.supervisor in (Supervisor.ADOPTING, Supervisor.RUNNING)

    def leave_epoch(self) -> None:
        """It is no longer a member."""
        self.contributing, self.faulted_until = False, 0.0


class RunState:
    """The parts read and change this, and add their effects to it."""

    def __init__(self, config: RunConfig, setup: Setup, hosts: list[Host]) -> None:
        self.config, self.setup, self.hosts = config, setup, hosts
        for host in hosts:
            host.faulty |= host.name in setup.set_aside
        self.replicas: list[Replica] = []
        self.wanted = config.replicas
        self.progress = Progress(config.max_restarts)
        self.under_way = False
        """The first lighthouse has started, so the replicas may."""
        self.group = setup.group
        self.interruptions = 0
        self.signal = 15
        """That of the last interruption. A stop for any other reason counts as SIGTERM."""
        self.warned = False
        """The scheduler has said that it is about to take most of the hosts back."""
        self.stopping = False
        self.stop_order: StopJob | None = None
        """The lighthouse has been told this, and so must any successor be."""
        self.now = 0.0
        self.wake_at: float | None = None
        self.effects: list[Effect] = []
        self._probes = 0

    def emit(self, effect: Effect) -> None:
        """Adds an effect to those of the present step."""
        self.effects.append(effect)

    def log(self, event: Event) -> None:
        """Has the event logged."""
        self.effects.append(Log(event))

    def due(self, deadline: float) -> bool:
        """Whether that time has come. If it has not, the policy asks to be woken then."""
        if self.now < deadline:
            self.wake_at = deadline if self.wake_at is None else min(self.wake_at, deadline)
        return self.now >= deadline

    def probe(self, host: int) -> int:
        """Has the host probed, and returns the number that the answer will carry."""
        self._probes += 1
        self.emit(ProbeHost(self._probes, host))
        return self._probes

    def replicas_on(self, host: int) -> list[int]:
        """Those that have a place on that host."""
        return [index for index, each in enumerate(self.replicas) if host in each.hosts and not each.gone]

    def usable_hosts(self) -> list[int]:
        """Those that may be given more work."""
        return [index for index, host in enumerate(self.hosts) if host.usable]

    def staying(self) -> list[int]:
        """The replicas that are neither gone nor on their way out."""
        return [index for index, each in enumerate(self.replicas) if not each.gone and not each.dismissed]

    def may_bring_snapshot(self) -> bool:
        """Whether a replica may yet come back with one. With a single host, it has no parity elsewhere."""
        staying = (self.replicas[index] for index in self.staying())
        return any(
            each.supervised or len(each.hosts) > 1 or self.hosts[each.hosts[0]].usable for each in staying
        )

    def working(self) -> int:
        """How many replicas the lighthouse is to give work to."""
        return min(self.wanted, len(self.staying()))

    def too_few(self) -> str | None:
        """Why the replicas that can remain are not enough, if they are not."""
        remaining = sum(not each.gone for each in self.replicas)
        over = self.progress.step == self.setup.steps or any(each.finished for each in self.replicas)
        needed = 1 if over else self.config.min_replicas
        if remaining >= needed:
            return None
        return f"Only {remaining} of {len(self.replicas)} replicas can remain, and the run needs {needed}."

    def all_finished(self) -> bool:
        """Whether some replica has run the workload to its end, and no other is still to do so."""
        replicas = self.replicas
        return all(each.finished or each.gone for each in replicas) and any(
            each.finished for each in replicas
        )

    def digests(self) -> dict[str, str]:
        """Of the final weights, by replica."""
        return {str(index): each.digest for index, each in enumerate(self.replicas) if each.digest}

    def finisher(self, passed_over: Collection[tuple[int, int]] = ()) -> int | None:
        """A replica that holds the final weights that most have. Those incarnations are `passed_over`."""
        if self.progress.step != self.setup.steps:
            return None
        digests = [each.digest for each in self.replicas]
        holders = [
            index
            for index, each in enumerate(self.replicas)
            if each.finished and each.digest and (index, each.incarnation) not in passed_over
        ]
        return max(holders, key=lambda index: digests.count(digests[index]), default=None)
