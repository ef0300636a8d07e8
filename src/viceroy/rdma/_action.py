"""Many operations as one transfer."""

from __future__ import annotations

from typing import Any, Self

from viceroy import _core

from ._buffer import RDMABuffer, nothing
from ._engine import Part, Transfer, engine


class RDMAAction:
    """A batch, on any buffers of any owners. Its parts run in no set order, and overlaps are not checked."""

    def __init__(self) -> None:
        self._parts: list[Part] = []

    def read_remote(self, dst: Any, src: RDMABuffer, *, offset: int | None = None) -> Self:
        """Adds `src.read_into(dst)` to the batch."""
        return self._with(_checked(src)._read(dst, offset))

    def write_remote(self, dst: RDMABuffer, src: Any, *, offset: int = 0) -> Self:
        """Adds `dst.write_from(src)` to the batch."""
        return self._with(_checked(dst)._write(src, offset))

    def fetch_add(self, src: RDMABuffer, dst: Any, add: int, *, offset: int = 0) -> Self:
        """The old value goes to the first eight bytes of `dst`."""
        return self._with(_checked(src)._atomic(_core.FETCH_ADD, dst, offset, add, 0))

    def compare_and_swap(
        self, src: RDMABuffer, dst: Any, compare: int, swap: int, *, offset: int = 0
    ) -> Self:
        """The old value goes to the first eight bytes of `dst`."""
        return self._with(_checked(src)._atomic(_core.COMPARE_SWAP, dst, offset, swap, compare))

    def submit(self, *, timeout: float = 60) -> Transfer[None]:
        """Starts the batch, which fails if any part does. It may be submitted again."""
        return engine().submit(tuple(self._parts), timeout, nothing)

    def _with(self, part: Part) -> Self:
        self._parts.append(part)
        return self


def _checked(buffer: RDMABuffer) -> RDMABuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"expected an RDMABuffer as the remote side, not {type(buffer).__name__}")
    return buffer
