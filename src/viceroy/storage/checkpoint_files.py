"""Writes and reads a checkpoint's files, with `torch.distributed.checkpoint`."""

from __future__ import annotations

import contextlib
import enum
import functools
import io
import pickle
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import filesystem, metadata

from viceroy._base import torch_private
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import Location, retried

_SNAPSHOT = "snapshot.bin"
_METADATA = ".metadata"
_MODEL = "model/"
_PIECE_BYTES = 8 << 20

warnings.filterwarnings("ignore", "torch.distributed is disabled, unavailable or uninitialized")


def cause_of(error: BaseException) -> str:
    """One line for an error in writing or reading, with the wrappers of torch taken off."""
    if isinstance(error, dcp.CheckpointException):
        error = next(iter(error.failures.values()))[0]
    # Torch's writer answers a failed write with an assertion of its own.
    while error.__context__ and not isinstance(error, OSError):
        error = error.__context__
    return checkpoint_store.describe(error)


class _Summing(io.RawIOBase):
    """Takes a file's size and CRC as it is written, so that it need not be read back."""

    def __init__(self, file: IO[bytes], on_progress: Callable[[], None]) -> None:
        self._file, self._on_progress = file, on_progress
        self.size = self.checksum = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            self._file.write(piece := view[start : start + _PIECE_BYTES])
            self.checksum = zlib.crc32(piece, self.checksum)
            self._on_progress()
        self.size += len(view)
        return len(view)


class _Files(filesystem.FileSystem):
    """One checkpoint's folder, for torch. A draft is not seen before it is whole, so nothing is renamed."""

    def __init__(self, folder: Location, on_progress: Callable[[], None] = lambda: None) -> None:
        self._folder, self._on_progress = folder, on_progress
        self.written: dict[str, list[int]] = {}

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        name = PurePosixPath(path).name.removesuffix(".tmp")
        if "r" in mode:
            with (self._folder / name).reader() as file:
                yield file
            return
        with (self._folder / name).writer() as file:
            yield (stream := _Summing(file, self._on_progress))
        self.written[name] = [stream.size, stream.checksum]

    def exists(self, path: Any) -> bool:
        return False

    def mkdir(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        pass


class _Copying(dcp.DefaultSavePlanner):
    """Torch asks it for each tensor just before it writes that one."""

    def __init__(self, copy: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._copy = copy

    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Tensor:
        return self._copy(write_item.index.fqn, object)


def write(
    draft: Location,
    tensors: dict[str, Tensor],
    snapshot: bytes,
    commit: dict[str, Any],
    group: dist.ProcessGroup | None,
    on_progress: Callable[[], None],
    is_intact: Callable[[], bool] = lambda: True,
    copy: Callable[[str, Tensor], Tensor] | None = None,
) -> None:
    """All ranks of the group call it. The tensors are on the host, or else `copy` brings them there.

    `copy` is given a name and this rank's part of that tensor, once the one before has been written.
    `is_intact` is asked once the tensors are written, so that it also finds a bit that has flipped meanwhile.
    """
    # Torch holds all of a file's tensors on the host until it has written that file.
    writer = dcp.FileSystemWriter(
        ".", single_file_per_rank=not copy, sync_files=False, per_thread_copy_ahead=0
    )
    writer.fs = files = _Files(draft, on_progress)
    planner = _Copying(copy) if copy else None
    dcp.save(tensors, storage_writer=writer, planner=planner, process_group=group, no_dist=not group)
    own = files.written if is_intact() else None
    parts: list[Any] = [own] * (group.size() if group else 1)
    if group:
        dist.all_gather_object(parts, own, group)
    if None in parts:
        raise ValueError(f"a bit has flipped in the state of rank {parts.index(None)}, or in the copy of it")
    if not group or group.rank() == 0:
        with files.create_stream(_SNAPSHOT, "wb") as file:
            file.write(snapshot)
        written = {name: entry for part in (*parts, files.written) for name, entry in part.items()}
        checkpoint_store.finalize(draft, commit, written, str(torch.__version__))


def _enum_member(kind: object, name: str) -> Any:
    """Stands for `getattr`, by which some Pythons, such as Debian 12's, pickle the member of an enum."""
    if not isinstance(kind, enum.EnumType):
        raise ValueError(f"its {_METADATA} names an attribute that is not among torch's metadata classes")
    return kind[name]


class _MetadataUnpickler(pickle.Unpickler):
    _OTHERS = (("torch", "Size"), *torch_private.CHECKPOINT_GLOBALS)
    # An entry of bytes is not among them, because torch would unpickle those bytes too.
    _CLASSES = (
        "ChunkStorageMetadata", "Metadata", "MetadataIndex", "StorageMeta", "TensorProperties",
        "TensorStorageMetadata",
    )  # fmt: skip

    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name == "PosixPath":
            return PurePosixPath
        if (module, name) == ("builtins", "getattr"):
            return _enum_member
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if (
            is_dtype
            or (module, name) in self._OTHERS
            or (module == metadata.__name__ and name in self._CLASSES)
        ):
            return super().find_class(module, name)
        raise ValueError(
            f"its {_METADATA} names {module}.{name}, which is not among torch's metadata classes"
        )


def _read_at_once(on_progress: Callable[[], None], file: IO[bytes], offset: int, length: int) -> IO[bytes]:
    """One read for each tensor. Torch would make many small ones, each a request to a remote store."""
    on_progress()
    file.seek(offset)
    return io.BytesIO(file.read(length))


def _release(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]


def _version_advice(checkpoint: Location) -> str:
    """The end of an error about a checkpoint that a newer torch wrote. Empty for any other."""
    theirs = checkpoint_store.torch_version(checkpoint)
    release = ".".join(theirs.split(".")[:2])
    if not theirs or not _release(torch.__version__) < _release(theirs):
        return ""
    return (
        f". Torch {theirs} wrote it, and this is the older {torch.__version__}; use torch {release} or newer"
    )


class _Reader(dcp.FileSystemReader):
    """Runs no code from the checkpoint. Torch loads the tensors themselves with `weights_only`."""

    def __init__(self, checkpoint: Location, on_progress: Callable[[], None] = lambda: None) -> None:
        super().__init__(".")
        torch_private.read_tensors_with(self, functools.partial(_read_at_once, on_progress))
        self.fs = _Files(checkpoint)
        data = retried((checkpoint / _METADATA).read_bytes)
        try:
            self.metadata: metadata.Metadata = _MetadataUnpickler(io.BytesIO(data)).load()
            entries = self.metadata.state_dict_metadata.values()
            if not all(isinstance(entry, metadata.TensorStorageMetadata) for entry in entries):
                raise ValueError("it holds more than tensors")
        except Exception as error:
            raise ValueError(f"{checkpoint} cannot be opened: {error}{_version_advice(checkpoint)}") from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> metadata.Metadata:
        return self.metadata


def read_snapshot(checkpoint: checkpoint_store.Place) -> bytes:
    """The checkpoint's state other than tensors, still encoded."""
    return retried((Location.of(checkpoint) / _SNAPSHOT).read_bytes)


def shapes(checkpoint: checkpoint_store.Place) -> dict[str, torch.Size]:
    """The global shape of each of the checkpoint's tensors."""
    entries: dict[str, Any] = _Reader(Location.of(checkpoint)).metadata.state_dict_metadata
    return {name: entry.size for name, entry in entries.items()}


def load(
    checkpoint: checkpoint_store.Place,
    tensors: dict[str, Tensor],
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Fills the tensors in place, however they are sharded now."""
    checkpoint = Location.of(checkpoint)
    try:
        dcp.load(dict(tensors), storage_reader=_Reader(checkpoint, on_progress), no_dist=True)
    except dcp.CheckpointException as error:
        cause = cause_of(error) + _version_advice(checkpoint)
        raise RuntimeError(f"{checkpoint} does not fit this job: {cause}") from None


def read_model(checkpoint: checkpoint_store.Place) -> dict[str, Tensor]:
    """The model's whole `state_dict`. In DiLoCo, its global weights."""
    if "ranks" in checkpoint_store.verify(checkpoint):
        raise ValueError(f"{checkpoint} is of a run with torchrun's flags, so only --resume can read it")
    entries: dict[str, Any] = _Reader(Location.of(checkpoint)).metadata.state_dict_metadata
    tensors = {
        name: torch.empty(entry.size, dtype=entry.properties.dtype)
        for name, entry in entries.items()
        if name.startswith(_MODEL)
    }
    load(checkpoint, tensors)
    return {name.removeprefix(_MODEL): tensor for name, tensor in tensors.items()}
