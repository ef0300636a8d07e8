"""A whole `state_dict` behind one handle."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ._buffer import RDMABuffer, nothing
from ._engine import Part, Transfer, engine

Path = tuple[Any, ...]


class _Entry(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    buffer: RDMABuffer | None  # None for an empty tensor.

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _rebuilt(tree: Any, leaf: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(tree, Mapping):
        made: Any = copy.copy(tree) if isinstance(tree, dict) else {}  # A module's has `_metadata`.
        for key, value in tree.items():
            made[key] = _rebuilt(value, leaf, (*path, key))
        return made
    if type(tree) in (list, tuple):
        return type(tree)(_rebuilt(value, leaf, (*path, index)) for index, value in enumerate(tree))
    return leaf(path, tree)


def _tensors(state: Mapping[Any, Any]) -> dict[Path, Any]:
    """Of a sharded tensor, this rank's part."""
    if not isinstance(state, Mapping):
        raise TypeError(f"expected a state_dict, not {type(state).__name__}")
    found: dict[Path, Any] = {}

    def note(path: Path, value: Any) -> None:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            from viceroy._base import torch_private

            found[path] = torch_private.local(value)

    _rebuilt(state, note)
    return found


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _describe(tensor: Any) -> _Entry:
    return _Entry(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), None)


class RDMAStateDict:
    """Registers every tensor in nested dicts, lists and tuples. Other values are copied at once."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._entries: dict[Path, _Entry] = {}
        for path, tensor in _tensors(state).items():
            try:
                buffer = RDMABuffer(tensor) if tensor.numel() else None
            except ValueError as error:
                raise ValueError(f"{_name(path)}: {error}") from None
            self._entries[path] = _describe(tensor)._replace(buffer=buffer)
        self._rest = _rebuilt(
            state, lambda path, value: None if path in self._entries else copy.deepcopy(value)
        )

    def size(self) -> int:
        """The bytes in all its tensors."""
        return sum(buffer.size() for buffer in self.buffers().values())

    def buffers(self) -> dict[str, RDMABuffer]:
        """Each tensor's, by its keys joined with dots."""
        return {_name(path): entry.buffer for path, entry in self._entries.items() if entry.buffer}

    def read_into(self, state: Mapping[Any, Any], *, timeout: float = 60) -> Transfer[None]:
        """Overwrites the tensors of `state`, which must have the same keys, shapes and dtypes."""
        parts = list(self._parts(state, lambda buffer, tensor: buffer._read(tensor, None)))
        return engine().submit(parts, timeout, nothing)

    def write_from(self, state: Mapping[Any, Any], *, timeout: float = 60) -> Transfer[None]:
        """Overwrites the owner's tensors with those of `state`."""
        parts = list(self._parts(state, lambda buffer, tensor: buffer._write(tensor, 0)))
        return engine().submit(parts, timeout, nothing)

    def read(self, device: Any = "cpu", *, timeout: float = 60) -> Transfer[Any]:
        """Gives a new `state_dict`, with its tensors on `device`."""
        import torch

        def make(path: Path, value: Any) -> Any:
            if entry := self._entries.get(path):
                return torch.empty(entry.shape, dtype=getattr(torch, entry.dtype), device=device)
            return copy.deepcopy(value)

        state = _rebuilt(self._rest, make)
        parts = list(self._parts(state, lambda buffer, tensor: buffer._read(tensor, None)))
        return engine().submit(parts, timeout, lambda: state)

    def drop(self, *, timeout: float = 60) -> Transfer[None]:
        """Ends the registration of every tensor."""
        parts = [part for entry in self._entries.values() if entry.buffer for part in entry.buffer._drop()]
        return engine().submit(parts, timeout, nothing)

    def _parts(self, state: Mapping[Any, Any], make: Callable[[RDMABuffer, Any], Part]) -> Iterator[Part]:
        tensors = _tensors(state)
        if differing := sorted(map(_name, tensors.keys() ^ self._entries.keys())):
            raise ValueError(
                f"only one side has tensors at {', '.join(differing[:5])} ({len(differing)} in all)"
            )
        for path, entry in self._entries.items():
            try:
                if (ours := _describe(tensors[path]))[:2] != entry[:2]:
                    raise ValueError(f"it is {ours} here, but {entry} there")
                if entry.buffer:
                    yield make(entry.buffer, tensors[path])
            except ValueError as error:
                raise ValueError(f"{_name(path)}: {error}") from None

    def __repr__(self) -> str:
        return f"RDMAStateDict({len(self._entries)} tensors, {self.size()} bytes)"
