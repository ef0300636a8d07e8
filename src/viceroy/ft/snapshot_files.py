"""Keeps snapshots' memory files open while no trainer does. It imports no torch, and touches no bytes.

A file lasts as long as any process has it open. So it survives the death of its trainer or of the holder, and
it is gone when the run's processes are.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from dataclasses import dataclass

from viceroy import _core
from viceroy._base import linux, local_sockets

_ANSWER_SECONDS = 10.0
_RETRY_SECONDS = 0.2
_MESSAGE_BYTES = 1024


@dataclass(frozen=True)
class SnapshotHost:
    """What a launcher tells a rank about its host."""

    holder: str
    """The name of the holder's socket. No other host of the run has the same."""
    trainers: int
    """How many ranks keep their snapshots on this host."""
    hosts: int
    """How many hosts the rank's group has."""


def _close(files: list[int]) -> None:
    for file in files:
        os.close(file)


def _bytes_in(files: list[int]) -> int:
    return sum(512 * os.fstat(file).st_blocks for file in files)


class Holder:
    """Serves this user's processes on its host, on threads of its own, until the process ends."""

    def __init__(self, name: str) -> None:
        self._files: dict[tuple[int, int], list[int]] = {}  # By group and rank.
        self._lock = threading.Lock()
        self._listener = local_sockets.listen(name)
        threading.Thread(target=self._accept, name="holder", daemon=True).start()

    def keep_only(self, ranks: set[tuple[int, int]]) -> None:
        """Lets go of the files of all other groups and ranks, which have moved or have left the run."""
        with self._lock:
            for key in self._files.keys() - ranks:
                _close(self._files.pop(key))

    def _accept(self) -> None:
        while True:
            link, _ = self._listener.accept()
            threading.Thread(target=self._serve, args=[link], name="holder", daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError, ValueError):  # The trainer has died.
            if not local_sockets.is_own(link):
                return
            message, offered, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, _core.SNAPSHOT_FILES)
            group, rank, in_use = json.loads(message)
            with self._lock:
                if in_use or (group, rank) not in self._files:
                    offered, self._files[group, rank] = self._files.get((group, rank), []), offered
                _close(offered)
                total = sum(map(_bytes_in, self._files.values()))
                socket.send_fds(link, [str(total).encode()], self._files[group, rank])
            link.recv(1)  # The link stays open, so that the trainer notices if this process dies.


class HeldFiles:
    """A rank's files: those that the holder has kept for it, or else new ones.

    If the holder dies, its successor is given them.
    """

    def __init__(self, holder: str, group: int, rank: int) -> None:
        self._holder, self._key = holder, [group, rank]
        self.files = [linux.memfd_create("viceroy-snapshot") for _ in range(_core.SNAPSHOT_FILES)]
        self.bytes_on_host = 0
        """What all ranks' files took on this host when this was made."""
        self._closed = threading.Event()
        self._link: socket.socket | None = None
        # A holder that does not listen yet has kept nothing.
        with contextlib.suppress(OSError):
            self._link, kept, self.bytes_on_host = self._offer(in_use=False)
            _close(self.files)
            self.files = kept
        self.empty = not _bytes_in(self.files)
        threading.Thread(target=self._follow_holder, name="snapshot-files", daemon=True).start()

    def _offer(self, in_use: bool) -> tuple[socket.socket, list[int], int]:
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(local_sockets.connect(self._holder, _ANSWER_SECONDS))
            socket.send_fds(link, [json.dumps([*self._key, in_use]).encode()], self.files)
            total, kept, _, _ = socket.recv_fds(link, _MESSAGE_BYTES, len(self.files))
            for file in kept:
                os.set_inheritable(file, False)
            if len(kept) < len(self.files):
                _close(kept)
                raise ConnectionError("the holder of the snapshots has ended")
            stack.pop_all()
        return link, kept, int(total)

    def _follow_holder(self) -> None:
        while True:
            if self._link:
                with self._link as link, contextlib.suppress(OSError):
                    link.settimeout(None)
                    if not self._closed.is_set():
                        link.recv(1)
                self._link = None
            if self._closed.wait(_RETRY_SECONDS):
                return _close(self.files)
            with contextlib.suppress(OSError):
                self._link, kept, _ = self._offer(in_use=True)
                _close(kept)

    def close(self) -> None:
        """The holder keeps the files."""
        self._closed.set()
        if link := self._link:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
