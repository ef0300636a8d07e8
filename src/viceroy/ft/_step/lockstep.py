"""Steps that all replicas take together, on one gradient."""

from collections.abc import Callable, Generator, Iterable, Iterator

from torch import Tensor

from viceroy import _core
from viceroy._base.tensors import stream_of
from viceroy.ft._step.gradients import Gradients
from viceroy.ft._step.session import Action, Missed, Session
from viceroy.ft._step.work import Batch, Step


class Lockstep:
    """Runs a job's steps in `--sync step` mode.

    `make_gradients` is given what the send buffer must gain room for, or None to keep it as it is.
    """

    def __init__(
        self,
        session: Session,
        make_gradients: Callable[[list[list[int]] | None], Gradients],
        micro_batches: int,
        step_tokens: int,
    ) -> None:
        self._session, self._make_gradients = session, make_gradients
        self._gradients = make_gradients(None)
        self._micro_batches, self._step_tokens = micro_batches, step_tokens
        session.state.optimizers.is_borrowed = lambda tensor: self._gradients.holds(tensor)

    def _next(self) -> Action:
        while isinstance(action := self._session.next(), _core.Resize):
            self.close()
            self._gradients.withdraw()
            self._gradients = self._make_gradients(action.added)
        return action

    def steps(self) -> Generator[Step, None, _core.Finished]:
        session = self._session
        self._gradients.withdraw()
        while not isinstance(action := self._next(), _core.Finished):
            if isinstance(action, _core.Discard | Missed):
                continue
            replay = isinstance(action, _core.Apply)
            step = Step(session.commit["step"] - session.start + (not replay))
            step.healing = replay
            step._batches = self._batches(step, action)
            yield step
            self._gradients.withdraw()
            session.end_step()
        return action

    def _batches(self, step: Step, action: Action) -> Iterator[Batch]:
        session = self._session
        self._gradients.begin_step()
        unfrozen: set[int] = set()  # The loop may freeze them again before the step's micro-batches end.
        session.begin_micro_batches(replay=isinstance(action, _core.Apply))
        while not isinstance(action, _core.Apply):
            gradients = self._gradients
            if isinstance(action, _core.Batch):
                # With newly unfrozen parameters, the round will be repeated with a larger send buffer, so a
                # lone rank skips the work. One of several must not, since the others may enter collectives.
                if session.seat.ranks > 1 or not gradients.contents.unfrozen():
                    yield from self._compute(action)
                unfrozen.update(gradients.contents.unfrozen())
            elif isinstance(action, _core.FinishWork):
                gradients.release_rest()
                session.finish_work(gradients.finite(), wanted=[*unfrozen, *gradients.wanted()])
            elif isinstance(action, _core.TakeFingerprint):
                gradients.complete()
                session.member.fingerprint(action.serial, stream_of(session.device))
            elif isinstance(action, _core.Discard):
                gradients.begin_step()
            else:  # It was released in mid-step, or left out for too long.
                step.healing = step.skipped = True
                return session.cut_short()
            action = self._next()
        commit = session.commit
        step.healing, step.skipped, step.loss = (
            action.replay,
            commit["skipped"] or not commit["tokens"],
            commit["loss"],
        )
        if step.skipped:
            session.state.buffers.return_to_mark()
        else:
            self._gradients.deliver(self._step_tokens / commit["tokens"])
        session.stats.reseed("update", step.number)

    def _compute(self, action: _core.Batch) -> Iterator[Batch]:
        gradients, stats = self._gradients, self._session.stats
        gradients.begin_batch(last=action.index + 1 == action.count)
        try:
            batch = yield from stats.hand_out(action)
        except BaseException:
            gradients.unhook()
            raise
        stats.account(batch, gradients.end_batch())
        if gradients.contents.buffers:
            position = self._position(action.id)
            count = stats.feed.filled_in_step(action.id - position) if stats.feed else self._micro_batches
            if position < count:
                gradients.contents.buffers.end_batch(position, count)

    def _position(self, number: int) -> int:
        """A micro-batch's position in its step, which consists of the lowest uncommitted micro-batches."""
        size, end = self._session.stats.micro_batch, 0
        position = number
        for first, last in self._session.commit["ledger"]:
            start, end = max(first // size, end), min(-(-last // size), number)
            position -= max(end - start, 0)
        return position

    def has_taken(self, parameters: Iterable[Tensor]) -> bool:
        """Whether this micro-batch has already added a gradient of any of them to the send buffer."""
        return self._gradients.has_taken(parameters)

    def leave(self, stepped: bool) -> None:
        pass

    def close(self) -> None:
        self._gradients.unhook()
