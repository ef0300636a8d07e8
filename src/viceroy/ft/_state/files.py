"""Opens a file again that a script has opened during training, as it may a log at its first step.

TensorBoard's `SummaryWriter` counts as a file, and goes on in its folder.
"""

from __future__ import annotations

import hashlib
import io
import os
import stat
import weakref
from typing import Any, NamedTuple

from viceroy.ft.seat import launcher

_KINDS = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
_BOARD = "torch.utils.tensorboard.writer.SummaryWriter"

_reopened: weakref.WeakSet[Any] = weakref.WeakSet()


class _OpenFile(NamedTuple):
    path: str
    mode: str
    buffering: int
    encoding: str | None
    errors: str | None
    position: int
    size: int


def _path_of(file: Any) -> str | None:
    """None unless it is open, and a plain file that has a name. `gzip.open` returns a TextIOWrapper too."""
    try:
        raw = file.buffer if type(file) is io.TextIOWrapper else file
        raw = getattr(raw, "raw", raw) if type(raw) in _KINDS else None
        if type(raw) is not io.FileIO or type(raw.name) is int or raw.fileno() <= 2:
            return None
        found = os.fstat(raw.fileno())
        is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink
        return os.readlink(f"/proc/self/fd/{raw.fileno()}") if is_plain else None
    except (OSError, ValueError):
        return None


def _is_the_runs(path: str, mode: str, add: bool = False) -> bool:
    """The run's log lists its files. Or else a stranger's checkpoint could have any file overwritten."""
    if not (group := launcher.group):
        return True
    key = f"{group.seat.rank}/viceroy/file/{hashlib.sha256(os.fsencode(f'{mode} {path}')).hexdigest()}"
    if add and key not in group.remembered:
        group.remembered[key] = True
        launcher.on_event({"event": "remembered", "key": key, "value": True})
    return key in group.remembered


def state_of(file: Any) -> tuple[Any, ...] | None:
    """Plain data for `reopen`, if that can make it. It flushes the file, or a kill would lose its buffer."""
    if f"{type(file).__module__}.{type(file).__qualname__}" == _BOARD:
        folder = os.fspath(file.log_dir)
        folder = folder if "://" in folder else os.path.abspath(folder)
        _is_the_runs(folder, _BOARD, add=True)
        return folder, _BOARD, file.max_queue, file.flush_secs, file.filename_suffix
    if type(file) not in _KINDS or not (path := _path_of(file)):
        return None
    try:
        position = file.tell()  # It refuses while a loop reads the lines, but no longer after a flush.
        if file.writable():
            file.flush()
        size = os.fstat(file.fileno()).st_size
    except (OSError, ValueError):
        return None
    if not (mode := getattr(file, "mode", None)):  # The script has wrapped it, and not `open`.
        return None
    _is_the_runs(path, mode, add=True)
    if type(file) is not io.TextIOWrapper:
        return path, mode, 0 if type(file) is io.FileIO else -1, None, None, position, size
    return path, mode, 1 if file.line_buffering else -1, file.encoding, file.errors, position, size


def _keeping_contents(path: str, flags: int) -> int:
    return os.open(path, flags & ~(os.O_TRUNC | os.O_EXCL), 0o666)


def _open_board(folder: str, _: str, queue: int, seconds: int, suffix: str) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(folder, max_queue=queue, flush_secs=seconds, filename_suffix=suffix)


def reopen(state: tuple[Any, ...]) -> Any:
    """At the position that it had. None if it cannot be opened."""
    if not _is_the_runs(*state[:2]):
        return None
    try:
        if state[1] == _BOARD:
            return _open_board(*state)
        was = _OpenFile(*state)
        file = open(was.path, was.mode, was.buffering, was.encoding, was.errors, opener=_keeping_contents)  # noqa: SIM115
    except OSError:
        return None
    _reopened.add(file)
    go_back(file, state)
    return file


def go_back(file: Any, state: tuple[Any, ...]) -> None:
    """If `reopen` has made it from that state, moves it to the position that it had.

    One that the script has opened stays where it is, since a loader may have to read it from there again.
    """
    if state[1] == _BOARD:
        return
    was, now = _OpenFile(*state), state_of(file)
    if not now or file not in _reopened or now[:2] != was[:2] or "a" in was.mode:  # Others may append too.
        return
    if file.writable() and _OpenFile(*now).size < was.size:  # Its end was lost with a host.
        file.seek(0, os.SEEK_END)
        return
    file.seek(was.position)
    if was.mode[0] in "wx" and 0 < was.position == was.size:  # The repeated steps write the rest again.
        file.truncate()
