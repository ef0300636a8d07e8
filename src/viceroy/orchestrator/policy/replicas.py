"""What is tried for a replica once its supervisor cannot help it, and how replicas come and go.

A supervisor restarts its own trainers, so that this goes on while there is no manager. The levels above are
here: a new supervisor, other hosts, and at last retirement. Each has a budget, which a commit renews.
"""

from msgspec.structs import replace

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.placement import Placement
from viceroy.orchestrator.policy.state import Replica, RunState, Supervisor
from viceroy.runlog import events

_FAULT_SECONDS = 30.0  # An injected fault that has had no effect by then is forgotten.


class Replicas:
    """The decisions about single replicas."""

    def __init__(self, run: RunState, placement: Placement) -> None:
        self._run, self._placement = run, placement
        self._hosts_due: float | None = None  # Set while a finished script waits only for replicas' hosts.
        for _ in range(run.config.replicas + run.config.spares):
            self._add()

    def _add(self) -> int:
        run, config = self._run, self._run.config
        allocations = RestartBudget(
            config.max_allocations * config.hosts_per_replica
        )  # It may lose them all.
        run.replicas.append(Replica(RestartBudget(config.max_restarts), allocations))
        self._placement.assign(len(run.replicas) - 1)
        return len(run.replicas) - 1

    def order(self, order: effects.SupervisorOrder) -> None:
        """Sends it, if the replica has a supervisor."""
        if self._run.replicas[order.replica].supervised:
            self._run.emit(order)

    # Supervisors

    def start_all(self) -> None:
        """Once the first lighthouse is up."""
        for replica in self._run.staying():
            self._start(replica)

    def take_over(self) -> None:
        """Claims the earlier manager's supervisors."""
        for replica, state in enumerate(self._run.replicas):
            if state.supervised:
                state.supervisor = Supervisor.ADOPTING
                self._run.emit(effects.AdoptSupervisor(replica))

    def _start(self, replica: int) -> None:
        state = self._run.replicas[replica]
        state.supervisor = Supervisor.SEEKING_HOSTS
        self._placement.search(replica, state.supervisor_restarts.backoff)

    def advance(self) -> None:
        """Starts the supervisors whose hosts have answered, and retires the replicas that have found none."""
        run = self._run
        self._limit_last_searches()
        for replica, failure in self._placement.advance():
            state = run.replicas[replica]
            if failure:
                self._retire_without_hosts(replica, failure)
                continue
            state.supervisor, state.generation = Supervisor.RUNNING, state.generation + 1
            blank = run.progress.step > 0 or run.config.resume
            run.emit(
                effects.StartSupervisor(
                    replica, state.generation, state.incarnation, state.hosts, state.slot, blank, run.group
                )
            )

    def _limit_last_searches(self) -> None:
        """A scheduler's queue may take days, and the replicas that have finished would hold their hosts."""
        run = self._run
        laggards = [index for index, each in enumerate(run.replicas) if not each.finished and not each.gone]
        finished = run.progress.job_has_ended and any(each.finished for each in run.replicas)
        if not finished or not laggards or any(run.replicas[index].supervised for index in laggards):
            self._hosts_due = None
            return
        self._hosts_due = self._hosts_due or run.now + run.config.patience
        for replica in laggards if run.due(self._hosts_due) else ():
            self._retire_without_hosts(replica, "it still had no host long after the others had finished")

    def _retire_without_hosts(self, replica: int, why: str) -> None:
        state = self._run.replicas[replica]
        state.cause = f"{state.cause}; {why}" if state.cause else why
        self._retire(replica)

    def _end_supervisor(self, replica: int) -> None:
        state = self._run.replicas[replica]
        self._placement.cancel(replica)
        if state.supervised:
            self._run.emit(effects.EndSupervisor(replica))
        state.supervisor = Supervisor.NONE

    def is_current(self, report: inputs.SupervisorReport) -> bool:
        """Whether it is about the supervisor that the replica has now."""
        state = self._run.replicas[report.replica]
        return state.supervised and state.generation == report.generation

    def on_report(self, report: inputs.SupervisorReport) -> None:
        """Acts on a report about a current supervisor."""
        run, replica, state = self._run, report.replica, self._run.replicas[report.replica]
        match report:
            case inputs.SupervisorDown():
                self.replace_supervisor(replica, report.cause)
            case inputs.HostsLost():
                names = [run.hosts[state.hosts[place]].name for place in report.places]
                lost = f"host {names[0]} was" if len(names) == 1 else f"hosts {', '.join(names)} were"
                self._start_anew(replica, f"its {lost} lost", report.places[0])
            case inputs.SupervisorAdopted():
                state.supervisor = Supervisor.RUNNING
                run.log(events.Adopted(replica))
                if state.dismissed:  # The earlier manager may have died before its order went out.
                    self.order(effects.Dismiss(replica))
            case inputs.Stuck():
                run.log(stuck := events.HostStuck(replica, report.rank, "a trainer outlived SIGKILL"))
                self._move(replica, report.rank, stuck.cause)
            case inputs.Exhausted() if self._has_only_copy(state) and self._save_last(replica):
                pass
            case inputs.Exhausted():
                if not self._move(replica, report.rank, "it keeps failing") and not self._save_last(replica):
                    self._retire(replica)
            case inputs.Unfit() if run.progress.commits:
                self._retire(replica)
            case inputs.Unfit():  # No replica has trained yet, so the others will fail alike.
                run.progress.error = report.cause
            case inputs.Departed() if self._was_preempted(state):
                self.replace_supervisor(replica, "the scheduler told it to leave")
            case inputs.Departed():
                self._depart(replica)
            case inputs.Finished() if report.incarnation >= state.incarnation:
                state.finished, state.digest = True, report.digest

    def _was_preempted(self, state: Replica) -> bool:
        """Trainers leave on SIGTERM. If the scheduler sent that to only one host, they are wanted back."""
        run = self._run
        return run.setup.preemptible and not (
            state.dismissed or run.stopping or run.interruptions or run.warned
        )

    def _unreported(self, state: Replica) -> int:
        """How many incarnations its supervisor may have started unheard. Their numbers are not used again."""
        return 1 + (self._run.config.max_restarts if state.supervisor is Supervisor.ADOPTING else 0)

    def replace_supervisor(self, replica: int, cause: str) -> None:
        """For one that has failed. Its trainers end with it."""
        self._start_anew(replica, f"its supervisor failed: {cause}", 0)

    def _start_anew(self, replica: int, cause: str, place: int) -> None:
        """With a new supervisor, after a failure on the host at that place among its own."""
        run, state = self._run, self._run.replicas[replica]
        incarnation = state.incarnation + self._unreported(state)
        self._end_supervisor(replica)
        self.on_failure(
            events.Failure(
                replica=replica,
                incarnation=incarnation,
                cause=cause,
                host=run.hosts[state.hosts[place]].name,
            )
        )
        if (group := run.group) and not group.protected and group.restarts_left < 0:
            run.progress.error = inputs.not_restarted(cause, 0)
        elif state.dismissed:
            self._depart(replica)
        elif state.supervisor_restarts.spend():
            self._start(replica)
        elif not self._move(replica, None, "its supervisor keeps failing"):
            self._retire(replica)

    def fence_host(self, host: int) -> None:
        """Declares the members on the lighthouse's silent host dead, if they would block a majority.

        They may only be cut off. Their lighthouse then commits nothing, since it has lost the manager too.
        """
        replicas = self._run.replicas
        members = [index for index, state in enumerate(replicas) if state.supervised and state.contributing]
        there = [index for index in members if host in replicas[index].hosts]
        if len(there) < len(members) <= 2 * len(there):
            for replica in there:
                self.replace_supervisor(replica, "its host fell silent, with the lighthouse")

    def _move(self, replica: int, rank: int | None, cause: str, proven: bool = False) -> bool:
        """Takes it off that rank's host, if there is a spare one or the scheduler may give one."""
        state = self._run.replicas[replica]
        if state.dismissed:
            self._depart(replica)
            return True
        if not self._placement.set_aside(replica, rank, cause, proven):
            return False
        state.incarnation += self._unreported(state)
        self._end_supervisor(replica)
        state.supervisor_restarts.renew()
        self._start(replica)
        return True

    def _has_only_copy(self, state: Replica) -> bool:
        """One host has no parity for a move, and only a second restore would have written a checkpoint."""
        return len(state.hosts) == 1 and self._run.config.max_restarts < 2 and not state.dismissed

    def _save_last(self, replica: int) -> bool:
        """Fails the run if this is its last replica, and starts that once more, only to save its snapshot."""
        run, progress, state = self._run, self._run.progress, self._run.replicas[replica]
        has_snapshot = run.config.snapshots == "on" and progress.last and (progress.last.tokens or run.group)
        if not has_snapshot or run.stopping or run.staying() != [replica] or state.past_loop:
            return False
        progress.dead_end = f"The run keeps failing after step {progress.step}, and has no restart left."
        self._end_supervisor(replica)
        self._start(replica)
        return True

    def _retire(self, replica: int) -> None:
        run, state = self._run, self._run.replicas[replica]
        state.retired = True
        if state.past_loop:  # What its script does there, such as saving the model, no other replica may do.
            run.progress.error = f"Replica {replica} keeps failing after its loop: {state.cause}"
        self._end_supervisor(replica)
        run.emit(effects.ScaleJob(run.working()))
        run.log(events.Retired(replica, state.cause))

    def _depart(self, replica: int) -> None:
        self._run.replicas[replica].left = True
        self._end_supervisor(replica)
        self._run.emit(effects.ScaleJob(self._run.working()))
        self._run.log(events.Left(replica))

    # Trainers

    def on_failure(self, failure: events.Failure) -> None:
        """An incarnation has failed. If it had a supervisor, that starts the next."""
        state = self._run.replicas[failure.replica]
        if group := self._run.group:
            state.leave_epoch()  # No lighthouse will say so.
            if not group.protected and state.incarnation in state.started.values():
                group.restarts_left -= 1
        self._end_incarnation(failure)
        if state.failed_at is None:
            state.failed_at, state.cause = failure.time or self._run.now, failure.cause

    def on_restarted(self, restart: events.Restarted) -> None:
        """Answers a planned `RestartTrainers`."""
        self._end_incarnation(restart)
        self._run.replicas[restart.replica].leave_epoch()

    def _end_incarnation(self, event: events.Failure | events.Restarted) -> None:
        state = self._run.replicas[event.replica]
        self._run.emit(effects.DeclareDead(event.replica, event.incarnation))
        self._run.log(event)
        state.incarnation = max(state.incarnation, event.incarnation + 1)
        state.finished = state.straggles = state.unresponsive = False

    def restart_all(self, cause: str) -> dict[int, int]:
        """Orders new trainers for every replica that has some. Returns the incarnations that are to end."""
        ending = {
            replica: state.incarnation
            for replica, state in enumerate(self._run.replicas)
            if state.supervised and state.incarnation in state.started.values()
        }
        for replica, incarnation in ending.items():
            self.order(effects.RestartTrainers(replica, incarnation, cause, planned=True))
        return ending

    def on_evicted(self, eviction: inputs.Evicted, going_back: bool) -> None:
        """While the job goes back, the lighthouse evicts sound replicas too, so that they load the state."""
        state = self._run.replicas[eviction.replica]
        state.leave_epoch()
        if eviction.alive:
            planned = going_back and not state.unresponsive
            cause = eviction.reason if planned else f"put out of the job: {eviction.reason}"
            self.order(effects.RestartTrainers(eviction.replica, eviction.incarnation, cause, planned))

    def on_set_aside(self, event: events.SetAside) -> None:
        """A restart does not mend a chip, so its replica goes on from another host, or not at all."""
        run, replica, state = self._run, event.replica, self._run.replicas[event.replica]
        host = run.hosts[state.hosts[event.rank // run.config.procs_per_host]].name
        device = state.devices.get(event.rank, f"the device of rank {event.rank}")
        run.log(replace(event, host=host, device=device))
        if state.gone:
            return
        cause = f"{device} on {host} computes wrongly: {event.cause}"
        self.on_failure(
            events.Failure(
                replica=replica, rank=event.rank, incarnation=state.incarnation, host=host, cause=cause
            )
        )
        state.cause = cause
        if not self._move(replica, event.rank, cause, proven=True):
            self._retire(replica)

    def on_commit(self, commit: events.Commit) -> None:
        """Renews the budgets of the replicas for which it is the first since they joined."""
        run = self._run
        for replica in range(len(run.replicas)) if commit.round == 1 else ():
            self.order(effects.SkipInitialWeights(replica))
        for replica in commit.replicas:
            state = run.replicas[replica]
            state.past_loop = False
            if state.contributing:
                continue
            state.contributing, state.unresponsive = True, False
            state.supervisor_restarts.renew()
            state.allocations.renew()
            self.order(effects.RenewBudget(replica))
            if state.failed_at is not None:
                seconds, state.failed_at = max(0.0, run.progress.committed_at - state.failed_at), None
                run.log(events.Rejoined(replica, commit.step, seconds))

    def without_the_dead(self, commit: events.Commit) -> events.Commit:
        """Drops the contributors that have died since another library made this commit.

        No lighthouse says who has left such a job, so whoever is missing from the commit is taken to have.
        """
        replicas = self._run.replicas
        pairs = zip(commit.replicas, commit.extra["incarnations"], strict=True)
        living = [replica for replica, incarnation in pairs if incarnation >= replicas[replica].incarnation]
        for replica, state in enumerate(replicas):
            if replica not in living or state.failed_at is not None:
                state.leave_epoch()
        return replace(commit, replicas=living)

    # On purpose

    def scale(self, wanted: int) -> None:
        """Adds replicas, or sends some away."""
        run = self._run
        run.log(events.Scaled(wanted))
        run.wanted, total = wanted, wanted + run.config.spares
        while len(run.staying()) < total:
            replica = self._add()
            if run.under_way:
                self._start(replica)
        # Those that hold the state are the last to be sent away.
        for replica in sorted(run.staying(), key=lambda index: not run.replicas[index].contributing)[total:]:
            run.replicas[replica].dismissed = True
            if run.replicas[replica].supervised:
                self.order(effects.Dismiss(replica))
            else:
                self._depart(replica)
        run.emit(effects.ScaleJob(run.working()))

    def inject(self, fault: inputs.FaultDue) -> None:
        """Passes it on, and marks the replicas that it will take out, so that one is always spared."""
        victim = self._run.replicas[fault.replica]
        for state in self._run.replicas if fault.kind not in ("slow", "flip-sum") else ():
            if state is victim or (fault.kind == "host" and {*state.hosts} & {*victim.hosts}):
                state.faulted_until = self._run.now + _FAULT_SECONDS
        self.order(effects.InjectFault(fault.replica, fault.kind))
