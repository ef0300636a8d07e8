"""A model's buffers as they were at the last commit. Forward passes change the model's own meanwhile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from viceroy._base import torch_private
from viceroy._base.tensors import PLAIN, local

_WORD = 8
_COMPARED_TOGETHER = 1 << 16  # Bytes.


def bytes_of(tensor: Tensor) -> Tensor:
    flat = tensor.detach().reshape(-1)
    return (flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)).view(
        torch.uint8
    )


def _equal(one: Tensor, other: Tensor) -> bool:
    if len(one) % _WORD == one.data_ptr() % _WORD == one.storage_offset() % _WORD == 0 and len(one):
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)


@dataclass(eq=False)
class Buffer:
    name: str
    module: nn.Module
    key: str
    committed: Tensor
    marked: Tensor
    """Its value before the step's micro-batches. It is `committed` itself unless the loop has set it."""

    @property
    def persistent(self) -> bool:
        return torch_private.is_persistent(self.module, self.key)

    def live(self) -> Tensor | None:
        """None if it has another shape now. A cache that grows with its input is each replica's own."""
        tensor = self.module._buffers.get(self.key)
        if tensor is None:
            return None
        part = local(tensor)
        return part if part.shape == self.committed.shape and part.dtype == self.committed.dtype else None


class Buffers:
    """Peers heal from the committed copies, and a discarded micro-batch is undone with them."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.all: list[Buffer] = []
        self._unset: list[tuple[str, nn.Module, str]] = []
        for prefix, module in model.named_modules():
            for key, tensor in module._buffers.items():
                name = f"{prefix}.{key}".lstrip(".")
                if tensor is None:
                    self._unset += [(name, module, key)] * torch_private.is_persistent(module, key)
                elif (
                    type(part := local(tensor)) in PLAIN and part.layout == torch.strided and not part.is_meta
                ):
                    copy = part.detach().to(device, copy=True, memory_format=torch.contiguous_format)
                    self.all.append(Buffer(name, module, key, copy, copy))
        self._device = device

    @staticmethod
    def _pairs(buffers: Sequence[Buffer]) -> tuple[list[Tensor], list[Tensor]]:
        pairs = [(buffer.marked, live) for buffer in buffers if (live := buffer.live()) is not None]
        return [committed for committed, _ in pairs], [live for _, live in pairs]

    @torch.no_grad()
    def commit(self) -> None:
        self._unmark()
        if (pairs := self._pairs(self.all))[0]:
            torch_private.foreach_copy_(*pairs)

    def _unmark(self) -> None:
        for buffer in self.all:
            buffer.marked = buffer.committed

    def mark(self) -> None:
        self._unmark()
        for buffer in self.changed(self.all):
            live: Any = buffer.live()
            buffer.marked = live.detach().to(self._device, copy=True, memory_format=torch.contiguous_format)

    def restore(self) -> None:
        self._unmark()
        self.return_to_mark()

    @torch.no_grad()
    def return_to_mark(self, buffers: Sequence[Buffer] | None = None) -> None:
        """By default those that differ. The others may be constants that cannot be written."""
        committed, live = self._pairs(self.changed(self.all) if buffers is None else buffers)
        if live:
            torch_private.foreach_copy_(live, committed)

    def changed(self, buffers: Sequence[Buffer]) -> list[Buffer]:
        """Since the mark."""
        pairs = {
            buffer: (bytes_of(live).to(self._device), bytes_of(buffer.marked))
            for buffer in buffers
            if (live := buffer.live()) is not None
        }
        small = {buffer: pair for buffer, pair in pairs.items() if len(pair[0]) < _COMPARED_TOGETHER}
        # On a GPU each comparison is a wait.
        if len(small) > 1 and _equal(*(torch.cat(side) for side in zip(*small.values(), strict=True))):
            pairs = {buffer: pair for buffer, pair in pairs.items() if buffer not in small}
        return [buffer for buffer, pair in pairs.items() if not _equal(*pair)]

    def reshaped(self) -> str | None:
        """The name of a buffer in the `state_dict` that no longer has the shape or the type that it had."""
        names = [buffer.name for buffer in self.all if buffer.live() is None and buffer.persistent]
        names += [name for name, module, key in self._unset if module._buffers.get(key) is not None]
        return names[0] if names else None
