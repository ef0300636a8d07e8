"""Steps that all replicas take together, on one gradient."""

from collections.abc import Generator, Iterator

from viceroy import _core
from viceroy.ft.gradients import Gradients
from viceroy.ft.session import Action, Missed, Session
from viceroy.ft.work import Batch, Step


class Lockstep:
    def __init__(self, session: Session, gradients: Gradients, step_tokens: int) -> None:
        self._session = session
        self._gradients = gradients
        self._step_tokens = step_tokens
        self._cut_short = False

    def steps(self) -> Generator[Step, None, _core.Finished]:
        session = self._session
        while not isinstance(action := session.next(), _core.Finished):
            if isinstance(action, _core.Discard | Missed):
                continue
            replay = isinstance(action, _core.Apply)
            step = Step(session.commit["step"] + (not replay))
            step.healing = replay
            step._batches = self._batches(step, action)
            yield step
            self._gradients.withdraw()
            if self._cut_short:
                self._cut_short = False
                session.roll_back()
        return action

    def _batches(self, step: Step, action: Action) -> Iterator[Batch]:
        session, gradients = self._session, self._gradients
        gradients.begin_step()
        while not isinstance(action, _core.Apply):
            if isinstance(action, _core.Batch):
                gradients.begin_batch(last=action.index + 1 == action.count)
                yield session.tally.batch(action.id)
                gradients.end_batch()
            elif isinstance(action, _core.Seal):
                gradients.release_rest()
                session.seal(gradients.finite() or session.tally.may_overflow())
            elif isinstance(action, _core.Discard):
                gradients.begin_step()
            else:  # It was released in mid-step, or left out for too long.
                step.healing = step.skipped = self._cut_short = True
                return
            action = session.next()
        step.healing, step.skipped = action.replay, session.commit["skipped"]
        if not step.skipped:
            gradients.deliver(self._step_tokens / max(session.commit["tokens"], 1))
        session.tally.reseed("update", step.number)

    def close(self) -> None:
        self._gradients.close()
