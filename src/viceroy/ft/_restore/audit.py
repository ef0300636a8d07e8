"""Before each snapshot, reads all of each large object of which a node compares only a sample."""

from __future__ import annotations

import collections
import contextlib
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from viceroy._base import torch_private
from viceroy.ft import packing
from viceroy.ft._restore.nodes import Items, Values
from viceroy.ft._state import generators
from viceroy.ft.packing import Packer, TooLarge

# Reading this much takes up to a second. Each start and each snapshot does so.
_MOST_BYTES = 1 << 30
_COST_OF_A_PICKLED_BYTE, _COST_OF_AN_OBJECT = 16, 4096  # Beside that of an array's byte.
_MOST_ADOPTED_BYTES = 32 << 20  # Of a container, which each later snapshot must encode.
_NOTABLE_BYTES = 64 << 20  # From here on, the reading puts snapshots seconds apart.
_OF_THE_SAME_SIZE = {1: torch.uint8, 2: torch.int16}  # NumPy lacks bfloat16 and the 8-bit floats.


class _Checksum:
    """Of what a value holds, at any depth. It runs none of the script's code."""

    def __init__(self, room: float) -> None:
        self.room, self._sum = room, 0

    def _spend(self, cost: int) -> None:
        if cost > self.room:
            raise TooLarge
        self.room -= cost

    def write(self, data: Any) -> None:
        self._spend(len(data) * _COST_OF_A_PICKLED_BYTE)
        self._sum = zlib.crc32(data, self._sum)

    def _read(self, array: Any) -> None:
        self._spend(array.nbytes)
        if array.flags.c_contiguous:
            self._sum = zlib.crc32(array, self._sum)
            return
        parts: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 14)
        for part in parts:
            self._sum = zlib.crc32(part.tobytes(), self._sum)

    def _inside(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            if value.is_cpu and packing.has_bytes(value):
                with contextlib.suppress(RuntimeError, TypeError):  # It is a conjugate's view, for one.
                    plain = value.detach() if value.requires_grad else value
                    kind = _OF_THE_SAME_SIZE.get(value.itemsize)
                    self._read((plain.view(kind) if kind else plain).numpy())
            return value.is_inference() or torch_private.version_of(value)
        if kind is np.ndarray and value.dtype.kind in "biufc" and not packing.is_mapped(value):
            self._read(value)
        elif issubclass(kind, np.generic):
            return value.tobytes()
        elif kind in generators.KINDS:
            return repr(generators.state_of(value))
        elif issubclass(kind, dict):
            return list(dict.items(value))
        elif base := next((b for b in (list, tuple, set, collections.deque) if issubclass(kind, b)), None):
            return list(base.__iter__(value))
        elif packing.is_scripts_class(kind) and not issubclass(kind, type | nn.Module | Dataset):
            return list(packing.attributes_of(value).items())
        return None

    def _reduce(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        self._spend(_COST_OF_AN_OBJECT)
        return list, (), (id(value), self._inside(value))  # As its state, which may refer to it again.

    def of(self, value: Any) -> int:
        self._sum = 0
        type("Reader", (pickle.Pickler,), {"reducer_override": staticmethod(self._reduce)})(self, 4).dump(
            value
        )
        return self._sum


class Audit:
    """`sampled` has the objects by path, each with its node if it has one."""

    def __init__(self, sampled: Mapping[str, tuple[Any, Items | Values | None]]) -> None:
        self._sampled, self._sums = sampled, dict[str, int]()
        self.unread: list[str] = []
        """The paths of those that are too large, except tensors, whose changes torch counts."""
        checksum, costs = _Checksum(_MOST_BYTES), {}
        for path in sorted(sampled, key=lambda path: self._order(sampled[path][0])):
            try:
                room, self._sums[path] = checksum.room, checksum.of(sampled[path][0])
                costs[path] = room - checksum.room
            except (TooLarge, RuntimeError):  # It may be too deep, or a thread may be changing it.
                self.unread += [] if isinstance(sampled[path][0], Tensor) else [path]
        large = (path for path, cost in costs.items() if cost > _NOTABLE_BYTES / len(costs))
        self.costly = sorted(large, key=lambda path: -costs[path]) * (sum(costs.values()) > _NOTABLE_BYTES)
        """If `run` takes long, the paths that take most of that time."""

    @staticmethod
    def _order(value: Any) -> tuple[bool, int]:
        return isinstance(value, Tensor), value.nbytes if isinstance(value, Tensor | np.ndarray) else len(
            value
        )

    def run(self, make_packer: Callable[[], Packer]) -> Iterator[str]:
        """Has all snapshots from now on keep each changed object. Yields the paths of those they cannot."""
        for path, first in list(self._sums.items()):
            value, node = self._sampled[path]
            if node and node.changed:
                continue
            try:
                if _Checksum(float("inf")).of(value) == first:
                    continue
            except RuntimeError:  # A thread has changed it meanwhile.
                pass
            if node and self._fits(make_packer(), value):
                node.changed = True
            else:
                del self._sums[path]
                yield path

    @staticmethod
    def _fits(packer: Packer, value: Any) -> bool:
        packer.limit = _MOST_ADOPTED_BYTES
        try:
            packer.content(value)
        except TooLarge:
            return False
        return True
