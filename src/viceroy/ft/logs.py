"""Keeps the lines of a script's own logs, which it would empty when it runs from its top again.

A log is a text file that the main thread appends to, or has open for writing at a snapshot. The run's events
list them. If a restarted script empties one, a hidden copy is made first, and the restore puts back as much
of that as there was at the snapshot. It imports no torch.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import glob
import io
import os
import shutil
import stat
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping
from typing import IO, Any

from viceroy._base.text import say
from viceroy.ft.group import Group
from viceroy.ft.seat import launcher

_KEY = "viceroy/log/"
_MOST_CLOSED = 64  # Each takes a `stat` at each snapshot.


def _copy_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.viceroy-kept")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _say_lost(path: str, error: OSError) -> None:
    say(f"the lines that {path} had before the restart are lost: {error}")


def _set_aside(path: str) -> None:
    """The first copy counts, since another rank or an earlier restart may have emptied the file since."""
    copy = _copy_of(path)
    if os.path.exists(copy) or not os.path.isfile(path):
        return
    draft = f"{copy}.{uuid.uuid4().hex[:8]}"
    try:
        shutil.copy(path, draft)
        try:
            os.link(draft, copy)
        except OSError:  # It exists, or the file system has no links.
            if not os.path.exists(copy):
                os.rename(draft, copy)
    except OSError as error:
        _say_lost(path, error)
    finally:
        _remove(draft)


def _put_back(path: str, size: int) -> bool:
    """In place, as the script may have it open. Any number of ranks may do so at once."""
    if not os.path.exists(copy := _copy_of(path)):
        return False
    try:
        with open(copy, "rb") as source, open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as log:
            while block := source.read(min(size - source.tell(), 1 << 20)):
                log.write(block)
            log.truncate()
    except OSError as error:
        _say_lost(path, error)
    return True


class _Open:
    """Takes the place of `open`. A function would become a method in a class that holds it."""

    def __init__(self, logs: Logs) -> None:
        self._logs, self._open = logs, io.open
        functools.update_wrapper(self, io.open)
        self.__module__ = "builtins"

    def __call__(self, file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        opening = functools.partial(self._open, file, mode, *arguments, **options)
        writes_text = isinstance(mode, str) and "b" not in mode and ("w" in mode or "a" in mode)
        if writes_text and isinstance(file, str | bytes | os.PathLike) and not options.get("opener"):
            return self._logs.open(os.path.abspath(os.fsdecode(file)), "a" in mode, opening)
        return opening()

    def __reduce__(self) -> str:
        return "open"


class Logs:
    """One rank's. Make it before the script begins."""

    def __init__(self, group: Group) -> None:
        self._group, self._pid = group, os.getpid()
        keys = (key.partition("/")[2] for key in group.earlier_keys)
        self._earlier = {key.removeprefix(_KEY) for key in keys if key.startswith(_KEY)}
        """Those of all ranks' earlier processes, until they are put back."""
        self._files: weakref.WeakKeyDictionary[IO[Any], str] = weakref.WeakKeyDictionary()
        self._recent: dict[str, None] = {}
        builtins.open = io.open = _Open(self)

    @property
    def unsettled(self) -> bool:
        """Whether earlier processes' files have yet to be put back or dropped, on all ranks alike."""
        return bool(self._earlier)

    def open(self, path: str, appends: bool, opening: Callable[[], IO[Any]]) -> IO[Any]:
        """Returns the file from `opening`."""
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return opening()
        if not appends and path in self._earlier:
            _set_aside(path)
        file = opening()
        is_named = path.isprintable() and not path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
        if is_named and stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            self._files[file] = path
            if appends:
                self._note(path)
        return file

    def _note(self, path: str) -> None:
        self._recent.pop(path, None)
        self._recent[path] = None
        if len(self._recent) > _MOST_CLOSED:
            del self._recent[next(iter(self._recent))]

    def _flush(self) -> dict[IO[Any], str]:
        """Returns those that are open."""
        found = {}
        for file, path in list(self._files.items()):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
                found[file] = path
        return found

    def sizes(self) -> dict[str, int]:
        """For a snapshot. It flushes them, or a kill would lose their buffers."""
        sizes, group, paths = {}, self._group, list(self._flush().values())
        for path in {*paths, *self._recent}:
            with contextlib.suppress(OSError):
                sizes[path] = os.stat(path).st_size
        for path in paths:
            self._note(path)
        for path in sizes:
            if (key := f"{group.seat.rank}/{_KEY}{path}") not in group.remembered:
                _remove(_copy_of(path))  # It would be another run's.
                group.remembered[key] = True
                launcher.on_event({"event": "remembered", "key": key, "value": True})
        return sizes

    def put_back(self, sizes: Mapping[str, int], gather: Callable[[Any], list[Any]]) -> None:
        """On all ranks, where the snapshot with these `sizes` was taken."""
        files, of_ranks = self._flush(), gather(dict(sizes))
        for path in self._earlier.intersection(set().union(*of_ranks)):
            if _put_back(path, max(each.get(path, 0) for each in of_ranks)):
                self._note(path)
                for file in (file for file in files if files[file] == path):
                    file.seek(0, os.SEEK_END)
        gather(None)
        self.drop_copies()

    def drop_copies(self) -> None:
        """From now on, what the script empties stays empty."""
        while self._earlier:
            for path in glob.glob(f"{glob.escape(_copy_of(self._earlier.pop()))}*"):  # With killed drafts.
                _remove(path)
