"""The user's Python files, as they were when a run was launched."""

import collections
import contextlib
import itertools
import os
import pickle
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any, Self, SupportsIndex

from viceroy.actor.source import is_users

_MOST_BYTES = 16 << 20
_MOST_FOLDERS, _MOST_ENTRIES = 5_000, 200_000  # The working directory may hold a dataset.
_MOST_IN_A_FOLDER = 10_000
_PROJECT_SIGNS = ".git", "pyproject.toml", "setup.py"
_FOREIGN_SIGNS = {"pyvenv.cfg", "conda-meta", "events.jsonl"}  # Of an environment, or of a run.
_SUFFIXES = (".py", *EXTENSION_SUFFIXES)


def _roots(arguments: list[str]) -> list[str]:
    """Where the script may import from. Many put their project's top folder on `sys.path` themselves."""
    home = Path(os.path.abspath("." if arguments[0] == "-m" else arguments[0]))
    home = home if home.is_dir() else home.parent
    projects = (
        folder for folder in (home, *home.parents) if any(os.path.exists(folder / s) for s in _PROJECT_SIGNS)
    )
    folders = [str(home), ".", *sys.path, *map(str, itertools.islice(projects, 1))]
    return list(dict.fromkeys(map(os.path.abspath, folders)))


def _modules(roots: list[str]) -> Iterator[str]:
    """The roots' own come first, and then those in folders that lie beside code."""
    likely, unlikely = collections.deque(roots), collections.deque[str]()
    seen, entries = set[str](), 0
    while (likely or unlikely) and len(seen) < _MOST_FOLDERS and entries < _MOST_ENTRIES:
        folder = (likely or unlikely).popleft()
        if folder in seen or not is_users(folder + os.sep):
            continue
        seen.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            found = list(itertools.islice(listing, _MOST_IN_A_FOLDER))
            entries += len(found)
            if folder not in roots and any(entry.name in _FOREIGN_SIGNS for entry in found):
                continue
            found = [entry for entry in found if not entry.name.startswith((".", "__pycache__"))]
            files = sorted(
                entry.path for entry in found if entry.name.endswith(_SUFFIXES) and entry.is_file()
            )
            inner = sorted(entry.path for entry in found if entry.is_dir(follow_symlinks=False))
            (likely if files or folder in roots else unlikely).extend(inner)
            yield from files


@dataclass(frozen=True)
class Sources:
    """It travels with the workload, so every supervisor and every manager of the run has it."""

    time_ns: int
    directory: str
    texts: dict[str, tuple[int, int]]  # By absolute path: where each lies, compressed, in `packed`.
    times: dict[
        str, int
    ]  # Of the modules whose contents are not kept: compiled ones, and any past the limit.
    folders: frozenset[str]  # Those with one of `texts` somewhere in them.
    packed: bytes | memoryview

    @classmethod
    def read(cls, arguments: list[str]) -> Self:
        """For `[path, ...]` or `["-m", module, ...]`."""
        began, room, texts, times = time.time_ns(), _MOST_BYTES, {}, {}
        packed = bytearray()
        script = [] if arguments[0] == "-m" else [os.path.abspath(arguments[0])]
        for path in dict.fromkeys([*script, *_modules(_roots(arguments))]):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if status.st_size > room or path.endswith(tuple(EXTENSION_SUFFIXES)):
                    times[path] = status.st_mtime_ns
                else:
                    start = len(packed)
                    packed += zlib.compress(Path(path).read_bytes(), 1)
                    texts[path] = start, len(packed)
                    room -= status.st_size
        holders = set(map(os.path.dirname, texts))
        folders = holders.union(*(map(str, Path(folder).parents) for folder in holders))
        return cls(began, os.getcwd(), texts, times, frozenset(folders), bytes(packed))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """As one buffer, which a restarted trainer maps and does not copy."""
        packed = pickle.PickleBuffer(self.packed) if int(protocol) >= 5 else bytes(self.packed)
        return Sources, (self.time_ns, self.directory, self.texts, self.times, self.folders, packed)

    def text(self, path: str) -> bytes | None:
        """The contents of that file at the launch, if they were kept."""
        return zlib.decompress(self.packed[slice(*self.texts[path])]) if path in self.texts else None
