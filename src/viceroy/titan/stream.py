"""Numbered micro-batches from one of TorchTitan's data loaders, which can only be read in order."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torchdata.stateful_dataloader import StatefulDataLoader

from viceroy.titan.overrides import unshuffle

MicroBatch = tuple[dict[str, Any], Tensor]  # The model's inputs, and the labels.


class Stream:
    """Gives micro-batches by number. It keeps all that are not committed, since any may be assigned here.

    Its state is the loader's at some batch before those, so a healer need not read from the start.
    """

    def __init__(self, loader: Any, mark_every: int) -> None:
        self._loader, self._mark_every = loader, mark_every
        # TorchTitan's subclass pickles its state, and nothing from a peer is unpickled.
        self._kind: Any = StatefulDataLoader if isinstance(loader, StatefulDataLoader) else type(loader)
        self._batches: Iterator[MicroBatch] = iter(loader)
        self._kept: dict[int, MicroBatch] = {}
        self._first = self._next = 0  # The range of those that are kept.
        self._marks = {0: self._loader_state()}
        self._state = 0, self._marks[0]

    def _loader_state(self) -> Any:
        return copy.deepcopy(self._kind.state_dict(self._loader))  # It holds the dataset's live buffers.

    def __getitem__(self, number: int) -> MicroBatch:
        self._seek_if_needed(number)
        while self._next <= number:
            self._read()
        return self._kept[number]

    def forget_before(self, number: int) -> None:
        """Frees the micro-batches before that one, which are committed."""
        if number < self._state[0]:  # A healer has been given a later state than any that it has held.
            return
        self._seek_if_needed(number)
        while self._first < number:
            if self._first == self._next:
                self._read()
            del self._kept[self._first]
            self._first += 1
        newest = max(mark for mark in self._marks if mark <= number)
        self._marks = {mark: state for mark, state in self._marks.items() if mark >= newest}
        self._state = newest, self._marks[newest]

    def _read(self) -> None:
        try:
            self._kept[self._next] = next(self._batches)
        except StopIteration:
            raise RuntimeError(
                f"the data ended after {self._next} micro-batches; train for fewer steps, or let it repeat"
            ) from None
        self._next += 1
        if self._next % self._mark_every == 0:
            self._marks[self._next] = self._loader_state()

    def _seek_if_needed(self, number: int) -> None:
        """Seeks only if it must. A job also loads its state to discard a step, and a remote seek is slow."""
        position, state = self._state
        if number < self._first or position > self._next:
            if number < position:
                raise RuntimeError(f"micro-batch {number} is wanted, and the loader's state is of {position}")
            unshuffle(self._loader)
            self._kind.load_state_dict(self._loader, copy.deepcopy(state))
            self._batches = iter(self._loader)
            self._kept, self._marks = {}, {position: state}
            self._first = self._next = position

    def state_dict(self) -> tuple[int, Any]:
        """A position before the micro-batches that are not committed, and the loader's state there."""
        return self._state

    def load_state_dict(self, state: tuple[int, Any]) -> None:
        """Only notes the state. The loader seeks to it later, if it has to."""
        self._state = state
