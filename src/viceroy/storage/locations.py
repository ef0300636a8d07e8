"""Where checkpoints lie: a folder of this machine, an fsspec URL, or a store that the launcher provides."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol, TypeVar

from viceroy._base.extras import install_command

T = TypeVar("T")

_RETRY_PAUSES = 0.25, 0.5, 1.0, 2.0, 4.0  # Seconds.
_URL = re.compile(r"[A-Za-z][\w+.-]*(://|::)")


class Store(Protocol):
    """The few operations that checkpoints need of a file system."""

    atomic: bool
    """Whether a folder is moved in one step. If not, one that lacks its last file is not there yet."""

    def names(self, path: str) -> list[str]:
        """The names in a folder. Empty if there is no such folder."""

    def reader(self, path: str) -> IO[bytes]:
        """Opens a file for reading."""

    def writer(self, path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Makes the folders. The file is on the disk when the block ends."""

    def move(self, source: str, target: str, last: str) -> None:
        """Moves a folder. Its file `last` arrives after all others."""

    def remove(self, path: str, first: str) -> None:
        """Removes a folder, which may be missing. Its file `first` goes before all others."""

    def size(self, path: str) -> int:
        """The bytes in a folder's files."""

    def free(self, path: str) -> int | None:
        """The bytes that can still be written at that path. None if the store does not say."""


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore:
    """A file system of this machine."""

    atomic = True

    def names(self, path: str) -> list[str]:
        """The names in a folder. Empty if there is no such folder."""
        try:
            return os.listdir(path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def reader(self, path: str) -> IO[bytes]:
        """Opens a file for reading."""
        return open(path, "rb")

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file for writing, which is on the disk when the block ends."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            yield file
        _sync(Path(path))

    def move(self, source: str, target: str, last: str) -> None:
        """Renames a folder in one step, and makes that durable."""
        _sync(Path(source))
        Path(target).parent.mkdir(exist_ok=True)
        os.rename(source, target)
        _sync(Path(target).parent)

    def remove(self, path: str, first: str) -> None:
        """Removes a folder, which may be missing."""
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path)

    def size(self, path: str) -> int:
        """The bytes in a folder's files."""
        return sum(os.path.getsize(os.path.join(path, name)) for name in self.names(path))

    def free(self, path: str) -> int | None:
        """The free bytes of the disk that has this path, or would have it."""
        return shutil.disk_usage(next(p for p in (Path(path), *Path(path).parents) if p.exists())).free


class UrlStore:
    """A file system that fsspec reaches, such as S3."""

    atomic = False

    def __init__(self, url: str) -> None:
        from fsspec.core import url_to_fs

        try:
            self._files: Any = url_to_fs(url)[0]
        except ImportError as error:
            cure = f": {install_command('s3')}" if url.startswith("s3") else ""
            raise ImportError(f"{error}{cure}") from None

    def _find(self, path: str) -> dict[str, Any]:
        self._files.invalidate_cache()  # Other processes write there too.
        found: dict[str, Any] = self._files.find(path, detail=True)
        return found

    def _inside(self, path: str) -> list[str]:
        start = len(self._files._strip_protocol(path).rstrip("/")) + 1
        return [name[start:] for name in self._find(path)]

    def names(self, path: str) -> list[str]:
        """The names in a folder, as the store has them now."""
        return list({name.partition("/")[0] for name in self._inside(path) if name})

    def reader(self, path: str) -> IO[bytes]:
        """Opens a file for reading, with no cache."""
        self._files.invalidate_cache()
        file: IO[bytes] = self._files.open(path, "rb", cache_type="none")  # Callers read in large pieces.
        return file

    @contextlib.contextmanager
    def writer(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file for writing, which others see when the block ends."""
        if not self._has_buckets():  # There it would try to make the bucket.
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)
        with self._files.open(path, "wb") as file:
            yield file

    def _has_buckets(self) -> bool:
        return hasattr(self._files, "split_path")

    def move(self, source: str, target: str, last: str) -> None:
        """Moves a folder file by file, with `last` after all others."""
        names = sorted(self._inside(source), key=lambda name: name == last)
        if last not in names:
            raise FileNotFoundError(f"{source} has no {last}")
        if not self._has_buckets():
            self._files.makedirs(target, exist_ok=True)
        for name in names:
            self._files.cp_file(f"{source}/{name}", f"{target}/{name}")
        self.remove(source, last)

    def remove(self, path: str, first: str) -> None:
        """Removes a folder file by file, with `first` before all others."""
        for name in sorted(self._inside(path), key=lambda name: name != first):
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(f"{path}/{name}")
        if not self._has_buckets():
            with contextlib.suppress(OSError):
                self._files.rmdir(path)

    def size(self, path: str) -> int:
        """The bytes in a folder's files."""
        return sum(entry["size"] for entry in self._find(path).values())

    def free(self, path: str) -> int | None:
        """None, since such a store does not say."""
        return None

    def abort_uploads(self, path: str, abandoned: Callable[[str], bool]) -> None:
        """S3 keeps, unseen, the parts that a killed writer has sent. `abandoned` gets a draft's name."""
        if "s3" not in self._files.protocol:
            return
        bucket, prefix, _ = self._files.split_path(path)
        listing = self._files.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
        for upload in listing.get("Uploads", []):
            if abandoned(upload["Key"][len(prefix) + 1 :].partition("/")[0]):
                self._files.call_s3(
                    "abort_multipart_upload", Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"]
                )


provided: dict[str, Store] = {}
"""By the scheme of their URLs."""


def is_url(text: str) -> bool:
    """Whether the text names a place in a store that fsspec reaches, and not a path."""
    return bool(_URL.match(text))


@dataclass(frozen=True)
class Location:
    """A file or a folder in any store."""

    text: str

    @staticmethod
    def of(place: Location | str | os.PathLike[str]) -> Location:
        """The location of a path, which is made absolute, or of a URL."""
        if isinstance(place, Location):
            return place
        text = os.fspath(place).removeprefix("file://")
        return Location(text.rstrip("/") if is_url(text) else str(Path(text).absolute()))

    @property
    def store(self) -> Store:
        """The store that it is in."""
        if not is_url(self.text):
            return LocalStore()
        return provided.get(self.text.partition(":")[0]) or UrlStore(self.text)

    @property
    def name(self) -> str:
        """The last part of its path."""
        return self.text.rpartition("/")[2]

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.text}/{name}")

    def names(self) -> list[str]:
        """The names in this folder. Empty if it is missing."""
        return self.store.names(self.text)

    def reader(self) -> IO[bytes]:
        """Opens this file for reading."""
        return self.store.reader(self.text)

    def writer(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Opens this file for writing, and makes its folders."""
        return self.store.writer(self.text)

    def read_bytes(self) -> bytes:
        """This file's contents."""
        with self.reader() as file:
            return file.read()

    def write_bytes(self, data: bytes) -> None:
        """Replaces this file's contents."""
        with self.writer() as file:
            file.write(data)


def retried(act: Callable[[], T]) -> T:
    """Calls the function until it succeeds, for up to 8 s.

    Each store's library has errors of its own, so only a few kinds count as final.
    """
    for pause in _RETRY_PAUSES:
        try:
            return act()
        except (FileNotFoundError, ImportError, ValueError, KeyError, TypeError):
            raise
        except Exception:
            time.sleep(pause)
    return act()
