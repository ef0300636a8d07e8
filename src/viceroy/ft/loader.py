"""Gives each micro-batch its data from a map-style dataset, whichever replica computes it."""

from __future__ import annotations

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from viceroy.ft._step.seeding import seeded
from viceroy.ft._step.work import hash_of
from viceroy.ft.seat import Seat


class Loader:
    """For a job's `data`. Steps get the batches of a `DataLoader` whose `batch_size` is the global batch.

    So an epoch ends with a short step unless `drop_last` is set. `shuffle` draws each epoch's order from the
    job's seed. The other `options` are a `DataLoader`'s, such as `num_workers` and `pin_memory`.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                "a Loader needs a map-style dataset, since any replica may be assigned any sample"
            )
        if chosen := {"batch_size", "sampler", "batch_sampler", "generator", "in_order"} & set(options):
            raise TypeError(f"a Loader takes no {chosen.pop()}: the job assigns the samples")
        self.dataset, self.shuffle, self.drop_last = dataset, shuffle, drop_last
        self.collate_fn, self.options = collate_fn or default_collate, options

    def steps(self, global_batch: int, epochs: int = 1) -> int:
        """How many steps those epochs take."""
        size = len(self.dataset)
        if not (each := size // global_batch if self.drop_last else -(-size // global_batch)):
            raise ValueError(f"a dataset of {size} samples has no batch of {global_batch}")
        return each * epochs


class _Batches(Dataset[tuple[int, Any]]):
    """Loads micro-batches, each with its own seed, so a random transform does not depend on the worker."""

    def __init__(self, loader: Loader) -> None:
        self._dataset, self._collate = loader.dataset, loader.collate_fn

    def __getitem__(self, request: tuple[int, int, list[int]]) -> tuple[int, Any]:
        number, seed, indices = request
        torch.default_generator.manual_seed(seed)
        with seeded(seed):
            many = getattr(self._dataset, "__getitems__", None)
            return number, self._collate(many(indices) if many else [self._dataset[i] for i in indices])


def _unchanged(value: Any) -> Any:
    return value


class Feed:
    """One rank's use of a `Loader`. Its workers load ahead what it would get if no assignment changed.

    `period` is the number of micro-batches in a round.
    """

    def __init__(
        self, loader: Loader, seat: Seat, global_batch: int, micro_batch: int, period: int, seed: int
    ) -> None:
        self._loader, self._rank, self._seed, self._period = loader, seat.rank, seed, period
        self._micro_batch, self._share = micro_batch, micro_batch // seat.ranks
        self._in_step = global_batch // micro_batch
        self._in_epoch = loader.steps(global_batch) * self._in_step
        self._size = len(loader.dataset)
        self.settings = self._size, loader.shuffle, loader.drop_last
        self._order = functools.lru_cache(2)(self._draw_order)
        self._results: Iterator[Any] | None = None
        self._asked: deque[int] = deque()
        self._loaded: dict[int, Any] = {}
        self._next = 0
        self._usual = self._assigned = range(0)

    def _draw_order(self, epoch: int) -> torch.Tensor:
        return torch.randperm(self._size, generator=torch.Generator().manual_seed(hash_of(self._seed, epoch)))

    def _places(self, number: int) -> range:
        """The positions in the epoch of this rank's samples of that micro-batch."""
        first = number % self._in_epoch * self._micro_batch + self._rank * self._share
        return range(first, min(first + self._share, self._size))

    def is_empty(self, number: int) -> bool:
        """Whether that micro-batch lies past the end of its epoch."""
        return number % self._in_epoch * self._micro_batch >= self._size

    def own_samples(self, number: int) -> int:
        """How many of that micro-batch's samples are this rank's."""
        return len(self._places(number))

    def filled_in_step(self, first: int) -> int:
        """How many micro-batches have samples, in the step that begins with that one."""
        return sum(not self.is_empty(number) for number in range(first, first + self._in_step))

    def _is_expected(self, number: int) -> bool:
        likely = number in self._assigned or (number - self._usual.start) % self._period < len(self._usual)
        return (
            likely and not self.is_empty(number) and number not in self._loaded and number not in self._asked
        )

    def _requests(self) -> Iterator[tuple[int, int, list[int]]]:
        while True:
            number = next(filter(self._is_expected, itertools.count(self._next)))
            self._next = number + 1
            self._asked.append(number)
            # A rank with no sample must still take part in its replica's collectives.
            places = self._places(number) or range(min(self._share, self._size))
            epoch = number // self._in_epoch
            indices = (
                self._order(epoch)[places.start : places.stop].tolist() if self._loader.shuffle else places
            )
            yield number, hash_of(self._seed, self._rank, "data", number), list(indices)

    def take(self, number: int, index: int, count: int) -> Any:
        """The data of a micro-batch.

        It is that one of the `count` that this replica was assigned in the round.
        """
        self._assigned = range(number, number + count - index)
        if index == 0 or not self._usual:
            self._usual = self._assigned
        if number not in self._loaded and number not in self._asked:
            self._next = number
        if self._results is None:
            self._results = iter(
                DataLoader(
                    _Batches(self._loader),
                    batch_size=None,
                    sampler=self._requests(),
                    collate_fn=_unchanged,
                    generator=torch.Generator(),
                    **self._loader.options,
                )
            )
        while number not in self._loaded:
            loaded, data = next(self._results)
            self._loaded[loaded] = data
            self._asked.remove(loaded)
        data = self._loaded[number]
        ahead = sorted(each for each in self._loaded if each > number)[: len(self._asked)]
        self._loaded = {each: self._loaded[each] for each in ahead}
        return data

    def close(self) -> None:
        """Ends the loader's workers."""
        self._results = None
        self._asked.clear()
        self._loaded.clear()
