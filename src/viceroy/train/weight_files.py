"""Writes safetensors files a few tensors at a time, since the library wants a whole file's in memory."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_MODEL, _ADAPTER = "model", "adapter_model"
_EARLIER = ["model.safetensors*", "model-*-of-*.safetensors", "adapter_model.safetensors"]


class Entry(NamedTuple):
    """One stored tensor. `dtype` is safetensors' name for its type."""

    name: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """In bytes."""
        return self.itemsize * math.prod(self.shape)


class Contents(NamedTuple):
    """All that a trainer has to export: its tensors, by the parts in which it gives them, and small files."""

    parts: list[list[Entry]]
    descriptions: dict[str, bytes]


Places = Mapping[str, tuple[Path, int]]
"""Each tensor's file, and its offset there."""


def put(places: Places, tensors: Mapping[str, Any]) -> None:
    """Writes each tensor's bytes to its place. Any process that sees the files may do so."""
    for name, data in tensors.items():
        path, offset = places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)


def _shards(entries: Sequence[Entry], most_bytes: float) -> list[list[Entry]]:
    shards: list[list[Entry]] = [[]]
    filled = 0
    for entry in entries:
        if shards[-1] and most_bytes and filled + entry.size > most_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(entry)
        filled += entry.size
    return shards


class Draft:
    """The files of one export. They have other names until all of them are on the disk.

    With `most_bytes` of zero there is one file, however large.
    """

    def __init__(self, folder: Path, entries: Sequence[Entry], adapter: bool, most_bytes: float) -> None:
        self._folder = folder
        self.places: dict[str, tuple[Path, int]] = {}
        self._beginnings: dict[Path, bytes] = {}  # In the order in which the files get their names.
        shards, index = _shards(entries, 0 if adapter else most_bytes), dict[str, str]()
        for number, shard in enumerate(shards, 1):
            numbered = f"-{number:05}-of-{len(shards):05}" * (len(shards) > 1)
            path = folder / f"{_ADAPTER if adapter else _MODEL}{numbered}.safetensors"
            self._lay_out(path, shard)
            index |= dict.fromkeys((entry.name for entry in shard), path.name)
        if len(shards) > 1:
            fields = {"metadata": {"total_size": sum(entry.size for entry in entries)}, "weight_map": index}
            self._beginnings[folder / f"{_MODEL}.safetensors.index.json"] = json.dumps(
                fields, indent=2
            ).encode()

    def _lay_out(self, path: Path, entries: Sequence[Entry]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for entry in sorted(entries, key=lambda entry: -entry.itemsize):  # So that every tensor is aligned.
            offsets = [end, end := end + entry.size]
            header[entry.name] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._beginnings[path] = len(text).to_bytes(8, "little") + text
        for entry in entries:
            self.places[entry.name] = _draft(path), 8 + len(text) + header[entry.name]["data_offsets"][0]

    def begin(self) -> None:
        """Makes the files, with their headers."""
        self._folder.mkdir(parents=True, exist_ok=True)
        for path, beginning in self._beginnings.items():
            _draft(path).write_bytes(beginning)

    def publish(self) -> Path:
        """Replaces any earlier export. Returns the file that a reader opens first, which is named last."""
        *others, last = self._beginnings
        for path in self._beginnings:
            with _draft(path).open("rb") as file:
                os.fsync(file)
        # An earlier index goes before its shards do, so that it never lists a mix of old and new ones.
        for path in [path for pattern in _EARLIER for path in self._folder.glob(pattern)]:
            if path.suffix != ".partial" and (others or path != last):
                path.unlink()
        for path in self._beginnings:
            _draft(path).replace(path)
        return last

    def discard(self) -> None:
        """Removes what has not been published."""
        for path in self._beginnings:
            if os.path.exists(_draft(path)):
                _draft(path).unlink()


def _draft(path: Path) -> Path:
    return path.with_suffix(".partial")
