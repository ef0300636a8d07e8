"""Carries gradients from autograd into the all-reduce, and its result back to `.grad`."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from viceroy import _core
from viceroy._base.tensors import local, shaped_like, stream_of
from viceroy.ft._step.contents import Contents
from viceroy.ft.seat import refuse


class Gradients:
    """Hooks add each gradient to the send buffer, which stays unreduced so that it can be reduced again.

    FSDP2 calls the same hooks on its shards, after its own reduction and division, for every module. The
    hooks never raise, since that would leave the replica's other ranks stuck in a collective.
    DistributedDataParallel reduces after the hooks, so with `ddp` the gradients are added when the micro-
    batch ends.
    """

    def __init__(
        self, contents: Contents, member: _core.Member, weight: float, ddp: nn.Module | None
    ) -> None:
        self.contents = contents
        self._parameters, self._layout = contents.parameters, contents.layout
        self._member, self._weight, self._ddp = member, weight, ddp
        self._send_buffer, self._reduced = member.send_buffer().zero_(), member.result()
        self._total, self._result = self._working_buffers()
        self._totals = self._layout.views(self._total)
        views = self._layout.views(self._result)
        self._results = [shaped_like(*pair) for pair in zip(self._parameters, views, strict=True)]
        self._own_tail, self._reduced_tail = contents.tail(self._send_buffer), contents.tail(self._reduced)
        self._bucket_counts = Counter(self._layout.bucket_of)
        self._bucket_counts[len(self._layout.bucket_sizes) - 1] += 1  # The tail, which is written last.
        self._written: set[int] = set()
        self._in_batch: set[int] = set()
        self._dense: set[int] = set()
        self._rows: dict[int, list[Tensor]] = {}
        self._released: set[int] = set()
        self._missing: Counter[int] = Counter()
        self._streams: dict[int, torch.cuda.Stream] = {}
        self._active = False
        self._early = False
        # Whether backward gives each parameter one gradient per micro-batch, as the first micro-batch shows.
        # Only then may a bucket be released during the backward pass.
        self._regular: bool | None = None
        self._error: Exception | None = None
        self._hooks: list[RemovableHandle] = []

    def _working_buffers(self) -> tuple[Tensor, Tensor]:
        """The tensor into which the hooks add, and the one of which `.grad` is a view."""
        return self._send_buffer, self._reduced

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._result.data_ptr() < self._result.nbytes

    def has_taken(self, parameters: Iterable[Tensor]) -> bool:
        taken = {id(self._parameters[index]) for index in self._in_batch}
        return not taken.isdisjoint(map(id, parameters))

    def begin_step(self) -> None:
        for each in (self._written, self._dense, self._rows, self._released):
            each.clear()
        if self.contents.buffers:
            self.contents.buffers.begin_step()
        self.withdraw()

    def withdraw(self) -> None:
        """Clears `.grad`. Healers read the result between steps, so the loop must not change it then."""
        for parameter in self.contents.catalogue.parameters:
            parameter.grad = None

    def begin_batch(self, last: bool) -> None:
        if not self._hooks and not self._ddp:
            self._hook()
        self._in_batch.clear()
        self._released.clear()
        self._missing = self._bucket_counts.copy()
        self._early = last and bool(self._regular)
        self._active = True

    def _hook(self) -> None:
        for index, parameter in enumerate(self._parameters):
            trained = parameter.requires_grad
            # Torch refuses a hook on a frozen parameter, but keeps one if it is frozen afterwards.
            parameter.requires_grad = True
            self._hooks.append(
                parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, index))
            )
            parameter.requires_grad = trained

    def end_batch(self) -> bool:
        """Returns whether the micro-batch gave any gradient."""
        if len(self._in_batch) < len(self._parameters):  # A loop may also set `.grad` itself.
            for index in reversed(range(len(self._parameters))):
                self._on_gradient(index, self._parameters[index])
        self._active = False
        if self._error:
            raise self._error
        if self._regular is None and self._in_batch:
            self._regular = True
        return bool(self._in_batch) or any(p.grad is not None for p in self.contents.left_out.values())

    def _on_gradient(self, index: int, parameter: Tensor) -> None:
        if not self._active or (gradient := parameter.grad) is None:
            return
        try:
            self._add(index, local(gradient).detach())
        except Exception as error:
            self._error = self._error or error
        parameter.grad = None

    def _add(self, index: int, gradient: Tensor) -> None:
        bucket, total = self._layout.bucket_of[index], self._totals[index]
        if bucket in self._released:
            raise RuntimeError("backward() ran more often in a step's last micro-batch than in any before it")
        self._follow_stream(bucket)
        if (sparse := gradient.is_sparse) and gradient.sparse_dim() == 1:
            self._rows.setdefault(index, []).append(rows := gradient._indices()[0])
            total = total if index in self._written else total.zero_()
            total.index_add_(0, rows, gradient._values().to(total.dtype), alpha=self._weight)
        else:
            self._dense.add(index)
            gradient = gradient.to_dense() if sparse else gradient
            if index in self._written:
                total.add_(gradient, alpha=self._weight)
            elif gradient.dtype == total.dtype or gradient.itemsize > 2:
                torch.mul(gradient, self._weight, out=total)
            else:  # Convert first: a product in 16 bits would be rounded, or overflow.
                total.copy_(gradient).mul_(self._weight)
        self._written.add(index)
        if index in self._in_batch:
            self._regular = self._early = False
            return
        self._in_batch.add(index)
        self._missing[bucket] -= 1
        if self._early and not self._missing[bucket]:
            self._release(bucket)

    def _follow_stream(self, bucket: int) -> None:
        """Orders this stream's work on the bucket after another's: FSDP2 calls hooks on a side stream."""
        if self._layout.device.type == "cpu":
            return
        current = torch.cuda.current_stream(self._layout.device)
        if (previous := self._streams.get(bucket, current)) != current:
            current.wait_stream(previous)
        self._streams[bucket] = current

    def _release(self, bucket: int) -> None:
        self._released.add(bucket)
        self._member.release(bucket, stream_of(self._layout.device))

    def _zero_unused(self) -> None:
        for index, total in enumerate(self._totals):
            if index not in self._written:
                total.zero_()
                self._written.add(index)

    def wanted(self) -> list[int]:
        """The catalogue's numbers of what the micro-batches have made and the send buffer has no room for."""
        contents = self.contents
        sparse = [contents.numbers[index] for index in self._rows if index not in contents.with_rows]
        rows = [contents.catalogue.first_rows + number for number in sparse]
        return contents.unfrozen() + rows + contents.changed_buffers()

    def release_rest(self) -> None:
        self._zero_unused()
        last = len(self._layout.bucket_sizes) - 1
        for bucket in range(last + 1):
            if bucket not in self._released:
                self._follow_stream(bucket)
                if bucket == last:
                    self._write_tail()
                self._release(bucket)

    def _write_tail(self) -> None:
        used, rows, buffers = self._own_tail
        if len(self._dense) == len(used):
            used.fill_(1)
        else:
            used.copy_(torch.tensor([index in self._dense for index in range(len(used))]))
        for index, marks in rows.items():
            marks.zero_()
            for some in self._rows.get(index, ()):
                marks.index_fill_(0, some, 1)
        if self.contents.buffers:
            self.contents.buffers.write(buffers)

    def complete(self) -> None:
        """Makes the send buffer hold just the micro-batches so far, as seen from the current stream."""
        self._zero_unused()
        for bucket in range(len(self._layout.bucket_sizes)):
            self._follow_stream(bucket)

    def finite(self) -> bool:
        """Whether the send buffer is finite.

        Call it after `release_rest`. The same pass makes the sketch for the vote.
        """
        self.complete()
        return self._member.sketch(stream_of(self._layout.device))

    def deliver(self, correction: float) -> None:
        """Puts the reduced gradient in `.grad`. A parameter that no replica has used gets none."""
        used, rows, buffers = self._reduced_tail
        if self.contents.buffers:
            if self._ddp and self._ddp.broadcast_buffers:  # As its next forward pass would.
                torch.distributed.broadcast(buffers, 0)
            self.contents.buffers.deliver(buffers)
        dense = [1] * len(used) if len(self._dense) == len(used) else used.tolist()
        if correction != 1:
            self._result[: self._layout.tail_start].mul_(correction)
        for index, (parameter, result) in enumerate(zip(self._parameters, self._results, strict=True)):
            if dense[index]:
                parameter.grad = result if result.dtype == parameter.dtype else result.to(parameter.dtype)
            elif index in rows and len(some := rows[index].nonzero()):
                values = result[some[:, 0]].to(parameter.dtype)
                parameter.grad = torch.sparse_coo_tensor(
                    some.T, values, parameter.shape, is_coalesced=True, check_invariants=False
                )

    def unhook(self) -> None:
        self._active = False
        while self._hooks:
            self._hooks.pop().remove()


class GraphedGradients(Gradients):
    """For a backward pass that a CUDA graph replays, which repeats the hooks' kernels but not their Python.

    So the hooks always add, to a send buffer that starts as zero, and no bucket is released before the last
    pass ends.
    """

    _captured: frozenset[int] = frozenset()

    def begin_batch(self, last: bool) -> None:
        super().begin_batch(last=False)
        if not self._written:
            self._total.zero_()
            self._written.update(range(len(self._totals)))

    def end_batch(self) -> bool:
        self._captured = frozenset(self._in_batch) or self._captured
        self._in_batch |= self._captured
        self._dense |= self._captured
        return super().end_batch()

    def wanted(self) -> list[int]:
        """Refuses to grow the send buffer, since a captured graph would go on adding to the old one."""
        if wanted := super().wanted() + [self.contents.numbers[index] for index in self._rows]:
            refuse(
                f"{self.contents.catalogue.names[wanted[0]]} has been unfrozen, has a sparse gradient, or "
                "is a large buffer that a forward pass changes. A graphed job allows none of these: leave "
                "out `graphed`."
            )
        return []

    def _follow_stream(self, bucket: int) -> None:
        """Does nothing. A capture may not wait for other work, and one stream orders the whole pass."""
