"""Which hosts each replica has, and how it gets others: a spare one, or a new one from the scheduler."""

import itertools
from dataclasses import dataclass, field

from viceroy.orchestrator.policy.effects import RequestHost
from viceroy.orchestrator.policy.inputs import HostDenied, HostGranted, HostProbed
from viceroy.orchestrator.policy.state import Host, RunState
from viceroy.runlog import events

RETRY_SECONDS = 0.2
"""Between two probes of a host that does not answer."""

_QUEUE_SECONDS = 3.0  # Between looks for a spare host, while the scheduler is being asked.
_LOST_SECONDS = 1.0  # A worker whose agent was killed has another within this.


@dataclass
class _Search:
    """It goes through a replica's hosts in turn, until each has answered or has been replaced."""

    next_round: float
    silent_since: float
    index: int = 0
    silent: set[int] = field(default_factory=set)  # The hosts that have not answered in this round.
    probe: tuple[int, int] | None = None  # Its number and its host.


class Placement:
    """A replica keeps a host for as long as that answers and has not been set aside."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._searches: dict[int, _Search] = {}  # By replica.

    @property
    def searching(self) -> bool:
        """Whether some replica is waiting for hosts."""
        return bool(self._searches)

    def assign(self, replica: int) -> None:
        """Gives a new replica the hosts that have the fewest others.

        At the start, it rather has one that was set aside, and so gets a new one, than share another's GPUs.
        """
        run = self._run

        def drawbacks(host: int) -> tuple[bool, int, bool]:
            unusable = not run.hosts[host].usable
            return unusable and run.under_way, len(run.replicas_on(host)), unusable

        order = sorted(range(len(run.hosts)), key=drawbacks)
        self._place(replica, order[: run.config.hosts_per_replica])

    def _place(self, replica: int, hosts: list[int]) -> None:
        """Its slot decides its GPUs, so it gets one that is free on all of these hosts."""
        run = self._run
        others = {other for host in hosts for other in run.replicas_on(host)} - {replica}
        taken = {run.replicas[other].slot for other in others}
        run.replicas[replica].hosts = hosts
        run.replicas[replica].slot = next(slot for slot in itertools.count() if slot not in taken)

    def _spares(self) -> list[int]:
        """A host that was granted for replicas which have yet to move to it is not spare."""
        run = self._run
        promised = {host.successor for index, host in enumerate(run.hosts) if run.replicas_on(index)}
        return [host for host in run.usable_hosts() if not run.replicas_on(host) and host not in promised]

    def _may_allocate(self, replica: int) -> bool:
        return self._run.setup.can_allocate and self._run.replicas[replica].allocations.has_more

    def set_aside(self, replica: int, rank: int | None, cause: str, proven: bool) -> bool:
        """Gives up that rank's host for good, if another can be had. With `proven` it is known to be bad."""
        run, state = self._run, self._run.replicas[replica]
        index = state.hosts[(rank or 0) // run.config.procs_per_host]
        # Unless the others have gone on meanwhile, the fault is the program's and would follow it anywhere.
        others_train = proven or run.progress.committed_at > (state.failed_at or 0) + RETRY_SECONDS
        worth_asking = self._may_allocate(replica) and others_train and run.replicas_on(index) == [replica]
        leaving = [
            host for each in self._searches for host in run.replicas[each].hosts if run.hosts[host].faulty
        ]
        if len(self._spares()) <= len(leaving) and not worth_asking:  # Those that are moving take spares too.
            return False
        if not (host := run.hosts[index]).faulty:
            host.faulty = True
            run.log(events.HostSetAside(host.name, replica, cause))
        return True

    def search(self, replica: int, delay: float) -> None:
        """Begins, after that delay, to find it hosts that answer. `advance` returns the outcome."""
        self._searches[replica] = _Search(self._run.now + delay, self._run.now + delay)

    def cancel(self, replica: int) -> None:
        """It needs no hosts any more."""
        self._searches.pop(replica, None)

    def take_over(self) -> None:
        """The earlier manager's probes and requests will never be answered."""
        for host in self._run.hosts:
            host.requested_at = host.agent = None
        for replica in self._searches:
            self.search(replica, 0.0)

    def _may_keep(self, index: int) -> bool:
        """A host that was only cut off may come back, unless the scheduler is taking it away."""
        host = self._run.hosts[index]
        return not host.faulty and host.requested_at is None and host.successor is None

    def _candidates(self, own: int) -> list[int]:
        successor = self._run.hosts[own].successor
        granted = [] if successor is None or not self._may_keep(successor) else [successor]
        return [own] * self._may_keep(own) + granted + self._spares()

    def advance(self) -> list[tuple[int, str | None]]:
        """Returns the replicas whose search has ended, each with the cause if it has found nothing."""
        ended: list[tuple[int, str | None]] = []
        for replica, search in list(self._searches.items()):
            cause = None
            if search.index < self._run.config.hosts_per_replica and not (
                cause := self._go_on(replica, search)
            ):
                continue
            del self._searches[replica]
            ended.append((replica, cause))
        return ended

    def _go_on(self, replica: int, search: _Search) -> str | None:
        """Returns why the search has failed, if it has."""
        run, state = self._run, self._run.replicas[replica]
        while not search.probe and run.due(search.next_round):
            own = state.hosts[search.index]
            if untried := [host for host in self._candidates(own) if host not in search.silent]:
                search.probe = run.probe(untried[0]), untried[0]
                break
            search.silent.clear()
            host, waited = run.hosts[own], run.now - search.silent_since
            given_up = host.faulty or waited > _LOST_SECONDS
            if host.successor is not None:  # That one has been lost in its turn.
                self._place(replica, [host.successor if each == own else each for each in state.hosts])
                search.silent_since = run.now
            elif given_up and run.warned and run.stopping:  # The whole run is about to be queued again.
                return f"the scheduler has taken {host.name} back"
            elif host.requested_at is not None:  # A scheduler's queue takes as long as it takes.
                search.next_round = run.now + _QUEUE_SECONDS
            elif self._may_allocate(replica) and given_up:
                state.allocations.spend()
                host.lost, host.requested_at = True, run.now
                run.log(events.HostRequested(host.name))
                avoid = run.setup.set_aside | {each.name for each in run.hosts if each.faulty}
                run.emit(RequestHost(own, sorted(avoid)))
            elif host.faulty or waited > run.config.patience:
                return f"there is no host to take the place of {host.name}"
            else:
                search.next_round = run.now + RETRY_SECONDS
        return None

    def on_probed(self, answer: HostProbed) -> None:
        """An answer that no search waits for is ignored."""
        for replica, search in self._searches.items():
            if search.probe and search.probe[0] == answer.probe:
                (_, host), search.probe = search.probe, None
                own = self._run.replicas[replica].hosts[search.index]
                # Another replica may have taken a spare host while this one's probe was on its way.
                if answer.agent is None or host not in self._candidates(own):
                    search.silent.add(host)
                else:
                    self._accept(replica, own, host, answer.agent)
                    search.index, search.silent, search.silent_since = search.index + 1, set(), self._run.now

    def _accept(self, replica: int, own: int, index: int, agent: int) -> None:
        run, host = self._run, self._run.hosts[index]
        host.lost = False
        if index != own:
            self._place(replica, [index if each == own else each for each in run.replicas[replica].hosts])
            cause = "its host was set aside" if run.hosts[own].faulty else "its host was lost"
            run.log(events.Moved(replica, host.name, cause))
        if host.agent != agent and run.setup.logs_agents:
            run.log(events.ProcStarted("host", agent, host.name))
        host.agent = agent

    def on_answered(self, answer: HostGranted | HostDenied) -> None:
        """The scheduler's answer wakes the searches that were waiting for it."""
        run, lost = self._run, self._run.hosts[answer.lost]
        assert lost.requested_at is not None
        if isinstance(answer, HostGranted):
            lost.successor = len(run.hosts)
            run.hosts.append(Host(answer.name, answer.local))
            run.log(events.HostReplaced(lost.name, answer.name, run.now - lost.requested_at))
        else:
            run.log(events.HostRefused(lost.name, answer.cause))
        lost.requested_at = None
        for replica, search in self._searches.items():
            if run.replicas[replica].hosts[search.index] == answer.lost:
                search.next_round = search.silent_since = run.now
