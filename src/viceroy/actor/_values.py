"""The replies to a call, in the shape of the mesh that gave them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from viceroy._core import Message

from ._shape import Point, Shape, Shaped

R = TypeVar("R")


class ValueMesh(Shaped, Generic[R]):
    """A value for each member of a mesh."""

    def __init__(self, shape: Shape, values: Iterable[R]) -> None:
        self._shape = shape
        # A reply stays a Message until it is first read.
        self._values: list[Any] = list(values)
        if len(self._values) != len(shape):
            raise ValueError(f"{len(self._values)} values for a shape of {len(shape)}")

    @staticmethod
    def from_indexed(shape: Shape, pairs: Iterable[tuple[int, R]]) -> ValueMesh[R]:
        """Makes one from (rank, value) pairs, in any order."""
        by_rank = dict(pairs)
        if sorted(by_rank) != list(range(len(shape))):
            raise ValueError(f"expected a value for each of {len(shape)} ranks")
        return ValueMesh(shape, [by_rank[rank] for rank in range(len(shape))])

    def _view(self, shape: Shape) -> Any:
        position = {rank: i for i, rank in enumerate(self._shape.ranks())}
        return ValueMesh(shape, [self._values[position[rank]] for rank in shape.ranks()])

    def get(self, rank: int) -> R:
        """The value of that rank."""
        if type(self._values[rank]) is Message:
            self._values[rank] = self._values[rank].load()
        value: R = self._values[rank]
        return value

    def item(self, /, **coordinates: int) -> R:
        """The value at these coordinates, which must name every dimension."""
        if set(coordinates) != set(self._shape.labels):
            raise KeyError(
                f"item() needs exactly the dimensions {self._shape.labels}, not {list(coordinates)}"
            )
        positions = Shape.of(self.extent).ndslice
        for name in self._shape.labels:
            positions = positions.pick(0, coordinates[name])
        return self.get(positions.offset)

    def values(self) -> list[R]:
        """All the values, in order of rank."""
        values = self._values
        for rank, value in enumerate(values):
            if type(value) is Message:
                values[rank] = value.load()
        return values.copy()

    def items(self) -> Iterator[tuple[Point, R]]:
        """Each value with its point, in order of rank."""
        return ((Point(rank, self.extent), self.get(rank)) for rank in range(len(self._values)))

    __iter__ = items

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueMesh, (self._shape, self.values())

    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self.values()!r})"
