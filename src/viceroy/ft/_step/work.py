"""What a job hands to the training loop."""

from __future__ import annotations

import hashlib
import math
import threading
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from viceroy._base import activity
from viceroy.ft._step.seeding import seeded
from viceroy.ft.seat import Seat, refuse

if TYPE_CHECKING:
    from viceroy import _core
    from viceroy.ft._step.scaling import Scaling
    from viceroy.ft.loader import Feed

_torch_backward = torch.autograd.backward
_thread = threading.local()


def hash_of(*values: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(values).encode(), digest_size=8).digest())


def _backward(tensors: Any, *arguments: Any, **options: Any) -> None:
    """Replaces `torch.autograd.backward` during a micro-batch, so that the batch sees a `loss.backward()`."""
    if batch := getattr(_thread, "batch", None):
        batch._differentiate(
            [tensors] if isinstance(tensors, Tensor) else list(tensors), *arguments, **options
        )
    else:
        _torch_backward(tensors, *arguments, **options)


def _zero_gradients_from(roots: list[Tensor]) -> None:
    """Zeroes the gradient at every node. A mean over no tokens is NaN, and 0 times that is still NaN."""
    nodes, seen = [root.grad_fn for root in roots], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(lambda given, _: tuple(g if g is None else torch.zeros_like(g) for g in given))
            nodes += [each for each, _ in node.next_functions]


class Batch:
    """One micro-batch."""

    def __init__(self, number: int, samples: range, tokens: int, scale: Tensor | None, ranks: int) -> None:
        self._number, self._samples = number, samples
        self.counts = True
        """False if its gradient will be discarded, as when it checks another's. Compute it all the same."""
        self._usual_tokens = self._tokens = tokens
        self._scale, self._ranks = scale, ranks
        self._losses: list[Tensor] = []
        self._data: Any = None
        self._fed = False
        self._looked_at = False

    @property
    def number(self) -> int:
        """Its place among the job's micro-batches, from 0."""
        self._looked_at = True
        return self._number

    @property
    def samples(self) -> range:
        """This rank's positions in the job's stream of samples."""
        self._looked_at = True
        return self._samples

    @property
    def data(self) -> Any:
        """What the job's `Loader` has made of those samples."""
        if not self._fed:
            raise RuntimeError("batch.data needs a job with `data=ft.Loader(dataset)`")
        self._looked_at = True
        return self._data

    def backward(self, loss: Tensor, tokens: int | Tensor | None = None) -> None:
        """Like `loss.backward()` for a mean over this rank's tokens.

        Give `tokens` where their number varies, and the step's gradient is the mean over all its tokens.
        """
        # A rank with no sample of its own is fed another's, whose tokens must not count.
        if tokens is not None and (self._tokens or not self._fed):
            self._tokens = int(tokens)
        self._differentiate([loss])

    def _differentiate(self, roots: list[Tensor], *arguments: Any, **options: Any) -> None:
        losses = [root.detach() for root in roots if root.numel() == 1]
        self._losses += losses if self._scale is None else [loss / self._scale for loss in losses]
        if not self._tokens:
            if self._ranks == 1:
                return
            _zero_gradients_from(roots)  # The replica's other ranks need this one in their collectives.
        elif self._tokens != self._usual_tokens:
            roots = [root * (self._tokens / self._usual_tokens) for root in roots]
        outer, _thread.batch = getattr(_thread, "batch", None), None
        try:
            _torch_backward(roots, *arguments, **options)
        finally:
            _thread.batch = outer

    def report(self, loss: Tensor, tokens: int | None = None) -> None:
        """In place of `backward`, for an engine that has run it itself. `loss` is the mean over `tokens`.

        Where they vary, the gradient must be that of their summed loss divided by the usual number.
        """
        self._losses = [loss.detach()]
        self._tokens = self._tokens if tokens is None else tokens


class Step:
    """Yields micro-batches, perhaps a dead peer's too, and ends when `.grad` is final."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.healing = False
        """This replica had no part in it, and its weights may be partly copied."""
        self.skipped = False
        """There is no gradient: every `.grad` is None, so an optimizer changes nothing."""
        self.loss = math.nan
        """After its micro-batches: the mean over all replicas' tokens. In DiLoCo, that of the last sync."""
        self._batches: Iterator[Batch] = iter(())
        self._done = False

    def __iter__(self) -> Iterator[Batch]:
        activity.in_micro_batches = True
        try:
            yield from self._batches
        finally:
            activity.in_micro_batches = False
        self._done = True


class StepStats:
    """Makes a rank's micro-batches, and keeps count of those in the round."""

    def __init__(
        self,
        seat: Seat,
        device: torch.device,
        micro_batch: int,
        tokens_per_sample: int,
        seed: int,
        scaling: Scaling | None,
        feed: Feed | None,
    ) -> None:
        self._rank, self._ranks, self._device, self._seed = seat.rank, seat.ranks, device, seed
        self._scaling, self.feed = scaling, feed
        self.micro_batch, self._tokens_per_sample = micro_batch, tokens_per_sample
        self._share = micro_batch // seat.ranks
        self.usual_tokens = self._share * tokens_per_sample
        self.batches: list[Batch] = []
        self.after_batch: Callable[[Batch], object] = lambda batch: None

    def hand_out(self, action: _core.Batch) -> Generator[Batch, None, Batch]:
        """Yields the micro-batch to the loop, unless it lies past the end of an epoch."""
        first = action.id * self.micro_batch + self._rank * self._share
        scale = self._scaling.factor() if self._scaling else None
        batch = Batch(action.id, range(first, first + self._share), self.usual_tokens, scale, self._ranks)
        batch.counts = action.counts
        self.batches.append(batch)
        if self.feed:
            batch._tokens = self.feed.own_samples(action.id) * self._tokens_per_sample
            if self.feed.is_empty(action.id):
                return batch
            batch._data, batch._fed = self.feed.take(action.id, action.index, action.count), True
        seed = self.reseed("batch", action.id)
        _thread.batch, torch.autograd.backward = batch, _backward
        try:
            with seeded(seed):
                yield batch
        finally:
            _thread.batch, torch.autograd.backward = None, _torch_backward
        batch._data = None
        self.after_batch(batch)
        return batch

    @staticmethod
    def account(batch: Batch, gave_gradient: bool) -> None:
        """Counts a micro-batch.

        One that the loop has passed over, as at the end of its data, has no tokens.
        """
        if gave_gradient or not batch._tokens:
            return
        if batch._losses or batch._number == 0:
            refuse(
                "a micro-batch gave the model no gradient: call backward() for each, on the job's own model"
            )
        batch._tokens = 0

    def reseed(self, *purpose: object) -> int:
        """Seeds the generators, so that dropout and the like depend on the work and not on who does it."""
        seed = hash_of(self._seed, self._rank, purpose)
        torch.default_generator.manual_seed(seed)
        if self._device.type != "cpu":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        return seed

    def tokens(self, first: int = 0) -> int:
        return sum(batch._tokens for batch in self.batches[first:])

    def may_overflow(self) -> bool:
        """Whether a gradient that is not finite can be put down to the loss scale."""
        if not self._scaling or not self._scaling.can_back_off():
            return False
        return all(bool(loss.isfinite()) for batch in self.batches if batch._tokens for loss in batch._losses)

    def score(self, finite: bool) -> tuple[float, int]:
        """The summed loss, and how many tokens have no part in it.

        A loss of NaN with a `finite` gradient is a mean over no label, as when all of them are masked.
        """
        counted = [batch for batch in self.batches if batch._tokens]
        if not all(batch._losses for batch in counted):
            return math.nan, 0
        losses = [loss.reshape(()) for batch in counted for loss in batch._losses]
        values = iter(torch.stack(losses).tolist() if losses else [])
        total, unscored = 0.0, 0
        for batch in counted:
            loss = sum(next(values) for _ in batch._losses)
            if finite and math.isnan(loss):
                unscored += batch._tokens
            else:
                total += loss * batch._tokens
        return total, unscored
