"""When a run is over, and how: with its result, stopped with a checkpoint, or failed.

    TRAINING → DRAINING → FINALIZING → ENDED
        ↓                     ↓          ↑
    STOPPING ←────────────────┘          │
        ↓                                │
     LEAVING → REPORTING ────────────────┘

A second interrupt, or a lighthouse that cannot be replaced, ends the run from any phase.
"""

import enum

from msgspec.structs import replace

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.group import Group
from viceroy.orchestrator.policy.lighthouse import LighthouseFailover
from viceroy.orchestrator.policy.rollback import Rollback
from viceroy.orchestrator.policy.state import RunState
from viceroy.runlog import events

_LONGEST_STOP_SECONDS = 6 * 3600.0  # The lighthouse gives up a save that stalls, but a large one takes hours.
_REPORT_SECONDS = 3.0


class _Phase(enum.Enum):
    TRAINING = enum.auto()
    DRAINING = enum.auto()  # The lighthouse may have a last event that changes the outcome.
    FINALIZING = enum.auto()  # The workload makes the result.
    STOPPING = enum.auto()  # A replica saves the last commit.
    LEAVING = enum.auto()  # A TorchFT script writes its own checkpoint after that commit.
    REPORTING = enum.auto()  # The causes of a failure are on their way.
    ENDED = enum.auto()


class Ending:
    """It looks at the run after every input."""

    def __init__(
        self, run: RunState, lighthouse: LighthouseFailover, rollback: Rollback, group: Group | None
    ) -> None:
        self._group = group
        self._run, self._lighthouse, self._rollback = run, lighthouse, rollback
        self.end: effects.EndRun | None = None
        self.given_up = False
        """While finalizing: no further replica is waited for."""
        self._phase, self._deadline = _Phase.TRAINING, 0.0
        self._drained = False
        self._failure: str | None = None  # Why the run is being stopped, if that is a failure.
        self._laggards_due: float | None = None
        self._result_due: float | None = None

    @property
    def failing(self) -> bool:
        """Whether training cannot get to its end."""
        return bool(self._run.progress.error or self._run.progress.dead_end or self._run.too_few())

    def _enter(self, phase: _Phase, seconds: float = 0.0) -> None:
        self._phase, self._deadline = phase, self._run.now + seconds

    def interrupt(self) -> None:
        """Before the first commit there is nothing to save, so one interrupt counts as two.

        A group's script may save by itself when it is passed the signal.
        """
        self._run.interruptions += 1 if self._run.progress.commits or self._group else 2

    def take_over(self) -> None:
        """Repeats the effect that the earlier manager was carrying out."""
        if self.end:
            self._run.emit(self.end)
        elif self._phase in (_Phase.DRAINING, _Phase.FINALIZING):
            self._enter(_Phase.TRAINING)

    def advance(self) -> None:
        """Goes through as many phases as are over."""
        run, progress = self._run, self._run.progress
        if run.interruptions > 1:
            lost = (saved := progress.saved_step) not in (None, progress.step)
            note = f"stopped at once, so the steps after the checkpoint of step {saved} are not saved"
            return self._end(events.RunInterrupted(), note=note * lost)
        if self._lighthouse.failure:
            return self._end(events.RunFailed(progress.error or self._lighthouse.failure))
        if self._phase in (_Phase.TRAINING, _Phase.DRAINING):
            self._watch_training()
        if self._phase is _Phase.FINALIZING:
            self.given_up = self._gives_up()
        if self._phase is _Phase.STOPPING and self._group:
            self._stop_group(self._group)
        elif self._phase is _Phase.STOPPING:
            # A stop would save the doubtful state, so the run first goes back.
            order = effects.StopJob(
                run.config.snapshots == "on" and run.may_bring_snapshot() and not progress.error
            )
            if order != run.stop_order and (run.stop_order or not self._rollback.doubt):
                run.stop_order = order
                run.emit(order)
            started_over = not progress.commits and not self._rollback.doubt  # So nothing is left to save.
            if progress.stopped or started_over or run.due(self._deadline):
                self._enter(_Phase.LEAVING, run.config.step_timeout)
        if self._phase is _Phase.LEAVING and (self._torchft_scripts_have_ended() or run.due(self._deadline)):
            self._conclude()
        if self._phase is _Phase.REPORTING and (
            all(each.failed_at is not None or each.gone for each in run.replicas) or run.due(self._deadline)
        ):
            self._end(events.RunFailed(f"{self._failure} {self._first_cause()}"))

    def _stop_group(self, group: Group) -> None:
        run, progress = self._run, self._run.progress
        if not group.stop() and not run.due(self._deadline):
            return
        if run.all_finished() and not progress.error:  # It was past its loop, and has had time to end.
            self._enter(_Phase.TRAINING)
            return self._watch_training()
        progress.stopped, progress.savable = True, bool(run.group and run.group.protected)
        self._conclude()

    def _watch_training(self) -> None:
        if not self._has_result():
            self._enter(_Phase.TRAINING)
            if self._gives_up():
                self._stop()
        elif not self._lighthouse.is_up:  # Its successor may have commits that the log lacks.
            self._enter(_Phase.TRAINING)
        elif self._phase is _Phase.DRAINING and self._drained:
            self._enter(_Phase.FINALIZING)
            self._run.emit(effects.Finalize())
        elif self._phase is _Phase.TRAINING:
            self._enter(_Phase.DRAINING)
            self._drained = False
            self._run.emit(effects.DrainLighthouse())

    def on_drained(self) -> None:
        """Answers `DrainLighthouse`."""
        self._drained = True

    def _has_result(self) -> bool:
        """Whether training is over, and the replicas that lag behind have been waited for long enough."""
        run, has_steps = self._run, self._run.setup.steps is not None
        holders = [each for each in run.replicas if each.contributing and not each.gone]
        if has_steps:
            over = run.finisher() is not None
        else:
            over = run.all_finished() or (bool(holders) and all(each.finished for each in holders))
        if not over or run.progress.error or self._rollback.doubt:
            self._laggards_due = None
            return False
        if run.all_finished():
            return True
        if run.interruptions or self.failing:
            return has_steps  # One replica can give that result, but a script's needs them all.
        # A laggard will get the result. Its supervisor bounds the wait, or `Replicas` if it has none.
        if run.progress.job_has_ended:
            return False
        # It may hang, have lost its host, or be a TorchFT replica with nobody left to heal from.
        self._laggards_due = self._laggards_due or run.now + 3 * run.config.silence_timeout
        return run.due(self._laggards_due)

    def _gives_up(self) -> bool:
        """Whether the run is to end without waiting for a result."""
        run = self._run
        if self.failing or not run.interruptions:
            return self.failing
        if run.progress.step != run.setup.steps:
            return True
        # An interrupt that comes after the last step lets the model be saved.
        self._result_due = self._result_due or run.now + run.config.patience
        return run.due(self._result_due)

    def on_finalized(self, answer: inputs.Finalized) -> None:
        """A result counts only if nothing has put it in doubt meanwhile."""
        if isinstance(answer.outcome, events.RunFailed) or (
            answer.outcome and not self._run.progress.error and not self._rollback.doubt
        ):
            self._end(answer.outcome)
        else:
            self._stop()

    def _stop(self) -> None:
        run = self._run
        # Too few replicas is no failure if the others were told to leave.
        too_few = run.too_few() if any(each.retired for each in run.replicas) else None
        run.stopping, self._failure = True, run.progress.dead_end or too_few
        if run.group:
            if run.group.protected and run.staying() and not run.progress.error:
                run.log(events.Stopping())
            self._enter(_Phase.STOPPING, _LONGEST_STOP_SECONDS)
        elif run.progress.commits and not run.progress.stopped:
            run.log(events.Stopping())
            self._enter(_Phase.STOPPING, _LONGEST_STOP_SECONDS)
        else:
            self._conclude()

    def _torchft_scripts_have_ended(self) -> bool:
        """A script on Viceroy's TorchFT `Manager` saves by itself after a stop, and must not be ended first.

        Its commits are the only ones with an epoch and no tokens. Any other run has nobody to wait for.
        """
        last = self._run.progress.last
        members = (
            [self._run.replicas[each] for each in last.replicas]
            if last and last.epoch and not last.tokens
            else []
        )
        return all(each.gone or each.finished or not each.contributing for each in members)

    def _conclude(self) -> None:
        progress = self._run.progress
        self._rollback.give_up()
        if progress.error:
            self._end(events.RunFailed(progress.error))
        elif self._failure:
            self._enter(_Phase.REPORTING, _REPORT_SECONDS)
        elif unsaved := progress.unsaved():
            self._end(events.RunFailed(f"The run has stopped without saving. {unsaved}"))
        else:
            self._end(events.RunInterrupted())

    def _first_cause(self) -> str:
        """The earliest failure from which no replica has come back."""
        replicas = enumerate(self._run.replicas)
        failed = [
            (each.failed_at, index, each.cause) for index, each in replicas if each.failed_at is not None
        ]
        if not failed:
            return "No failure was reported."
        _, index, cause = min(failed)
        return f"First cause, on replica {index}: {cause}"

    def _end(self, event: events.RunEnded, note: str = "") -> None:
        run, progress = self._run, self._run.progress
        self._rollback.give_up()
        save_first = isinstance(event, events.RunFailed) and bool(progress.commits) and not progress.stopped
        self.end = effects.EndRun(
            replace(event, step=progress.step), save_first, progress.untrusted_from, note
        )
        self._enter(_Phase.ENDED)
        run.emit(self.end)
