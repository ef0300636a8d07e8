"""What a step's all-reduce carries, and where."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from viceroy.ft._collective.layout import Layout
from viceroy.ft._state.buffers import Buffers
from viceroy.ft._state.immutable import Immutable
from viceroy.ft._step.buffer_sync import BufferSync, is_statistic

_SMALL_BUFFER_BYTES = 1 << 20


class Catalogue:
    """Numbers all that the send buffer could have to carry, in the same way on every replica.

    First come the parameters' gradients, then for each parameter which rows of a sparse gradient are there,
    and then the buffers. The send buffer starts with room for the numbers in `first`, and grows when another
    is needed. Without `syncs_buffers` it never carries a buffer. With `small_buffers`, the small ones are in
    `first`.
    """

    def __init__(
        self,
        model: nn.Module,
        immutable: Immutable,
        buffers: Buffers,
        syncs_buffers: bool,
        small_buffers: bool,
    ) -> None:
        named = {name: each for name, each in model.named_parameters() if each not in immutable}
        self.parameters: list[Tensor] = list(named.values())
        self.buffers, self.synced = buffers, buffers.all if syncs_buffers else []
        self.names = [*named, *named, *(buffer.name for buffer in self.synced)]
        self.first_rows, self.first_buffer = len(named), 2 * len(named)
        tables = (nn.Embedding, nn.EmbeddingBag)
        sparse = {id(each.weight) for each in model.modules() if isinstance(each, tables) and each.sparse}
        trained = [index for index, parameter in enumerate(self.parameters) if parameter.requires_grad]
        self.first = {*trained, *(self.first_rows + i for i in trained if id(self.parameters[i]) in sparse)}
        for number, buffer in enumerate(self.synced, self.first_buffer):
            if is_statistic(buffer) or (small_buffers and buffer.committed.nbytes < _SMALL_BUFFER_BYTES):
                self.first.add(number)


class Contents:
    """The layout of the send buffer: the gradients, and then a tail.

    The tail has a flag for each parameter that has a dense gradient, a flag for each row of those that may be
    sparse, and the model's buffers.
    """

    def __init__(self, catalogue: Catalogue, added: Iterable[Sequence[int]], dtype: torch.dtype) -> None:
        self.catalogue = catalogue
        numbers = catalogue.first.union(*(range(*pair) for pair in added))
        everything = catalogue.parameters
        self.numbers = [number for number in range(len(everything)) if number in numbers]
        self.parameters = [everything[number] for number in self.numbers]
        self.left_out = {number: p for number, p in enumerate(everything) if number not in numbers}
        self.with_rows = [
            i for i, number in enumerate(self.numbers) if catalogue.first_rows + number in numbers
        ]
        synced = dict(enumerate(catalogue.synced, catalogue.first_buffer))
        self._unsynced = {buffer: number for number, buffer in synced.items() if number not in numbers}
        chosen = [buffer for number, buffer in synced.items() if number in numbers]
        device = Layout.device_of(self.parameters)
        self.buffers = BufferSync(catalogue.buffers, chosen, dtype, device) if chosen else None
        rows = [len(self.parameters[index]) for index in self.with_rows]
        self._tail = [len(self.parameters), *rows, self.buffers.size if self.buffers else 0]
        self.layout = Layout(self.parameters, tail=sum(self._tail))
        self.bucket_bytes = [size * dtype.itemsize for size in self.layout.bucket_sizes]
        self.tail_bytes = (self.layout.size - self.layout.tail_start) * dtype.itemsize

    def tail(self, flat: Tensor) -> tuple[Tensor, dict[int, Tensor], Tensor]:
        """The tail's three parts, in the send buffer or the result."""
        used, *rows, buffers = flat[self.layout.tail_start :][: sum(self._tail)].split(self._tail)
        return used, dict(zip(self.with_rows, rows, strict=True)), buffers

    def unfrozen(self) -> list[int]:
        return [number for number, p in self.left_out.items() if p.requires_grad or p.grad is not None]

    def changed_buffers(self) -> list[int]:
        """The buffers that have changed, among those for which the send buffer has no room."""
        buffers = self.catalogue.buffers
        return (
            [self._unsynced[each] for each in buffers.changed(list(self._unsynced))] if self._unsynced else []
        )
