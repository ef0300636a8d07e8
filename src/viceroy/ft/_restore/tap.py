"""Reaches into a DataLoader for a map-style dataset, through its sampler and its collate function.

The sampler's side passes over indices, so that their samples are never loaded. With workers, the state of a
worker's `Drawing` comes back with each batch and goes out with an index. Both travel as side effects of
unpickling, so the loader and the dataset see only their own batches and indices.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from viceroy.ft._restore import drawing, watch
from viceroy.ft._state.generators import States

_MOST_ARRIVED = 4096  # A pass that no cursor reads would otherwise keep them all.
_LINKS = ("base_dataloader", "batch_sampler", "sampler", "dataset")

_taps: weakref.WeakValueDictionary[int, Tap] = weakref.WeakValueDictionary()
_collates: weakref.WeakValueDictionary[int, _Collate] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def attributes(root: object, path: str = "", depth: int = 5) -> Iterator[tuple[str, Any, str, Any]]:
    """Those of a loader, its samplers and its datasets: each one's path, holder, name and value."""
    for name, value in list(getattr(root, "__dict__", {}).items()):
        value = value.inner if isinstance(value, _Sampler) else value
        yield f"{path}.{name}", root, name, value
        if name in _LINKS and depth:
            yield from attributes(value, f"{path}.{name}", depth - 1)


@functools.cache
def _in_worker(number: int, process: int) -> drawing.Drawing:
    """It is made at the first index, so that what `worker_init_fn` has set up counts as no change."""
    worker = get_worker_info()
    assert worker
    watch.forget()
    drawing.enter_loader()
    return drawing.Drawing({"dataset": worker.dataset, "collate_fn": _collates[number].inner})


@dataclass
class _Call:
    """Whoever unpickles it gets what the function returns."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _enter_worker(index: Any, number: int, states: States | None) -> Any:
    own = _in_worker(number, os.getpid())
    if states:
        own.put_back(states)
    return index


def _leave_worker(batch: Any, number: int, worker: int, states: States) -> Any:
    if tap := _taps.get(number):
        tap.arrive(worker, states)
    return batch


@dataclass(eq=False)
class _Collate:
    inner: Callable[[Any], Any]
    number: int

    def __post_init__(self) -> None:
        _collates[self.number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Collate, (self.inner, self.number)

    def __call__(self, samples: Any) -> Any:
        batch, worker = self.inner(samples), get_worker_info()
        assert worker
        states = _in_worker(self.number, os.getpid()).capture()
        return _Call(_leave_worker, (batch, self.number, worker.id, states))


class _Sampler:
    def __init__(self, inner: Any, tap: Tap) -> None:
        self.inner, self._tap = inner, tap

    def __iter__(self) -> Iterator[Any]:
        return self._tap.indices(iter(self.inner))

    def __len__(self) -> int:
        return len(self.inner)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


class Tap:
    """Serves one pass, or all passes of a loader whose workers persist.

    A worker's *turn* is the number of its batches modulo the number of workers. After a skip, the loader
    still deals from its first worker on, so each worker takes the states of another's turn.
    """

    def __init__(self, workers: int) -> None:
        self._workers, self._number = workers, next(_numbers)
        _taps[self._number] = self
        self.next_pass: Callable[[Iterator[Any]], Iterator[Any]] | None = None
        """Is given the sampler's indices when the next pass begins, and returns those to load."""
        self.skip = 0
        """How many of them it passes over."""
        self.latest: dict[int, States] = {}
        """By turn, after the last batch that has arrived."""
        self.arrived: dict[int, States] = {}
        """By the number of the batch."""
        self._next_of: list[int] = []  # By worker, the number of its next batch.

    @contextlib.contextmanager
    def inserted(self, loader: DataLoader[Any]) -> Iterator[None]:
        """An iterator that the loader makes meanwhile keeps the tap. The loader itself is left as it was."""
        fields = vars(loader)  # It refuses to have its sampler assigned.
        key = "sampler" if loader.batch_sampler is None else "batch_sampler"
        before = {name: fields[name] for name in (key, "collate_fn")}
        fields[key] = _Sampler(before[key], self)
        if self._workers:
            fields["collate_fn"] = _Collate(loader.collate_fn, self._number)
        try:
            yield
        finally:
            fields.update(before)

    def indices(self, inner: Iterator[Any]) -> Iterator[Any]:
        """It runs from the first index that is asked for, by when an earlier pass has been drained."""
        choose, self.next_pass = self.next_pass, None
        skip, states = self.skip if choose else 0, dict(self.latest)
        self.arrived, self._next_of = {}, list(range(skip, skip + self._workers))
        for number, index in enumerate(choose(inner) if choose else inner, skip):
            if number - skip < self._workers:
                yield _Call(_enter_worker, (index, self._number, states.get(number % self._workers)))
            else:
                yield index

    def arrive(self, worker: int, states: States) -> None:
        number = self._next_of[worker]
        self._next_of[worker] += self._workers
        self.latest[number % self._workers] = states
        if len(self.arrived) < _MOST_ARRIVED:
            self.arrived[number] = states
