"""Keeps the run a lighthouse: where one starts, what it is told first, and when it is replaced."""

import enum

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.placement import RETRY_SECONDS, Placement
from viceroy.orchestrator.policy.replicas import Replicas
from viceroy.orchestrator.policy.rollback import Rollback
from viceroy.orchestrator.policy.state import RunState, Supervisor
from viceroy.runlog import events

_ADOPTION_SECONDS = 3.0


class _Phase(enum.Enum):
    AWAITED = enum.auto()  # An effect is under way, and its answer leads to the next phase.
    BACKING_OFF = enum.auto()
    SEEKING_HOST = enum.auto()
    CLAIMED = enum.auto()
    UP = enum.auto()


class LighthouseFailover:
    """The lighthouse's life, from the policy's side."""

    def __init__(self, run: RunState, placement: Placement, replicas: Replicas, rollback: Rollback) -> None:
        self._run, self._placement, self._replicas, self._rollback = run, placement, replicas, rollback
        self.restarts = RestartBudget(run.config.max_restarts)
        self.failure: str | None = None
        """Why the run will have no lighthouse any more."""
        self._phase, self._deadline = _Phase.AWAITED, 0.0
        self._next_term = 0
        self._host: int | None = None
        self._host_lost = self._may_live = False  # Both are of the last one.
        self._silent: set[int] = set()  # The hosts that have not answered in this round of probes.
        self._probe: tuple[int, int] | None = None  # Its number and its host.
        self._seeking_since = 0.0

    @property
    def is_up(self) -> bool:
        """Whether its events are being heard."""
        return self._phase is _Phase.UP

    def _enter(self, phase: _Phase, seconds: float = 0.0) -> None:
        self._phase, self._deadline, self._probe = phase, self._run.now + seconds, None

    def _await(self, effect: effects.Effect) -> None:
        self._enter(_Phase.AWAITED)
        self._run.emit(effect)

    def launch(self, term: int) -> None:
        """Starts the first one."""
        self._next_term = term
        self._enter(_Phase.BACKING_OFF)

    def take_over(self) -> None:
        """Claims the earlier manager's. If that was being replaced, the claim fails."""
        self._await(effects.ClaimLighthouse())

    def advance(self) -> None:
        """Goes on from a phase that ends by itself."""
        run = self._run
        if self._phase is _Phase.UP and self._rollback.must_end_lighthouse:
            self._host_lost = False
            self._await(effects.EndLighthouse(run.config.silence_timeout))
        if self._phase is _Phase.BACKING_OFF and run.due(self._deadline):
            if self._rollback.holds_up_lighthouse:
                return
            if not run.setup.lighthouse_on_hosts:
                return self._start(None)
            self._enter(_Phase.SEEKING_HOST)
            self._silent, self._seeking_since = set(), run.now
        if self._phase is _Phase.SEEKING_HOST:
            self._seek_host()
        # A failure that no manager was told of belongs in the log before the commits that followed it.
        if self._phase is _Phase.CLAIMED and (
            all(each.supervisor is not Supervisor.ADOPTING for each in run.replicas)
            or run.due(self._deadline)
        ):
            self._meet()

    def _seek_host(self) -> None:
        """The best host is one whose loss would take neither the manager nor a replica with it."""
        run = self._run
        # A requeued run may have only hosts that it had set aside, and asks for others once it is under way.
        hosts = run.usable_hosts() or range(0 if run.under_way else len(run.hosts))
        while not self._probe and run.due(self._deadline):
            if untried := [host for host in hosts if host not in self._silent]:
                host = min(
                    untried, key=lambda h: (h == self._host, run.hosts[h].local, len(run.replicas_on(h)))
                )
                self._probe = run.probe(host), host
                return
            if self._placement.searching:  # The scheduler may yet give the replicas a host.
                self._seeking_since = run.now
            elif run.warned or run.now - self._seeking_since > run.config.patience:
                self.failure = "The lighthouse cannot start, since no host answers."
            self._silent, self._deadline = set(), run.now + RETRY_SECONDS

    def on_probed(self, answer: inputs.HostProbed) -> None:
        """It starts on the first host that answers."""
        if self._probe and self._probe[0] == answer.probe:
            (_, host), self._probe = self._probe, None
            if answer.agent is None:
                self._silent.add(host)
            else:
                self._start(host)

    def _start(self, host: int | None) -> None:
        run, last = self._run, self._run.progress.last
        self._await(
            effects.StartLighthouse(
                self._next_term,
                host,
                max(run.working(), run.config.min_replicas),
                from_checkpoint=not run.group
                and (self._rollback.doubt is not None or (run.config.resume and not last)),
                is_successor=run.under_way,
                last=last,
                history=dict(run.progress.history),
                predecessor_may_live=self._may_live,
                idle=run.group is not None,
            )
        )
        self._next_term += 1

    def on_spawned(self, news: inputs.LighthouseSpawned) -> None:
        """It takes orders from now on."""
        self._host = news.host
        self._meet()

    def on_claimed(self) -> None:
        """Its events are heard once the supervisors have been adopted too."""
        self._enter(_Phase.CLAIMED, _ADOPTION_SECONDS)

    def _meet(self) -> None:
        """Repeats every order that still holds, since it may have missed any of them."""
        run = self._run
        for replica, state in enumerate(run.replicas):
            if state.incarnation:
                run.emit(effects.DeclareDead(replica, state.incarnation - 1))
        if run.stop_order:
            run.emit(run.stop_order)
        if run.under_way or run.wanted != run.config.replicas:
            run.emit(effects.ScaleJob(run.working()))
        self._await(effects.MeetLighthouse())

    def on_up(self) -> None:
        """The replicas start only now, since they need its address."""
        self._enter(_Phase.UP)
        self._rollback.wait_for_lighthouse()
        if not self._run.under_way:
            self._run.under_way = True
            self._replicas.start_all()

    def on_down(self, news: inputs.LighthouseDown) -> None:
        """Makes sure of its end, if the budget allows another."""
        run = self._run
        self._enter(_Phase.AWAITED)
        if not run.under_way:
            self.failure = f"The lighthouse did not start: {news.cause}"
            return
        run.log(events.LighthouseFailed(news.cause))
        if not self.restarts.spend():
            self.failure = f"The lighthouse keeps failing: {news.cause}"
            return
        self._host_lost = news.host_lost
        # On the manager's machine the successor takes the same address, which is free only once this one is
        # dead. On a host it gets another address and waits out the lease, so a short wait is enough.
        patience = (
            run.config.silence_timeout if not run.setup.lighthouse_on_hosts else float(not news.host_lost)
        )
        run.emit(effects.EndLighthouse(patience))
        self._rollback.on_lighthouse_down()

    def on_ended(self, news: inputs.LighthouseEnded) -> None:
        """Its successor starts after the backoff."""
        self._may_live = not news.confirmed
        if self._rollback.must_end_lighthouse:
            self._rollback.on_lighthouse_down()
        if self._host_lost and self._host is not None:
            self._replicas.fence_host(self._host)
        self._enter(_Phase.BACKING_OFF, self.restarts.backoff)

    def inject(self) -> None:
        """For `--fault lighthouse`."""
        if self.is_up:
            self._run.log(events.FaultInjected("lighthouse"))
            self._await(effects.KillLighthouse())
