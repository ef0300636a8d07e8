"""Before each snapshot, reads all of each large object of which a node compares only a sample."""

from __future__ import annotations

import collections
import contextlib
import functools
import pickle
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils.data import Dataset

from viceroy._base import linux, torch_private
from viceroy._base.tensors import local
from viceroy.ft import packing
from viceroy.ft._restore import checksums
from viceroy.ft._restore.nodes import Items, Values
from viceroy.ft._state import generators
from viceroy.ft._state.buffers import bytes_of
from viceroy.ft.packing import Packer, TooLarge

# Reading this much takes up to a second. Each start and each snapshot does so. The limit is for containers
# and for tensors that show a file, which may be far larger than the memory.
_MOST_BYTES = 1 << 30
_COST_OF_A_PICKLED_BYTE, _COST_OF_AN_OBJECT = 16, 4096  # Beside that of an array's byte.
_GPU_BYTES_FOR_ONE = 64
_MOST_ADOPTED_BYTES = 32 << 20  # Of a container, which each later snapshot must encode.
_NOTABLE_BYTES = 64 << 20  # From here on, the reading puts snapshots seconds apart.


class _Contents:
    """What a value holds, at any depth. It runs none of the script's code, and reads no array or tensor."""

    def __init__(self, room: float = float("inf"), in_file: Callable[[int], bool] | None = None) -> None:
        self.room, self._in_file, self.sum, self.cost = room, in_file, 0, 0
        self.arrays: list[Any] = []
        self.tensors: list[Tensor] = []

    def of(self, value: Any) -> _Contents:
        if issubclass(type(value), Tensor):
            self._inside(value)
        else:
            reader = type("Reader", (pickle.Pickler,), {"reducer_override": staticmethod(self._reduce)})
            reader(self, 4).dump(value)
        return self

    def _spend(self, cost: int) -> None:
        if cost > self.room:
            raise TooLarge
        self.room, self.cost = self.room - cost, self.cost + cost

    def write(self, data: Any) -> None:
        self._spend(len(data) * _COST_OF_A_PICKLED_BYTE)
        self.sum = zlib.crc32(data, self.sum)

    def _add(self, tensor: Tensor) -> None:
        if tensor.is_cpu and 0 < tensor.nbytes <= packing.LARGE_BYTES:  # A list may have very many.
            self.cost += tensor.nbytes
            self.arrays.append(bytes_of(tensor.resolve_conj().resolve_neg()).numpy())
            return
        if not tensor.is_cpu:
            self.cost += tensor.nbytes // _GPU_BYTES_FOR_ONE
        elif self._in_file and self._in_file(tensor.data_ptr()):
            self._spend(tensor.nbytes)
        else:
            self.cost += tensor.nbytes
        self.tensors.append(tensor)

    def _inside(self, value: Any) -> Any:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            if packing.has_bytes(part := local(value)):
                self._add(part)
            return value.is_inference() or torch_private.version_of(value)
        if kind is np.ndarray and value.dtype.kind in "biufc" and not packing.is_mapped(value):
            self.cost += value.nbytes
            self.arrays.append(value)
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


def _with_array(checksum: int, array: Any) -> int:
    if array.flags.c_contiguous:
        return zlib.crc32(array, checksum)
    parts: Any = np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 14)
    for part in parts:
        checksum = zlib.crc32(part.tobytes(), checksum)
    return checksum


def _read(contents: Mapping[str, _Contents]) -> dict[str, int]:
    """All together, so that it waits for a GPU only once."""
    sums = iter(checksums.of([tensor for each in contents.values() for tensor in each.tensors]))
    return {
        path: hash(
            (functools.reduce(_with_array, each.arrays, each.sum), *(next(sums) for _ in each.tensors))
        )
        for path, each in contents.items()
    }


class Audit:
    """`sampled` has the objects by path, each with its node if it has one."""

    def __init__(self, sampled: Mapping[str, tuple[Any, Items | Values | None]]) -> None:
        self._sampled, contents = sampled, dict[str, _Contents]()
        self.unread: list[str] = []
        """The paths of those that are too large."""
        room, in_file = float(_MOST_BYTES), linux.mapped_files()
        for path in sorted(sampled, key=lambda path: self._order(sampled[path][0])):
            found = _Contents(room, in_file)
            try:
                contents[path] = found.of(sampled[path][0])
            except (TooLarge, RuntimeError):  # It may be too deep, or a thread may be changing it.
                self.unread.append(path)
            room = found.room
        began = time.monotonic()
        self._sums = _read(contents)
        costs = {path: each.cost for path, each in contents.items()}
        self.seconds = (time.monotonic() - began) * (sum(costs.values()) > _MOST_BYTES)
        """What `run` will take, if that is too long to try it at the first steps."""
        large = (path for path, cost in costs.items() if cost > _NOTABLE_BYTES / len(costs))
        self.costly = sorted(large, key=lambda path: -costs[path]) * (sum(costs.values()) > _NOTABLE_BYTES)
        """If `run` takes long, the paths that take most of that time."""
        self.gpu_wait: float | None = None
        """If the last `run` has read from a GPU, the seconds for which that was busy with earlier work."""

    @staticmethod
    def _order(value: Any) -> tuple[bool, int]:
        return isinstance(value, Tensor), value.nbytes if isinstance(value, Tensor | np.ndarray) else len(
            value
        )

    def run(self, make_packer: Callable[[], Packer]) -> Iterator[str]:
        """Has all snapshots from now on keep each changed object. Yields the paths of those they cannot."""
        paths = [path for path in self._sums if not ((node := self._sampled[path][1]) and node.changed)]
        contents = {}
        for path in paths:
            with contextlib.suppress(RuntimeError):  # A thread is changing it.
                contents[path] = _Contents().of(self._sampled[path][0])
        began = time.monotonic()
        has_waited = checksums.wait_for(tensor for each in contents.values() for tensor in each.tensors)
        self.gpu_wait = time.monotonic() - began if has_waited else None
        sums = _read(contents)
        for path in (path for path in paths if sums.get(path) != self._sums[path]):
            value, node = self._sampled[path]
            if node and (isinstance(node, Values) or self._fits(make_packer(), value)):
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
