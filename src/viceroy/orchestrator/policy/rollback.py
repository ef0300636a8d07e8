"""Gets the run back before steps that a bad chip may have spoilt, or else fails it.

The lighthouse does that by itself. But it stores nothing, so its successor would go on from the doubtful
steps. The policy therefore keeps the doubt until the run has gone back. If the lighthouse dies before then:

1. Every replica gets new trainers, so that none holds a doubtful state.
2. The checkpoints of the doubtful steps are abandoned.
3. The next lighthouse starts from the newest checkpoint that is left.

A short run with no older checkpoint starts over in the same way, once the policy has ended its lighthouse.
"""

import enum

from msgspec.structs import replace

from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.policy.replicas import Replicas
from viceroy.orchestrator.policy.state import RunState
from viceroy.runlog import events

MOST_STEPS_TO_START_OVER = 1000
"""A longer run fails instead, so that its user may choose to accept the doubtful steps."""


class _Stage(enum.Enum):
    LIGHTHOUSE = enum.auto()  # A live lighthouse is going back.
    RESTARTING = enum.auto()
    ABANDONING = enum.auto()
    READY = enum.auto()  # The next lighthouse may start.


class Rollback:
    """The state of going back, after a doubt or after the loss of the last commit."""

    def __init__(self, run: RunState, replicas: Replicas) -> None:
        self._run, self._replicas = run, replicas
        self.going_back = False
        """The lighthouse is looking for an earlier state, for either reason."""
        self.doubt: events.InDoubt | None = None
        """Steps of the present history that the run has yet to go back before."""
        self.starts_over = False
        """The run goes back to its start, and so not to any checkpoint that the lighthouse has found."""
        self._logged = False
        self._stage = _Stage.LIGHTHOUSE
        self._deadline = 0.0
        self._ending: dict[int, int] = {}  # By replica, the incarnation that has been told to end.

    @property
    def holds_up_lighthouse(self) -> bool:
        """Whether a lighthouse that started now might go on from a doubtful state."""
        return self.doubt is not None and self._stage is not _Stage.READY

    @property
    def must_end_lighthouse(self) -> bool:
        """A lighthouse cannot go back to the start, and would hand new trainers a doubtful state."""
        return self.starts_over and self._stage is _Stage.LIGHTHOUSE

    def _enter(self, stage: _Stage, seconds: float = 0.0) -> None:
        self._stage, self._deadline = stage, self._run.now + seconds

    def on_going_back(self, news: inputs.GoingBack) -> None:
        """The lighthouse says this before it reads any checkpoint, which can take minutes."""
        self.going_back = True
        if doubt := news.doubt:
            self.doubt = replace(doubt, first=min(doubt.first, self.doubt.first)) if self.doubt else doubt
            self._logged = False
            self.wait_for_lighthouse()

    def on_in_doubt(self, event: events.InDoubt) -> None:
        """The lighthouse has looked at the checkpoints."""
        run, self._logged = self._run, True
        if not event.no_older_checkpoint:
            return run.log(event)
        self.doubt, self.going_back = self.doubt or event, event.checkpoint is not None
        # A resumed run may have begun with other settings.
        if event.last > MOST_STEPS_TO_START_OVER or run.config.resume or run.stopping:
            run.log(event)
            return self.give_up(
                "no checkpoint is older", " A higher --keep-checkpoints reaches further back."
            )
        run.log(replace(event, checkpoint=None))
        self.starts_over = self.going_back = True

    def on_went_back(self, step: int) -> None:
        """The job goes on from that step."""
        self.going_back = False
        if self.doubt and step < self.doubt.first:
            self.doubt = None

    def on_commit(self) -> None:
        """A lighthouse that has waited `--step-timeout` for the checkpoints goes on without them."""
        if not self.starts_over:
            self.going_back = False
            self.give_up()

    def wait_for_lighthouse(self) -> None:
        """Leaves going back to the lighthouse. If that takes too long, `advance` fails the run."""
        self._enter(_Stage.LIGHTHOUSE, 2 * self._run.config.patience)

    def on_lighthouse_down(self) -> None:
        """The policy finishes what the lighthouse had begun."""
        run, self.going_back = self._run, False
        if self.doubt and self.starts_over:
            if run.progress.last:
                cause = f"no checkpoint is from before step {self.doubt.first}"
                run.log(events.Restored(0, "start", repeated=run.progress.step, cause=cause))
                run.progress.start_over()
            for replica in range(len(run.replicas)):
                self._replicas.order(effects.SkipInitialWeights(replica, False))
        if self.doubt:
            self._ending = self._replicas.restart_all(f"the job goes back to before step {self.doubt.first}")
            self._enter(_Stage.RESTARTING, self._run.config.silence_timeout)

    def take_over(self) -> None:
        """Nothing is done until the new manager knows whether the lighthouse lives."""
        self.wait_for_lighthouse()

    def advance(self) -> None:
        """Goes on to the next stage, if this one is over."""
        run = self._run
        if self.doubt and self._stage is _Stage.LIGHTHOUSE and run.due(self._deadline):
            self.give_up()
        if self.doubt and self._stage is _Stage.RESTARTING:
            late = [
                replica
                for replica, incarnation in self._ending.items()
                if run.replicas[replica].supervised and run.replicas[replica].incarnation <= incarnation
            ]
            if not late or run.due(self._deadline):
                for replica in late:
                    self._replicas.replace_supervisor(replica, "it did not restart its trainers")
                self._enter(_Stage.ABANDONING)
                run.emit(effects.AbandonCheckpoints(1 if self.starts_over else self.doubt.first))

    def on_abandoned(self, answer: inputs.CheckpointsAbandoned) -> None:
        """With no checkpoint left, the run starts over or fails."""
        if not self.doubt or self._stage is not _Stage.ABANDONING:
            return
        self._enter(_Stage.READY)
        if answer.failed:
            self.give_up()
        elif self.starts_over:
            self.doubt, self.starts_over = None, False
        elif not self._logged or answer.newest is None:
            self.on_in_doubt(replace(self.doubt, checkpoint=answer.newest))
            if self.starts_over:  # The new trainers have no initial weights.
                self.on_lighthouse_down()

    def give_up(self, why: str = "the run could not go back before them", cure: str = "") -> None:
        """Fails the run, if a doubt is left. A later `--resume` must not go on from those steps either."""
        if doubt := self.doubt:
            self.doubt, self.starts_over = None, False
            self._run.progress.distrust(
                doubt.first,
                f"The steps from {doubt.first} on may be wrong, since {doubt.cause}, and {why}. Their "
                "checkpoints are renamed to abandoned-step-N, so --resume passes over them. To accept those "
                f"steps, rename one back to step-N.{cure}",
            )
