"""Files that hold tokens already: NumPy's, Megatron's pairs, llm.c's, and bare ones like nanoGPT's."""

import enum
import functools
import hashlib
import mmap
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from viceroy._base.usage import UsageError

_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By magic number and version.
_LLMC_HEADER_BYTES = 1024


class Flag(enum.IntEnum):
    """The bits in the `flags` of a masked shard's token. A sample's first token has the last three."""

    TRAINED = 1
    FIRST = 2
    SAME_RECORD = 4
    """The sample comes from the same conversation as the one before it."""
    CHAT = 8
    """A chat template wrote the sample."""


@functools.cache
def layout_of(dtype: str, masked: bool) -> np.dtype[Any]:
    """How one token of that type is stored."""
    return np.dtype([("token", dtype), ("flags", "u1")] if masked else dtype)


@dataclass(frozen=True)
class Shard:
    """A file of tokens."""

    path: str
    offset: int  # In bytes.
    tokens: int
    dtype: str
    inode: int  # So that a file that was replaced is mapped anew.
    digest: str = ""  # Of all its tokens, if that was taken when they were made.
    masked: bool = False  # Whether it holds whole samples, whose tokens have flags.

    @property
    def layout(self) -> np.dtype[Any]:
        """How one token is stored."""
        return layout_of(self.dtype, self.masked)

    def _stored(self, first: int, count: int) -> NDArray[Any]:
        start, size = self.offset + first * self.layout.itemsize, count * self.layout.itemsize
        return np.frombuffer(_mapping(self)[start : start + size], self.layout)

    def flags(self, first: int, count: int) -> NDArray[np.uint8]:
        """The flags of that many of its tokens, if it is masked."""
        return self._stored(first, count)["flags"]

    def read(self, first: int, count: int) -> NDArray[np.int64]:
        """That many of its tokens, from position `first`."""
        stored = self._stored(first, count)
        return (stored["token"] if self.masked else stored).astype(np.int64)


@functools.lru_cache(maxsize=64)  # Each keeps a descriptor.
def _mapping(shard: Shard) -> mmap.mmap:
    with open(shard.path, "rb") as file:
        size = shard.offset + shard.tokens * shard.layout.itemsize
        mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)  # Reading ahead would only evict what is wanted.
    return mapping


def digest_from(file: IO[bytes], offset: int) -> bytes:
    """A digest of the rest of the file."""
    file.seek(offset)
    digest = hashlib.sha256()
    while block := file.read(1 << 20):
        digest.update(block)
    return digest.digest()


def digest_path(shard: Path) -> Path:
    """Where `viceroy prepare` keeps it. A hidden file is never taken for data."""
    return shard.with_name(f".{shard.name}.sha256")


def digest_of(shard: Shard, may_read: bool) -> str:
    """The digest of all of a shard's tokens. Empty if it is not known."""
    if shard.digest:
        return shard.digest
    if may_read:
        with open(shard.path, "rb") as file:
            return digest_from(file, shard.offset).hex()
    try:
        return digest_path(Path(shard.path)).read_text(errors="replace")
    except OSError:
        return ""


def is_shard(path: str) -> bool:
    """Whether the file's name says that it holds ready tokens."""
    return Path(path).suffix.lower() in (".npy", ".bin", ".idx")


def open_all(paths: Sequence[str], vocabulary: int) -> list[Shard]:
    """Opens the shards, and reads only their headers. Either file of a pair stands for both."""
    shards: dict[str, Shard] = {}
    for path in map(Path, paths):
        try:
            shard = _numpy(path) if path.suffix.lower() == ".npy" else _binary(path, vocabulary)
        except OSError as error:
            raise UsageError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
        shards.setdefault(shard.path, shard)
    return [shard for shard in shards.values() if shard.tokens]


def check_alike(shards: Sequence[Shard], what: str) -> None:
    """Raises UsageError unless all are masked or none is."""
    if len({shard.masked for shard in shards}) > 1:
        raise UsageError(
            f"{what} has both plain text and samples with answers; leave one kind out, or give them as"
            " separate files with --mix."
        )


def _checked(path: Path, offset: int, tokens: int, dtype: str, masked: bool = False) -> Shard:
    status, wanted = path.stat(), offset + tokens * layout_of(dtype, masked).itemsize
    if status.st_size != wanted:
        raise UsageError(f"{path} has {status.st_size:,} bytes, and its {tokens:,} tokens take {wanted:,}.")
    return Shard(os.path.abspath(path), offset, tokens, dtype, status.st_ino, masked=masked)


def _numpy(path: Path) -> Shard:
    with path.open("rb") as file:
        try:
            first = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
            shape, by_columns, dtype = read(file)
        except ValueError:
            raise UsageError(f"{path} has no NumPy header, so the width of its tokens is unknown.") from None
        if masked := dtype.names == ("token", "flags") and dtype == layout_of(dtype["token"].str, True):
            dtype = dtype["token"]
        if dtype.kind not in "iu":
            raise UsageError(f"{path} holds {dtype}, and tokens are whole numbers.")
        if by_columns and len(shape) > 1:
            raise UsageError(f"{path} is stored by columns; save numpy.ascontiguousarray of it.")
        return _checked(path, file.tell(), int(np.prod(shape)), dtype.str, masked)


def _binary(path: Path, vocabulary: int) -> Shard:
    index, data = (path.with_suffix(s.upper() if path.suffix.isupper() else s) for s in (".idx", ".bin"))
    if index.exists():
        return _megatron(index, data)
    with data.open("rb") as file:
        head = file.read(1 << 16)
    magic, version, count = struct.unpack_from("<3I", head.ljust(12))
    if dtype := _LLMC_TYPES.get((magic, version)):
        return _checked(data, _LLMC_HEADER_BYTES, count, dtype)
    # Widest first: read too wide, tokens are far outside the vocabulary, and too narrow they gain zeros.
    size, is_text = (
        data.stat().st_size,
        b"\0" not in head and "\ufffd" not in head.decode(errors="replace")[:-1],
    )
    for width in () if is_text else (8, 4, 2) if vocabulary <= 1 << 16 else (8, 4):
        if size % width == 0 and 0 < np.frombuffer(head, f"<u{width}").max() < vocabulary:
            return _checked(data, 0, size // width, f"<u{width}")
    raise UsageError(
        f"{path} is binary data with no {index.name} beside it, and at no width does it hold tokens of a"
        f" vocabulary of {vocabulary:,}; give its --tokenizer, or set shape.vocab_size."
    )


def _megatron(index: Path, data: Path) -> Shard:
    with index.open("rb") as file:
        try:
            magic, version, code, count, _ = _INDEX_HEADER.unpack(file.read(_INDEX_HEADER.size))
            if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _INDEX_TYPES:
                raise UsageError(f"{index} is not a Megatron index of version 1 and whole numbers.")
            if not count:
                return _checked(data, 0, 0, _INDEX_TYPES[code])
            # The sequences' lengths come first, and then their places.
            file.seek(_INDEX_HEADER.size + 4 * (count - 1))
            (length,) = struct.unpack("<i", file.read(4))
            file.seek(_INDEX_HEADER.size + 4 * count + 8 * (count - 1))
            (place,) = struct.unpack("<q", file.read(8))
        except (struct.error, ValueError):
            raise UsageError(f"{index} is cut short.") from None
    return _checked(data, 0, place // np.dtype(_INDEX_TYPES[code]).itemsize + length, _INDEX_TYPES[code])
