"""The decisions about a run that is one group, which restarts as a whole and has no part in the lighthouse.

Its rank 0 reports each step and each restore. A script that cannot be restored gets only the restarts that
torchrun would give it, whichever level of recovery makes them.
"""

from msgspec.structs import replace

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.budget import RestartBudget
from viceroy.orchestrator.policy.replicas import Replicas
from viceroy.orchestrator.policy.state import RunState
from viceroy.runlog import events


class Group:
    """It sees each input first."""

    def __init__(self, run: RunState, replicas: Replicas, lighthouse_restarts: RestartBudget) -> None:
        assert run.group
        self._run, self._replicas, self._state = run, replicas, run.group
        self._lighthouse_restarts = lighthouse_restarts
        self._highest_step = self._stopped_generation = 0
        self._told = False
        self._hosts_due: float | None = None  # A stop waits until then for the group to have hosts again.

    def handle(self, message: inputs.Input) -> bool:
        """Returns whether no other part need see it."""
        run, state = self._run, self._state
        match message:
            case inputs.ForeignCommit(commit=commit):
                self._commit(commit)
            case events.Restored():
                self._restored(message)
            case inputs.ImportsLearnt():
                state.imports = message.modules
            case inputs.TookOver():
                self._highest_step = max([self._highest_step, *(each.step for each in message.commits)])
                return False
            case inputs.JobStopped():
                pass  # The lighthouse has had no job.
            case events.Protected() | events.Unprotected():
                protected = isinstance(message, events.Protected)
                if not self._told or protected != state.protected:  # Each start says it again.
                    run.log(message)
                state.protected, self._told = protected, True
            case events.Remembered():
                state.remembered[message.key] = message.value
                run.log(message)
            case _:
                return False
        return True

    def _commit(self, commit: events.Commit) -> None:
        """Only a new step renews a budget, or a fault that comes at one step would recur for ever."""
        run, progress = self._run, self._run.progress
        run.log(commit)
        progress.add(commit, run.now)
        if commit.step > self._highest_step:
            self._highest_step = commit.step
            self._lighthouse_restarts.renew()
            self._replicas.on_commit(commit)
            if progress.setback:
                run.log(events.CaughtUp(commit.step, max(0.0, progress.committed_at - progress.setback[1])))
                progress.setback = None

    def _restored(self, event: events.Restored) -> None:
        run, progress = self._run, self._run.progress
        run.log(replace(event, repeated=max(0, progress.step - event.step)))
        progress.go_back(events.Commit(step=event.step, round=event.step, replicas=[0]))
        if event.tier == "disk":
            progress.saved_step = event.step

    def stop(self) -> bool:
        """Has each of its supervisors stop it. Returns whether that is over."""
        run, (replica,) = self._run, self._run.replicas
        if replica.supervised and self._stopped_generation != replica.generation:
            self._stopped_generation = replica.generation
            run.emit(effects.StopGroup(0, run.signal))
        self._hosts_due = None if replica.supervised else self._hosts_due or run.now + run.config.step_timeout
        waits = self._hosts_due is None or (
            self._state.protected and run.may_bring_snapshot() and not run.due(self._hosts_due)
        )
        return not waits or replica.finished or bool(run.progress.error)
