"""The mutable objects that a `Watch` looks at. Each node remembers what its object was at first."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import gc
import io
import itertools
import operator
import re
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from viceroy._base import torch_private
from viceroy.ft._state import generators
from viceroy.ft._state.buffers import bytes_of
from viceroy.ft.packing import ABSENT, LEAVES, OPAQUE, Merger, Packer, has_bytes, is_iterator, left_out

_ITEMS_AT_A_GLANCE, _MOST_ITEMS = 4096, 1 << 18
_ELEMENTS_AT_A_GLANCE, _MOST_BYTES = 4096, 16 << 20
_CHAIN = 4  # How many iterators deep one is taken to lean on another.

read_by_cursors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""Each cursor's iterator, which that cursor can bring back to its position."""


class Lost(Exception):
    """Training has changed something that cannot be restored. The text says what it is."""


class Look(enum.Enum):
    """How much a node reads to tell whether its object has changed."""

    GLANCE = enum.auto()
    """A sample of a large object."""
    THOROUGH = enum.auto()
    """All of which it has a copy, unless that is on a GPU. An `Audit` reads the rest."""


class Node:
    """One object that training may change."""

    with_iterator = ""
    """The name under which the last look has met an iterator that `stands_alone`, if it has names."""
    largest = ""
    """The name under which the last look has packed the most, if it has names."""

    def pack(self, packer: Packer, look: Look) -> Any:
        """None if the object is as it was at first."""
        raise NotImplementedError

    def load(self, merger: Merger, packed: Any) -> None:
        """With None, it goes back to what it was at first."""
        raise NotImplementedError


def _is_part_of_a_step(value: Any) -> bool:
    """A module's attribute may hold an activation, or FSDP's view of its parameters."""
    return isinstance(value, Tensor) and (
        value.requires_grad or isinstance(torch_private.base_of(value), nn.Parameter)
    )


def _is_empty(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return 0 in value.shape
    return value is None or (type(value) in (list, tuple, dict, str, bytes) and not value)


class Names(Node):
    """A namespace: an object's attributes, a module's globals, a frame's locals or a closure's cell.

    `assign` takes ABSENT to delete a name. With `only`, no other names count.
    """

    def __init__(
        self,
        owner: object,
        read: Callable[[], Mapping[str, Any]],
        assign: Callable[[str, Any], object],
        without: Collection[str] = (),
        only: Collection[str] | None = None,
    ) -> None:
        self.owner, self._read, self._assign, self._without, self._only = owner, read, assign, without, only
        now = read()
        self.first = {name: value for name, value in list(now.items()) if self._counts(name)}
        self._size = len(now)
        self.live: Collection[str] | None = None
        """If it is set, the other names count only if they hold numbers or text."""
        self.lacking: list[str] = []
        """The names that the last load could not wholly restore."""
        self._before: dict[str, Any] = {}  # The numbers and text that the last load has replaced.

    def take_for_new(self, names: Collection[str]) -> None:
        """It lets go of their first values."""
        self.first, self._size = {k: v for k, v in self.first.items() if k not in names}, -1

    def held(self) -> Iterator[tuple[str, Any]]:
        """The first values that may have state in them."""
        is_module = isinstance(self.owner, nn.Module)
        return (each for each in self.first.items() if not (is_module and _is_part_of_a_step(each[1])))

    def left_out(self) -> list[Any]:
        """The values of the names that the script has given to `leave_out`."""
        now = self._read() if left_out else {}
        return [now[name] for name in left_out if name in now]

    def _counts(self, name: str) -> bool:
        is_pythons = name[:2] == name[-2:] == "__" or name == "_abc_impl"
        is_left_out = is_pythons or name in self._without or name in left_out
        return not is_left_out and (self._only is None or name in self._only)

    def _keeps(self, name: str, value: Any) -> bool:
        if type(value) in LEAVES:
            return True
        if isinstance(self.owner, nn.Module) and _is_part_of_a_step(value):
            return False
        return self.live is None or name in self.live

    def _changed(self) -> dict[str, Any]:
        now, first = self._read(), self.first
        if len(now) == self._size and all(
            map(operator.is_, map(now.get, first, itertools.repeat(ABSENT)), first.values())
        ):
            return {}
        found = {name: value for name, value in list(now.items()) if first.get(name, ABSENT) is not value}
        found |= dict.fromkeys(first.keys() - now.keys(), ABSENT)
        return {name: value for name, value in found.items() if self._counts(name)}

    def pack(self, packer: Packer, look: Look) -> Any:
        packed, self.with_iterator, most = {}, "", 0
        for name, value in self._changed().items():
            if self._keeps(name, value):
                before = packer.size + packer.large_size
                packed[name] = ("gone",) if value is ABSENT else packer(value)
                if (size := packer.size + packer.large_size - before) > most:
                    most, self.largest = size, name
                if packer.iterators and not self.with_iterator:
                    self.with_iterator = name if any(map(stands_alone, packer.iterators)) else ""
        return packed or None

    def filled(self) -> list[Any]:
        """The values of the names that had none at first, or an empty one."""
        return [
            value
            for name, value in self._changed().items()
            if value is not ABSENT and self._keeps(name, value) and _is_empty(self.first.get(name))
        ]

    def holding(self, ids: Collection[int]) -> list[str]:
        """The names of those objects."""
        return [name for name, value in self._read().items() if id(value) in ids]

    def stale(self, packed: Mapping[str, Any]) -> list[str]:
        """After a load: the names that have nothing, or their first values, in place of what was packed."""
        now = self._read()
        return [
            name
            for name, each in packed.items()
            if (name in self.lacking or (type(each) is tuple and each == OPAQUE)) and name not in left_out
            if (value := now.get(name)) is None
            or (value is self.first.get(name) and each[0] in ("opaque", "stateful"))
        ]

    def opaque(self, packed: Mapping[str, Any]) -> list[str]:
        """After `pack`: the names whose values it has left out, except files that are done with."""
        now = self._read() if any(each is OPAQUE for each in packed.values()) else {}
        return [
            name
            for name, each in packed.items()
            if each is OPAQUE and not (isinstance(value := now.get(name), io.IOBase) and value.closed)
        ]

    def put(self, name: str, value: Any) -> None:
        self._assign(name, value)

    def take_back(self, name: str) -> None:
        """Undoes the last load of a number or a text."""
        if name in self._read():
            self._assign(name, self.first.get(name, self._before.get(name, ABSENT)))

    def load(self, merger: Merger, packed: Any) -> None:
        packed, self.lacking, self._before = packed or {}, [], {}
        for name, value in self._changed().items():
            if name not in packed and name in self.first and self._keeps(name, value):
                self._assign(name, self.first[name])
        for name, each in packed.items():
            if name in left_out:
                continue
            current, gaps = self._read().get(name, ABSENT), merger.gaps
            self._before |= {name: current} if type(current) in LEAVES else {}
            if (value := ABSENT if each == ("gone",) else merger.named(name, current, each)) is not current:
                self._assign(name, value)
            self.lacking += [name] * (merger.gaps > gaps)


class GeneratorNames(Names):
    """The attributes of a library's dataset or collator, which may make its generator at the first batch."""

    def _keeps(self, name: str, value: Any) -> bool:
        return type(value) in generators.KINDS


def _items_of(container: Any, count: int, spread: bool) -> list[Any]:
    """At most that many. Those of a list may be spread over all of it."""
    if isinstance(container, dict):
        return [
            *itertools.islice(dict.keys(container), count),
            *itertools.islice(dict.values(container), count),
        ]
    if isinstance(container, list) and spread:
        return list.__getitem__(container, slice(None, None, 1 + len(container) // count))
    return list(itertools.islice(container, count))


class Items(Node):
    """A list, dict, set, deque or bytearray. `inner` are nodes inside some of a long one's items."""

    def __init__(self, container: Any) -> None:
        self.container, self._size, self.changed = container, len(container), False
        self._first = _items_of(container, _MOST_ITEMS, False)
        is_short = self._size < _ITEMS_AT_A_GLANCE
        self._glance = self._first if is_short else _items_of(container, _ITEMS_AT_A_GLANCE, True)
        self.inner: list[Node] | None = None

    def first_items(self) -> Iterator[tuple[Any, Any]]:
        """With their keys or positions."""
        if not isinstance(self.container, dict):
            return enumerate(self._first)
        half = len(self._first) // 2
        return zip(self._first[:half], self._first[half:], strict=True)

    @functools.cached_property
    def began_empty(self) -> bool:
        """As a cache does."""
        return all(value is None for _, value in itertools.islice(self.first_items(), 64))

    def is_sampled(self) -> bool:
        """Unless its items are walked, whether even a thorough look may miss a change."""
        return self._size > _MOST_ITEMS or not LEAVES.issuperset(map(type, self._first))

    def _has_changed(self, look: Look) -> bool:
        if self.changed or len(self.container) != self._size:
            return True
        if look is not Look.GLANCE or self._glance is self._first:
            now, first = _items_of(self.container, _MOST_ITEMS, False), self._first
        else:
            now, first = _items_of(self.container, _ITEMS_AT_A_GLANCE, True), self._glance
        self.changed = not all(map(operator.is_, now, first)) or any(
            each.pack(Packer(large=[]), look) is not None for each in self.inner or ()
        )
        return self.changed

    def pack(self, packer: Packer, look: Look) -> Any:
        if not self._has_changed(look):
            return None
        is_settings = isinstance(self.container, dict) and self._size < _ITEMS_AT_A_GLANCE
        return packer.content(self.container, dict(self.first_items()) if is_settings else None)

    def load(self, merger: Merger, packed: Any) -> None:
        container = self.container
        if packed is not None:
            if isinstance(container, dict) and self._size < _ITEMS_AT_A_GLANCE:
                for key, value in self.first_items():  # Those that were left to each start.
                    if type(value) in LEAVES:
                        container[key] = value
            gaps = merger.gaps
            merger.content(container, packed, container)
            if merger.gaps > gaps and isinstance(container, dict):  # A flag may say that the rest is there.
                container.update({key: value for key, value in self.first_items() if type(value) is bool})
            self.changed = True
        elif self._size <= _MOST_ITEMS and self._has_changed(Look.GLANCE):
            container.clear()
            if isinstance(container, dict):
                for key, value in self.first_items():
                    container[key] = value
            else:
                (container.update if isinstance(container, set) else container.extend)(self._first)
            self.changed = False


class Values(Node):
    """A tensor or an array. Torch counts its changes, except those through `.data` or an array's."""

    def __init__(self, holder: Any, may_copy: bool, may_glance: bool) -> None:
        self.holder, self.changed = holder, False
        self._on_gpu = isinstance(holder, Tensor) and not holder.is_cpu
        self._glances = isinstance(holder, np.ndarray) or may_glance
        self._version = self._count()
        is_small = holder.nbytes <= _ELEMENTS_AT_A_GLANCE * holder.itemsize
        self._glance = self._sample().tobytes() if is_small or not self._on_gpu else b""
        copies = is_small or (may_copy and not self._on_gpu and holder.nbytes <= _MOST_BYTES)
        self._first = self._glance if is_small else self._sample(whole=True).tobytes() if copies else None
        self.copied_bytes = len(self._first or b"")

    def is_sampled(self) -> bool:
        """Whether even a thorough look may miss a change."""
        return self._first is None or self._on_gpu

    def _count(self) -> int:
        counts = isinstance(self.holder, Tensor) and not self.holder.is_inference()
        return torch_private.version_of(self.holder) if counts else 0

    def _sample(self, whole: bool = False) -> np.ndarray[Any, Any]:
        """It is contiguous, and no copy if that can be avoided."""
        holder = self.holder
        stride = 1 if whole else 1 + (holder.nbytes // holder.itemsize - 1) // _ELEMENTS_AT_A_GLANCE
        stride += stride > 1 and not stride % 2  # An even one may stay in a few columns.
        if isinstance(holder, np.ndarray):
            return np.ascontiguousarray(holder.flat[::stride] if stride > 1 else holder)
        if not has_bytes(holder) or not holder.numel():
            return np.empty(0)
        while stride > 1 and not holder.is_contiguous():  # Flattening would copy all of it.
            holder, stride = holder[0], 1 + (holder[0].numel() - 1) // _ELEMENTS_AT_A_GLANCE
        sample = holder.detach().reshape(-1)[::stride].resolve_conj().resolve_neg()
        return bytes_of(sample).cpu().numpy()

    def _differs(self, first: bytes, whole: bool = False) -> bool:
        now = self._sample(whole)
        return now.nbytes != len(first) or not first.startswith(now.data)  # `==` would need a copy.

    def _has_changed(self, look: Look) -> bool:
        if self.changed or self._count() != self._version:
            return True
        if self._on_gpu:  # Each look would wait for it.
            return False
        thorough = look is not Look.GLANCE
        if thorough and self._first is not None:
            self.changed = self._differs(self._first, whole=True)
        elif thorough or self._glances:
            self.changed = self._differs(self._glance)
        return self.changed

    def pack(self, packer: Packer, look: Look) -> Any:
        return packer.content(self.holder) if self._has_changed(look) else None

    def load(self, merger: Merger, packed: Any) -> None:
        holder = self.holder
        if packed is not None:
            value = merger.content(holder, packed)
        elif self._first and self._has_changed(Look.GLANCE) and len(self._first) == holder.nbytes:
            read: Any = np.frombuffer if isinstance(holder, np.ndarray) else torch.frombuffer
            value = read(bytearray(self._first), dtype=holder.dtype).reshape(holder.shape)
        else:
            return
        if value is holder or value is ABSENT:
            pass
        elif isinstance(holder, np.ndarray):
            np.copyto(holder, value)
        elif holder.shape != value.shape:
            holder.data = value
        else:
            with torch.inference_mode() if holder.is_inference() else contextlib.nullcontext():
                holder.data.copy_(value)
        self.changed, self._version = packed is not None, self._count()


class Generator(Node):
    """It always counts as changed, since one with no seed begins elsewhere at each start."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def pack(self, packer: Packer, look: Look) -> Any:
        return packer.content(self._generator)

    def load(self, merger: Merger, packed: Any) -> None:
        if packed is not None:
            merger.content(self._generator, packed)


def _chain(iterator: Any, depth: int = _CHAIN) -> Iterator[Any]:
    """It, and the iterators that it reads from."""
    yield iterator
    held = gc.get_referents(iterator) if depth else []
    held += [each for part in held if type(part) is tuple and len(part) < 16 for each in part]
    for each in filter(is_iterator, held):
        yield from _chain(each, depth - 1)


def stands_alone(iterator: Any) -> bool:
    """Whether it has more to give, and is no part of the way by which the loop gets its batches."""
    if type(iterator) is GeneratorType and not iterator.gi_frame:
        return False
    if any(iterator is each for batches in read_by_cursors.values() for each in _chain(batches)):
        return False
    for each in _chain(iterator):
        frame = each.gi_frame if type(each) is GeneratorType else None
        module = frame.f_globals.get("__name__", "") if frame else type(each).__module__
        if (frame and each.gi_running) or module.startswith("viceroy."):
            return False
    return True


def _progress(iterator: Any) -> list[object]:
    marks: list[object] = []
    for each in _chain(iterator):
        held = [*gc.get_referents(each), *getattr(each, "__dict__", {}).values()]
        marks += [repr(part) for part in held if type(part) in LEAVES]
        marks += [len(part) for part in held if type(part) is list]
        if type(each) is GeneratorType:
            marks.append(each.gi_frame and each.gi_frame.f_lasti)
        elif type(each).__module__ in ("builtins", "itertools"):
            marks += [operator.length_hint(each), type(each) is itertools.count and repr(each)]
    return marks


class Position(Node):
    """An iterator. Python cannot save its position, so it must not move."""

    def __init__(self, iterator: Any) -> None:
        self._iterator, self._first = iterator, _progress(iterator)

    def pack(self, packer: Packer, look: Look) -> Any:
        if _progress(self._iterator) != self._first:
            packer.iterators.append(self._iterator)

    def load(self, merger: Merger, packed: Any) -> None:
        pass


class Count(Node):
    """An `itertools.count` of whole numbers. Python cannot set it, so it is written where CPython has it."""

    def __init__(self, counter: Any) -> None:
        self._counter = counter
        self._cell = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
        self._first = self._cell.value

    @staticmethod
    def fits(value: Any) -> bool:
        found = re.fullmatch(r"count\((-?\d+)\)", repr(value)) if type(value) is itertools.count else None
        return found is not None and Count(value)._first == int(found[1])

    def pack(self, packer: Packer, look: Look) -> Any:
        return None if self._cell.value == self._first else self._cell.value

    def load(self, merger: Merger, packed: Any) -> None:
        self._cell.value = self._first if packed is None else int(packed)
