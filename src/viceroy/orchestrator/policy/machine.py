"""The state machine itself, which hands each input to the part that it concerns."""

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.ending import Ending
from viceroy.orchestrator.policy.group import Group
from viceroy.orchestrator.policy.lighthouse import LighthouseFailover
from viceroy.orchestrator.policy.placement import Placement
from viceroy.orchestrator.policy.replicas import Replicas
from viceroy.orchestrator.policy.rollback import Rollback
from viceroy.orchestrator.policy.state import Host, RunState, Setup
from viceroy.runlog import events
from viceroy.settings.run import RunConfig


class Policy:
    """All that a manager knows and decides. A detached run's manager pickles it for its successor."""

    def __init__(self, config: RunConfig, setup: Setup, hosts: list[Host]) -> None:
        self.run = run = RunState(config, setup, hosts)
        """Others may read it. Only `step` changes it."""
        self._placement = Placement(run)
        self._replicas = Replicas(run, self._placement)
        self._rollback = Rollback(run, self._replicas)
        self._lighthouse = LighthouseFailover(run, self._placement, self._replicas, self._rollback)
        self._group = Group(run, self._replicas, self._lighthouse.restarts) if run.group else None
        self.ending = Ending(run, self._lighthouse, self._rollback, self._group)
        self._route: object = None

    @property
    def wake_at(self) -> float | None:
        """When it wants a `Tick`, unless another input comes first."""
        return self.run.wake_at

    def step(self, message: inputs.Input, now: float) -> list[effects.Effect]:
        """Takes one input at that time, in Unix seconds, and returns what is to be done, in order."""
        run = self.run
        run.now, run.wake_at = now, None
        # The end of the run makes procs fail, and that is no news.
        if not self.ending.end or isinstance(message, inputs.Interrupted | inputs.TookOver):
            self._handle(message)
        seen = -1
        while seen < len(run.effects) and not self.ending.end:  # One part's effect may give another work.
            seen, run.wake_at = len(run.effects), None
            self._replicas.advance()
            self._rollback.advance()
            self._lighthouse.advance()
            self.ending.advance()
        if self.ending.end:
            run.wake_at = None
        result, run.effects = run.effects, []
        return result

    def _handle(self, message: inputs.Input) -> None:
        run, progress, replicas = self.run, self.run.progress, self._replicas
        if self._group and self._group.handle(message):
            return
        match message:
            case events.Event():
                self._handle_event(message)

            case inputs.Launched():
                self._lighthouse.launch(message.term)
            case inputs.TookOver():
                self._take_over(message)
            case inputs.Tick():
                pass
            case inputs.Interrupted():
                run.signal = message.signal
                self.ending.interrupt()
            case inputs.ScaleAsked():
                replicas.scale(message.replicas)
            case inputs.FaultDue() if run.stopping:
                pass  # The victim might be the replica that writes the last checkpoint.
            case inputs.FaultDue(kind="lighthouse"):
                self._lighthouse.inject()
            case inputs.FaultDue():
                replicas.inject(message)
            case inputs.HostProbed():
                self._placement.on_probed(message)
                self._lighthouse.on_probed(message)
            case inputs.HostGranted() | inputs.HostDenied():
                self._placement.on_answered(message)
            case inputs.CheckpointsAbandoned():
                self._rollback.on_abandoned(message)
            case inputs.Finalized():
                self.ending.on_finalized(message)

            case inputs.LighthouseSpawned():
                self._lighthouse.on_spawned(message)
            case inputs.LighthouseClaimed():
                self._lighthouse.on_claimed()
            case inputs.LighthouseUp():
                self._lighthouse.on_up()
            case inputs.LighthouseDrained():
                self.ending.on_drained()
            case inputs.LighthouseDown():
                self._lighthouse.on_down(message)
            case inputs.LighthouseEnded():
                self._lighthouse.on_ended(message)

            case inputs.Evicted():
                replicas.on_evicted(message, self._rollback.going_back)
            case inputs.Released():
                run.replicas[message.replica].leave_epoch()
            case inputs.GoingBack():
                self._rollback.on_going_back(message)
            case inputs.StateLost():
                progress.lose(message.can_go_back, message.cause)
                self._rollback.going_back = message.can_go_back
            case inputs.WentBack() if self._rollback.starts_over:
                pass
            case inputs.WentBack(event=restored):
                progress.go_back(message.commit)
                if restored.tier == "disk":
                    progress.saved_step = restored.step
                self._rollback.on_went_back(restored.step)
                run.log(restored)
            case inputs.JobStopped():
                progress.stopped, progress.savable = True, message.savable

            case inputs.SupervisorReport():
                for missed in message.missed if isinstance(message, inputs.SupervisorAdopted) else ():
                    self._handle_missed(missed)
                if replicas.is_current(message):
                    replicas.on_report(message)

            case inputs.Refused():
                progress.error = message.cause
            case inputs.DeviceNamed():
                run.replicas[message.replica].devices[message.rank] = message.device
            case inputs.JobEnded():
                run.replicas[message.replica].past_loop = True
                progress.end_job(message)
            case inputs.ForeignCommit(commit=commit):
                if commit.round > (progress.last.round if progress.last else 0):
                    run.log(commit)
                    self._commit(replicas.without_the_dead(commit))
            case _:
                raise TypeError(f"the policy has no case for {message!r}")

    def _handle_event(self, event: events.Event) -> None:
        run, progress = self.run, self.run.progress
        match event:  # First those that may not be logged as they are.
            case events.Commit():
                if not progress.has(event):  # An earlier manager may have logged it.
                    run.log(event)
                    self._commit(event)
                return
            case events.Failure():
                return self._replicas.on_failure(event)
            case events.Restarted():
                return self._replicas.on_restarted(event)
            case events.SetAside():
                return self._replicas.on_set_aside(event)
            case events.InDoubt():
                return self._rollback.on_in_doubt(event)
            case events.Route():  # Every replica reports each change.
                if (route := (event.gradients, event.heals)) == self._route:
                    return
                self._route = route
            case events.Warned():
                run.warned = True
                if run.interruptions:
                    return
                self.ending.interrupt()
            case events.ProcStarted(replica=int(replica), rank=int(rank), incarnation=int(incarnation)):
                if run.replicas[replica].started.get(rank) == incarnation:  # A successor is told again.
                    return
                run.replicas[replica].started[rank] = incarnation
        run.log(event)
        match event:
            case events.Suspended():
                state = run.replicas[event.replica]
                state.leave_epoch()
                state.unresponsive = event.kind in ("stalled", "silent")
                if state.unresponsive:
                    self._replicas.order(effects.Examine(event.replica, "suspended"))
            case events.Healing() | events.Standby():
                run.replicas[event.replica].unresponsive = False
            case events.Straggler():
                run.replicas[event.replica].straggles = event.slowdown > 1
                if event.slowdown > 1:
                    self._replicas.order(effects.Examine(event.replica, "straggler"))
            case events.Rebuilt():
                for index, state in enumerate(run.replicas):
                    state.straggles = False
                    if index not in event.replicas:  # No lighthouse was there to see it go.
                        state.leave_epoch()
            case events.Parted():
                progress.error = event.cause
            case events.Mismatch():
                progress.mismatch = event.cause
            case events.Checkpoint():
                progress.saved_step, progress.save_failure = event.step, None
            case events.CheckpointFailed():
                progress.save_failure = event.cause

    def _commit(self, commit: events.Commit) -> None:
        self.run.progress.add(commit, self.run.now)
        self._lighthouse.restarts.renew()
        self._rollback.on_commit()
        self._replicas.on_commit(commit)
        progress = self.run.progress
        if progress.setback and commit.step > progress.setback[0]:
            self.run.log(events.CaughtUp(commit.step, max(0.0, progress.committed_at - progress.setback[1])))
            progress.setback = None

    def _handle_missed(self, message: inputs.Input) -> None:
        """A supervisor does not know which of its reports the earlier manager has heard."""
        match message:
            case events.Failure() | events.Restarted() if (
                message.incarnation < self.run.replicas[message.replica].incarnation
            ):
                pass
            case _:
                self._handle(message)

    def _take_over(self, news: inputs.TookOver) -> None:
        for index, host in enumerate(self.run.hosts):
            host.local = index in news.local_hosts
        for commit in news.commits:
            self.run.progress.add(commit, self.run.now)
            self._lighthouse.restarts.renew()
        self.run.log(events.ManagerReplaced(news.term, self.run.progress.step))
        self.ending.take_over()
        if not self.ending.end:
            self._placement.take_over()
            self._replicas.take_over()
            self._rollback.take_over()
            self._lighthouse.take_over()
