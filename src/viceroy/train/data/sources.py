"""Which files `--data` finds, and in what order."""

import fnmatch
import glob
import os
import stat
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from viceroy._base import urls
from viceroy._base.usage import UsageError

_CLUTTER = (".*", "*~", "__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini", "_SUCCESS")
_NOT_LIBRARY = ("*-packages", "test", "tests", "idle_test", "config-*")
_GENERATED = ("encodings", "pydoc_data", "_sysconfigdata*", "entities.py", "stringprep.py", "_casefix.py")


@dataclass(frozen=True)
class Source:
    """One file of `--data`."""

    path: str
    status: os.stat_result
    named: bool  # By itself, not found in a folder or by a glob, so it is a mistake if it has no text.
    shown: str = ""  # Where it came from, if it is a download.

    @property
    def name(self) -> str:
        """What the user knows it as."""
        return self.shown or self.path

    @property
    def identity(self) -> tuple[int, int]:
        """What two names of one file have in common."""
        return self.status.st_dev, self.status.st_ino

    @property
    def fingerprint(self) -> tuple[str, int, int, int, int]:
        """What changes whenever the file does."""
        # Tools can put a modification time back, but not a change time.
        times = self.status.st_mtime_ns, self.status.st_ctime_ns
        return os.path.abspath(self.path), self.status.st_ino, self.status.st_size, *times


@dataclass(frozen=True)
class Match:
    """What one path of `--data` finds."""

    pattern: str
    root: Path  # The folder that the user typed.
    is_glob: bool
    files: list[Source]
    roles: dict[PurePath, str] = field(default_factory=dict)  # What each file is for, if that is known.
    notes: list[str] = field(default_factory=list)  # Lines for the user.


def describe(patterns: Sequence[str]) -> str:
    """The subject of a sentence about the data that these patterns find."""
    return urls.public(patterns[0]) if len(patterns) == 1 else "The data"


def standard_library() -> list[Source]:
    """Python's own source files, which are the default data."""
    root = sysconfig.get_path("stdlib")
    files = _walk(root, lambda path: _matches(path, _CLUTTER + _NOT_LIBRARY + _GENERATED), set())
    sources = [Source(path, _stat(path), named=False) for path in files if path.endswith(".py")]
    if not sources:
        raise UsageError(f"This Python has no source files in {root} to train on; give --data.")
    return sources


def find(patterns: Sequence[str], ours: Iterable[Path]) -> list[Match]:
    """What each pattern finds. Folders and globs are sorted, and leave out the folders `ours`."""
    excluded = {os.path.realpath(folder) for folder in ours}

    def is_ours(folder: str) -> bool:
        return os.path.realpath(folder) in excluded or _holds_a_run(folder)

    def skip(path: str) -> bool:
        return is_clutter(path) or (os.path.isdir(path) and is_ours(path))

    def expand(pattern: str) -> Iterator[str]:
        for match in sorted(glob.glob(pattern, recursive=True), key=Path):
            # Only what the wildcards chose may be left out: the user typed the rest.
            chosen = [Path(match), *Path(match).parents][: len(Path(match).parts) - _typed_parts(pattern)]
            if not any(is_ours(str(part)) or (part.name[:1] != "." and skip(str(part))) for part in chosen):
                yield from _walk(match, skip, set())

    matches = []
    for pattern in map(os.path.expanduser, patterns):
        named, is_glob, root = False, False, Path(pattern)
        if not os.path.lexists(pattern) and os.path.isfile(f"{pattern}.idx"):
            pattern += ".idx"  # Megatron's users name the prefix.
        if _typed_parts(pattern) < len(Path(pattern).parts) and not os.path.lexists(pattern):
            paths, is_glob = list(expand(pattern)), True
            root = Path(*root.parts[: _typed_parts(pattern)])
            if not paths:
                raise UsageError(f"No file matches {pattern}.")
        elif stat.S_ISDIR(mode := _stat(pattern).st_mode):
            paths = list(_walk(pattern, skip, set()))
            if not paths:
                raise UsageError(f"The folder {pattern} holds no files to train on.")
        elif stat.S_ISREG(mode):
            paths, named, root = [pattern], True, root.parent
        else:
            raise UsageError(f"{pattern} is a pipe or a device; save its text to a file and give that.")
        matches.append(Match(pattern, root, is_glob, [Source(path, _stat(path), named) for path in paths]))
    return matches


def _walk(path: str, skip: Callable[[str], bool], seen: set[str]) -> Iterator[str]:
    """The ordinary files at or below `path`. Links are followed, and `seen` ends their loops."""
    mode = _stat(path).st_mode
    if stat.S_ISREG(mode):
        yield path
    elif stat.S_ISDIR(mode) and (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        try:
            names = sorted(os.listdir(path))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        for name in names:
            if not skip(child := os.path.join(path, name)):
                yield from _walk(child, skip, seen)


def _stat(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except FileNotFoundError:
        cause = "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
        raise UsageError(f"{path} {cause}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def is_clutter(name: str) -> bool:
    """Whether a file or folder with that name is never data."""
    return _matches(name, _CLUTTER)


def _matches(path: str, patterns: Iterable[str]) -> bool:
    name = os.path.basename(path)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _typed_parts(pattern: str) -> int:
    """How many parts of the path come before the first wildcard."""
    parts = Path(pattern).parts
    return next((i for i, part in enumerate(parts) if glob.escape(part) != part), len(parts))


def _holds_a_run(folder: str) -> bool:
    events = os.path.join(folder, "events.jsonl")
    if not (os.path.isfile(events) and os.access(events, os.R_OK)):
        return False
    with open(events, "rb") as file:
        return b'"run_started"' in file.readline(1 << 16)
