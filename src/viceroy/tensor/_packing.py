"""Pickles any object, and keeps the placeholders in it apart."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

from viceroy.actor import Pickler, ProcMesh

from ._tensor import Handle, is_handle


def dimensions(dims: str | Sequence[str], procs: ProcMesh) -> tuple[str, ...]:
    """The names of the dimensions, checked against the mesh. `()` means all."""
    names = (dims,) if isinstance(dims, str) else tuple(dims) or tuple(procs.extent)
    procs.size(names)
    if len(set(names)) != len(names):
        raise ValueError(f"{names} names a dimension twice")
    return names


class RemoteProcessGroup:
    """In a remote function, this argument is the group of the procs that differ in `dims`."""

    def __init__(self, dims: str | Sequence[str], device_mesh: ProcMesh) -> None:
        self.dims, self.device_mesh = dimensions(dims, device_mesh), device_mesh

    def size(self) -> int:
        """The number of procs in each such group."""
        return self.device_mesh.size(self.dims)


class Packer:
    """In its pickles a placeholder is an index into `handles`, and a group is its dimensions."""

    def __init__(self) -> None:
        self.handles: list[Handle] = []
        self.groups: dict[tuple[str, ...], RemoteProcessGroup] = {}
        self._indices: dict[int, int] = {}

    def key(self, value: Any) -> Any:
        if type(value) is RemoteProcessGroup:
            self.groups[value.dims] = value
            return value.dims
        if not is_handle(value):
            return None
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.handles)
            self.handles.append(value)
        return self._indices[id(value)]

    def pack(self, value: Any) -> bytes:
        _Keying(stream := io.BytesIO(), self).dump(value)
        return stream.getvalue()


class _Keying(Pickler):
    def __init__(self, stream: io.BytesIO, packer: Packer) -> None:
        self._packer = packer
        super().__init__(stream, protocol=5)

    def persistent_id(self, value: Any) -> Any:
        return self._packer.key(value)
