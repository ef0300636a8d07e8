"""Steps that each replica takes alone, between syncs."""

import contextlib
from collections.abc import Generator, Iterable, Iterator

import torch
from torch import Tensor

from viceroy import _core
from viceroy._base import torch_private
from viceroy._base.tensors import local, stream_of, sum_over_ranks
from viceroy.ft._state.outer import Outer
from viceroy.ft._step.contents import Catalogue
from viceroy.ft._step.session import Action, Session
from viceroy.ft._step.work import Batch, Step
from viceroy.ft.seat import refuse


class Rounds:
    def __init__(self, session: Session, outer: Outer, catalogue: Catalogue) -> None:
        self._session = session
        self._outer = outer
        self._parameters = catalogue.parameters
        self._frozen = {catalogue.names[i]: p for i, p in enumerate(self._parameters) if not p.requires_grad}
        self._steps = session.end
        self._usual_tokens = session.stats.usual_tokens * outer.options.sync_every
        self._tokens = [0.0] * outer.options.fragments  # Since each fragment's change last left.
        self._stale = True  # Its own weights are not those that it should train on.
        self._set_aside: list[Tensor] = []  # Its own weights, while the script is outside its loop.
        self._begin_round()

    def _begin_round(self) -> None:
        self._taken = self._updates = 0
        self._round_tokens = 0.0
        self._weight: float | None = None
        self._finite = True

    def steps(self) -> Generator[Step, None, _core.Finished]:
        if self._set_aside:
            self._outer.set_inner(self._set_aside)
            self._set_aside = []
        while not isinstance(action := self._session.next(), _core.Finished):
            if isinstance(action, _core.Batch):
                yield from self._inner_step(action)
            else:
                self._sync(action)
        self._outer.reset_inner()
        return action

    def _sync(self, action: Action) -> None:
        session, commit = self._session, self._session.commit
        if isinstance(action, _core.FinishWork):
            self._release()
            trained = self._updates > 0 or session.stats.may_overflow()
            return session.finish_work(self._finite and trained, self._weight or 0.0)
        contributed = isinstance(action, _core.Apply) and not action.replay and not commit["skipped"]
        if isinstance(action, _core.Apply) and not commit["skipped"]:
            fragments = self._fragments(commit["round"], commit["step"])
            self._outer.step(session.member.result(), fragments, commit["weight"], contributed)
        self._stale |= not contributed
        self._begin_round()

    def leave(self, stepped: bool) -> None:
        """The script has left its loop. It gets the global weights, after a sync if one is due."""
        session = self._session
        if stepped and self._taken:
            self._end_inner_step()
        if stepped and self._taken >= min(self._outer.options.period, self._steps - session.commit["step"]):
            with contextlib.suppress(
                _core.Excluded
            ):  # It is raised again if the script goes on with the job.
                while not isinstance(action := session.next(), _core.Batch | _core.Finished):
                    self._sync(action)
                session.put_back(action)
        self._set_aside = self._set_aside or self._outer.copy_inner()
        self._outer.reset_inner()

    def has_taken(self, parameters: Iterable[Tensor]) -> bool:
        return any(parameter.grad is not None for parameter in parameters)

    def _fragments(self, round: int, step: int) -> range:
        """Those that sync in the round, which ends with that step."""
        count = self._outer.options.fragments
        return range(count) if step >= self._steps else range((round - 1) % count, (round - 1) % count + 1)

    def _inner_step(self, action: _core.Batch) -> Iterator[Step]:
        session, options = self._session, self._outer.options
        if self._stale:
            self._stale = False
            self._tokens = [0.0] * options.fragments
            self._outer.reset_inner()
        left = self._steps - session.commit["step"]
        self._taken += 1
        step = Step(session.commit["step"] - session.start + self._taken)
        if session.commit["step"] > session.start:
            step.loss = session.commit["loss"]
        step._batches = self._batches(step, action, action.count // min(options.period, left))
        yield step
        self._end_inner_step()

    def _end_inner_step(self) -> None:
        session, options = self._session, self._outer.options
        left = self._steps - session.commit["step"]
        session.state.return_home()
        session.member.offer_local(stream_of(session.device))
        if self._taken == options.period - options.delay and left > options.period:
            self._release()

    def _batches(self, step: Step, action: object, share: int) -> Iterator[Batch]:
        session = self._session
        self._clear_gradients()
        for index in range(share):
            action = session.next() if index else action
            if not isinstance(action, _core.Batch):  # The job ended without it.
                self._clear_gradients()
                step.skipped = True
                return session.before_change()
            batch = yield from session.stats.hand_out(action)
            had_any = any(p.grad is not None for p in self._parameters)
            session.stats.account(batch, had_any and (index == 0 or bool(batch._losses)))
        if name := next((name for name, p in self._frozen.items() if p.grad is not None), None):
            refuse(
                f"{name} was frozen when the job was made, and DiLoCo has no global copy of it. Make the job "
                "while it is trainable and freeze it afterwards, or begin a second job when it is unfrozen."
            )
        gradients = [local(p.grad) for p in self._parameters if p.grad is not None]
        gradients = [each._values() if each.is_sparse else each for each in gradients]
        finite = not gradients or torch.stack(torch_private.foreach_norm(gradients)).isfinite().all().item()
        ranks = session.seat.ranks
        tokens, not_finite = sum_over_ranks([session.stats.tokens(-share), not finite], ranks, session.device)
        if not_finite:  # The inner optimizer would keep it for ever.
            self._clear_gradients()
            step.skipped = True
        else:
            tokens /= ranks  # The replica's own reduction has taken the mean over its ranks.
            step.skipped = not gradients
            if gradients:
                torch_private.foreach_mul_(gradients, session.stats.usual_tokens / (tokens or 1))
            self._tokens = [count + tokens for count in self._tokens]
            self._round_tokens += tokens
            self._updates += 1
        session.before_change()
        session.member.withdraw_local()

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _release(self) -> None:
        if self._weight is not None:
            return
        commit, options = self._session.commit, self._outer.options
        fragments = self._fragments(commit["round"] + 1, commit["step"] + options.period)
        tokens = self._tokens[fragments[0]] if len(fragments) == 1 else self._round_tokens
        self._tokens[fragments[0]] = 0.0
        self._weight = tokens / self._usual_tokens if options.weighted else 1.0
        self._finite = self._outer.release_change(self._session.member, fragments, self._weight)

    def close(self) -> None:
        pass
