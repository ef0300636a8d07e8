"""Named dimensions over the core's strided slices."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from viceroy._core import Slice


class Extent(Mapping[str, int]):
    """The name and size of each dimension."""

    def __init__(self, labels: Iterable[str], sizes: Iterable[int]) -> None:
        self.labels, self.sizes = list(labels), list(sizes)
        if len(self.labels) != len(self.sizes):
            raise ValueError(f"{len(self.labels)} labels for {len(self.sizes)} sizes")

    @property
    def nelements(self) -> int:
        """The product of the sizes."""
        return math.prod(self.sizes)

    def __getitem__(self, name: str) -> int:
        if name not in self.labels:
            raise _UnknownName(f"no dimension named {name!r} in {self}")
        return self.sizes[self.labels.index(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Extent) and (self.labels, self.sizes) == (other.labels, other.sizes)

    def __hash__(self) -> int:
        return hash((*self.labels, *self.sizes))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name}: {size}" for name, size in self.items()) + "}"


class _UnknownName(KeyError, ValueError):
    """A mapping must raise KeyError, and Monarch raises ValueError."""


class Point(Mapping[str, int]):
    """A position in an extent: a mapping of dimension to index, and a flat `rank`."""

    def __init__(self, rank: int, extent: Extent) -> None:
        self.rank, self.extent = rank, extent

    def size(self, name: str) -> int:
        """The size of the dimension with that name."""
        return self.extent[name]

    def __getitem__(self, name: str) -> int:
        size = self.extent[name]
        return self.rank // math.prod(self.extent.sizes[self.extent.labels.index(name) + 1 :]) % size

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return (self.rank, self.extent) == (other.rank, other.extent)
        return dict(self) == other

    def __hash__(self) -> int:
        return hash((self.rank, self.extent))

    def __repr__(self) -> str:
        return "{" + ", ".join(f"{name!r}: {self[name]}/{size}" for name, size in self.extent.items()) + "}"


class Shape:
    """A slice of ranks, with a name for each of its dimensions."""

    def __init__(self, labels: Iterable[str], ndslice: Slice) -> None:
        self.labels, self.ndslice = list(labels), ndslice
        if len(set(self.labels)) != len(self.labels):
            raise ValueError(f"dimensions must have different names, not {self.labels}")
        self.extent = Extent(self.labels, ndslice.sizes)

    @staticmethod
    def of(extent: Extent) -> Shape:
        """The ranks from 0, in row-major order, with the extent's dimensions."""
        return Shape(extent.labels, Slice.new_row_major(extent.sizes))

    @staticmethod
    def unity() -> Shape:
        """The shape of one rank, with no dimensions."""
        return Shape([], Slice.new_row_major([]))

    def ranks(self) -> list[int]:
        """Its ranks, in row-major order."""
        return self.ndslice.ranks()

    def __len__(self) -> int:
        return len(self.ndslice)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and (self.labels, self.ndslice) == (other.labels, other.ndslice)

    def __hash__(self) -> int:
        return hash(self.extent)

    def __repr__(self) -> str:
        return f"Shape({self.extent}, offset={self.ndslice.offset}, strides={self.ndslice.strides})"


class Shaped:
    """The operations that every mesh shares. Each is local, and gives a view."""

    _shape: Shape

    def _view(self, shape: Shape) -> Self:
        raise NotImplementedError

    def _known(self, names: Iterable[str], error: type[Exception]) -> None:
        for name in names:
            if name not in self._shape.labels:
                raise error(f"no dimension named {name!r} in {self._shape.extent}")

    def slice(self, /, **dims: Any) -> Self:
        """An int picks one index and drops the dimension; a `slice` keeps it."""
        self._known(dims, TypeError)
        labels, ranks = list(self._shape.labels), self._shape.ndslice
        for name, index in dims.items():
            dim = labels.index(name)
            if isinstance(index, slice):
                ranks = ranks.range(dim, *index.indices(ranks.sizes[dim]))
            else:
                ranks = ranks.pick(dim, index)
                del labels[dim]
        return self._view(Shape(labels, ranks))

    def flatten(self, name: str) -> Self:
        """The same members, along one dimension of that name."""
        return self._view(Shape([name], self._shape.ndslice.flatten()))

    def split(self, /, **dims: Any) -> Self:
        """Splits dimensions, as in `mesh.split(gpus=("dp", "tp"), tp=2)`."""
        labels: list[str] = []
        ranks = self._shape.ndslice
        splits = {name: dims.pop(name) for name in self._shape.labels if name in dims}
        for name, size in self._shape.extent.items():
            parts = splits.get(name, (name,))
            if isinstance(parts, str) or not isinstance(parts, Sequence):
                raise ValueError(f"{name!r} must be split into a tuple of names, not {parts!r}")
            sizes = [dims.pop(part, None) for part in parts]
            known = math.prod(size for size in sizes if size is not None)
            if sizes.count(None) > 1 or known <= 0:
                raise ValueError(f"all but one of {parts} need a positive size")
            ranks = ranks.split(len(labels), [size // known if part is None else part for part in sizes])
            labels.extend(parts)
        if dims:
            raise ValueError(f"sizes were given for {list(dims)}, which no split names")
        return self._view(Shape(labels, ranks))

    def rename(self, /, **names: str) -> Self:
        """The same members, with dimensions renamed as old="new"."""
        self._known(names, ValueError)
        return self._view(Shape([names.get(name, name) for name in self._shape.labels], self._shape.ndslice))

    def size(self, dim: str | Sequence[str] | None = None) -> int:
        """The product of those dimensions' sizes, by default of all."""
        names = self._shape.labels if dim is None else [dim] if isinstance(dim, str) else dim
        self._known(names, KeyError)
        return math.prod(self._shape.extent[name] for name in names)

    @property
    def sizes(self) -> dict[str, int]:
        """Each dimension's size, by its name."""
        return dict(self._shape.extent)

    @property
    def extent(self) -> Extent:
        """The dimensions' names and sizes."""
        return self._shape.extent

    def __len__(self) -> int:
        return len(self._shape)
