"""One pass over a loader, which another process can take up where this one stands."""

from __future__ import annotations

import contextlib
import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from viceroy.ft._restore import drawing, nodes
from viceroy.ft._restore.tap import Tap, attributes
from viceroy.ft._state.generators import States
from viceroy.ft.seat import refuse

_PASS_COUNTERS = ("epoch", "_epoch", "iteration")
_MOST_DIGESTED = 1 << 14  # Elements of one tensor.

_persistent: weakref.WeakKeyDictionary[Any, Tap] = weakref.WeakKeyDictionary()


def digest(batch: Any, start: int = 0, waits: bool = False) -> int:
    """A cheap checksum of tensors, arrays, numbers, text and containers.

    Of a large tensor it reads a sample, and of one on a GPU only the shape, unless it `waits` for that.
    """
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "biufc":
        values = batch.reshape(-1)[:: 1 + batch.size // _MOST_DIGESTED]
        return zlib.crc32(values.tobytes(), digest(batch.shape, start))
    if isinstance(batch, torch.Tensor):
        if type(batch) is not torch.Tensor or batch.is_nested or batch.layout != torch.strided:
            return start
        start = digest(tuple(batch.shape), start)
        if not (batch.is_cpu or waits) or not batch.numel():
            return start
        sample = batch.detach().reshape(-1)[:: 1 + batch.numel() // _MOST_DIGESTED]
        return zlib.crc32(
            sample.clone(memory_format=torch.contiguous_format).cpu().view(torch.uint8).numpy().data, start
        )
    if isinstance(batch, Mapping):  # The order of its keys may come from a set, and differ between processes.
        batch = [batch[key] for key in sorted(batch, key=str)]
    if isinstance(batch, list | tuple):
        for each in batch:
            start = digest(each, start, waits)
        return start
    plain = isinstance(batch, str | bytes | int | float | np.generic)
    return zlib.crc32(repr(batch).encode(), start) if plain else start


def _indexed(loader: Any) -> DataLoader[Any] | None:
    """The DataLoader that makes one batch from each of its sampler's items, in order, if there is one."""
    if type(loader).__name__ == "DataLoaderShard" and not loader.skip_batches:  # Accelerate's.
        loader = loader.base_dataloader
    plain = issubclass(type(loader), DataLoader) and type(loader).__iter__ is DataLoader.__iter__
    return loader if plain and loader.in_order and not isinstance(loader.dataset, IterableDataset) else None


class Cursor:
    """An iterator of the loader's batches. With a `position`, it goes on from there.

    It uses the loader's own state if that has one. It passes over the indices of a map-style dataset, and
    reads any other loader from its start. The generators, and what the script's datasets, samplers and
    collators have changed in themselves, are left as they were at the position.
    """

    def __init__(self, loader: Iterable[Any], position: Mapping[str, Any] | None = None) -> None:
        self._loader: Any = loader
        inner = getattr(loader, "base_dataloader", loader)  # Accelerate's wrappers are one batch ahead.
        self._wrapped = inner is not loader
        self._stateful = hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict")
        self._base = None if self._stateful else _indexed(loader)
        self._workers = self._base.num_workers if self._base is not None else 0
        self.count = 0
        """The batches that have been handed out in this pass, before its position too."""
        self._drawing = drawing.Drawing({"loader": loader})
        self._tap: Tap | None = None
        self._reused = self._asked = self._sampled_all = False
        self._at_first_index: States | None = None
        self._before_fetch: dict[int, States] = {}  # Of the batches that are loaded and not handed out.
        self._to_put_back: dict[int, States] = {}  # Before those batches are loaded.
        self._before_last: States | None = None  # Before the last `next` of a wrapper, which loaded ahead.
        self._resuming = False  # The loader has yet to pass over the batches before the position.
        self._found: tuple[States, Callable[[], object]] | None = None  # The script's own, meanwhile.
        self._turns: dict[int, States] = {}  # See `Tap`.
        self._sampled = 0
        self._order: int | None = None  # A digest of the pass's first indices.
        if self._base is not None:
            self._reused = self._base in _persistent
            self._tap = _persistent.get(self._base) or Tap(self._workers)
            if self._workers and self._base.persistent_workers:
                _persistent[self._base] = self._tap
        if position:
            self._resume(position)
            return
        self._start = self._drawing.capture(begins_pass=True)
        self._counters = {
            path: value
            for path, _, name, value in attributes(loader)
            if name in _PASS_COUNTERS and type(value) is int
        }
        self._open(0)

    def _capture(self) -> States:
        return self._drawing.capture()

    def _tapped(self) -> contextlib.AbstractContextManager[None]:
        return (
            self._tap.inserted(self._base)
            if self._tap and self._base is not None
            else contextlib.nullcontext()
        )

    def _open(self, skip: int) -> None:
        if self._tap:
            # The loader may keep the tap for ever, and its workers must end when the cursor is dropped.
            cursor = weakref.proxy(self)
            self._tap.skip, self._tap.next_pass = skip, lambda inner: Cursor._choose(cursor, inner, skip)
            self._turns = dict(self._tap.latest)
        self.count = skip
        with self._tapped(), drawing.inside_loader():
            drawing.entropy.draw()  # Or else the new workers would draw as those of the last pass did.
            self._batches = nodes.read_by_cursors[self] = iter(self._loader)

    def _resume(self, position: Mapping[str, Any]) -> None:
        count, tap = position["count"], self._tap
        self._start, self._counters = position["start"], position["counters"]
        self._at_first_index, self._order = position["first"], position["order"]
        bring_back = self._drawing.set_aside(self._start, position["now"])
        if tap and self._base is not None and position["reused"] and not self._reused:
            tap.next_pass, self._reused = lambda inner: iter(()), True
            with self._tapped():  # Starting the workers draws a seed, which this pass did not.
                iter(self._base)
        for path, holder, name, _ in attributes(self._loader):
            if path in self._counters:
                vars(holder)[name] = self._counters[path]
        self._drawing.put_back(self._start)
        skip = 0
        if self._stateful:
            self._loader.load_state_dict(position["state"])
            skip = count
        elif tap and position["tapped"] and (not count or len(position["turns"]) == self._workers):
            tap.latest = dict(position["turns"])
            # A wrapper that has seen the end must hand out the last batch again, or it would not finish.
            skip = count - (self._wrapped and position["ended"] and count > 0)
        self._open(skip)
        for number in range(skip, count):
            if number == count - 1 and position["before_last"] and not tap:
                self._drawing.put_back(position["before_last"])
            next(self, None)
        if tap and count > skip > 0:  # That batch has taken its worker's generators further.
            tap.latest, self._turns = dict(position["turns"]), dict(position["turns"])
        if count == skip > 0:
            self._resuming, self._to_put_back = True, dict(position["ahead"])
        self._drawing.put_back(position["now"])
        bring_back()

    def _choose(self, indices: Iterator[Any], skip: int) -> Iterator[Any]:
        """Runs inside the loader. With no workers, each batch is loaded right after its index is given."""
        assert self._tap
        self._turns = dict(self._tap.latest)
        if self._at_first_index:  # A sampler that shuffles draws its seed now.
            self._drawing.put_back(self._at_first_index)
        self._at_first_index = self._capture()
        indices = self._in_same_order(indices)
        for _ in itertools.islice(indices, skip):
            pass
        for number in itertools.count(skip):
            if not self._workers and number in self._to_put_back:
                self._drawing.put_back(self._to_put_back.pop(number))
            elif not self._workers:
                self._give_back()
            if not self._workers and self._wrapped:
                self._before_fetch[number] = self._capture()
            self._sampled = number
            try:
                index = next(indices)
            except StopIteration:
                self._sampled_all = True
                return
            yield index

    def _in_same_order(self, indices: Iterator[Any]) -> Iterator[Any]:
        for first in itertools.islice(indices, 1):
            if self._order not in (None, order := digest(first)):
                refuse(
                    "The loader's sampler gives this epoch's samples in another order than before the "
                    "restart, so some would be used twice and others never. Do not seed it from the clock."
                )
            self._order = order
            yield first
        yield from indices

    @property
    def knows_samples(self) -> bool:
        """Whether it has seen that the sampler gives the same indices, whatever is made of their samples."""
        return self._order is not None

    def _give_back(self) -> None:
        if self._found:
            (states, bring_back), self._found = self._found, None
            self._drawing.put_back(states)
            bring_back()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        first, self._asked = not self._asked, True
        if self._resuming and (self._tap or self._wrapped):
            states = self._capture()
            self._found = states, self._drawing.set_aside(self._start, states)
            self._drawing.put_back(self._start)
        elif self._wrapped and not self._tap:
            self._before_last = self._capture()
        self._resuming = False
        try:
            with (
                self._tapped() if first and self._wrapped else contextlib.nullcontext(),
                drawing.inside_loader(),
            ):
                batch = next(self._batches)
        finally:
            self._give_back()
        self._before_fetch.pop(self.count, None)
        if self._tap and self.count in self._tap.arrived:
            self._turns[self.count % self._workers] = self._tap.arrived.pop(self.count)
        self.count += 1
        return batch

    def position(self) -> dict[str, Any]:
        """Plain data, from which another cursor gives the batches that this one has yet to give."""
        return {
            "count": self.count,
            "start": self._start,
            "counters": self._counters,
            "first": self._at_first_index,
            "order": self._order,
            "now": self._capture(),
            "before_last": self._before_last,
            "state": self._loader.state_dict() if self._stateful else None,
            # Workers that were started before the first cursor have no tap.
            "tapped": self._at_first_index is not None or not self._asked,
            "reused": self._reused,
            "ended": self._sampled_all and self._sampled == self.count,
            "ahead": self._to_put_back | self._before_fetch,
            "turns": dict(self._turns),
        }
