"""Processes and logs that outlive the client that started them."""

from __future__ import annotations

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import socket
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from viceroy._base import linux

from ._file_format import stored

MARK = "viceroy-worker "  # Starts a line of JSON for the client, among a worker's other output.
_NEWS = re.compile(rb"%b(\{.*\})|^srun: error: (.*: tasks? .*)" % MARK.encode())
_LONGEST_LINE = 1 << 16
_RLIMIT_LOCKS, _FREE = 10, 1 << 40  # As in core/host/strays.cpp.


def set_free(pid: int) -> None:
    """Lets a process that an actor has started outlive the actor's proc."""
    with contextlib.suppress(OSError):
        mark, most = resource.prlimit(pid, _RLIMIT_LOCKS)
        if mark > _FREE:
            resource.prlimit(pid, _RLIMIT_LOCKS, (_FREE, most))


def _birth(pid: int) -> str | None:
    """What tells a live process from a later one that has its pid."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19] + Path("/proc/sys/kernel/random/boot_id").read_text()


@stored("Process")
@dataclass(frozen=True)
class Process:
    """A process that another client can find again, and never confuses with a later one of the same pid."""

    pid: int
    birth: str | None
    machine: str

    @staticmethod
    def of(pid: int) -> Process:
        """The process that has this pid now, on this machine."""
        return Process(pid, _birth(pid), socket.gethostname())

    @staticmethod
    def start(
        command: Sequence[str], output: Path, input: bytes | int = b"", env: Mapping[str, str] | None = None
    ) -> Process:
        """Starts a command in a session of its own. `input` is what it reads, or a descriptor."""
        with open(linux.memfd_create("input"), "w+b", buffering=0) as text:
            if isinstance(input, bytes):
                os.pwrite(text.fileno(), input, 0)
            actions: Any = [
                (os.POSIX_SPAWN_DUP2, text.fileno() if isinstance(input, bytes) else input, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.fspath(output), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ]

            def spawn(*arguments: str, setsid: bool) -> int:
                return os.posix_spawnp(
                    arguments[0],
                    arguments,
                    os.environ if env is None else env,
                    file_actions=actions,
                    setsid=setsid,
                    setsigdef=(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE),
                )

            try:
                try:
                    pid = spawn(*command, setsid=True)
                except NotImplementedError:  # A Python built against an old C library, as conda's is.
                    pid = spawn(shutil.which("setsid", path=os.defpath) or "setsid", *command, setsid=False)
            except OSError as error:
                raise RuntimeError(f"cannot run {command[0]}: {error.strerror}") from None
        set_free(pid)
        return Process.of(pid)

    @property
    def is_here(self) -> bool:
        """Whether it was started on this machine."""
        return self.machine == socket.gethostname()

    def alive(self) -> bool:
        """Whether it still runs. Raises RuntimeError on any other machine than its own."""
        if not self.is_here:
            raise RuntimeError(f"this job's processes are on {self.machine}, and must be managed from there")
        if self.birth is not None and _birth(self.pid) == self.birth:
            return True
        if _birth(self.pid) is None:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.pid, os.WNOHANG)
        return False


def end(processes: Iterable[Process], grace: float = 1.0) -> None:
    """Sends SIGTERM, and after `grace` seconds SIGKILL."""
    left = list(processes)
    for number in (signal.SIGTERM, signal.SIGKILL):
        for process in left:
            with contextlib.suppress(ProcessLookupError):
                if process.alive():
                    os.kill(process.pid, number)
        deadline = time.monotonic() + grace
        while (left := [process for process in left if process.alive()]) and time.monotonic() < deadline:
            time.sleep(0.01)


@stored("Log")
class Log:
    """A file of workers' output, read as it grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._news: list[dict[str, Any]] = []
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(Log(state["path"])))  # It reads the file again from the start.

    def news(self, key: str) -> list[dict[str, Any]]:
        """The announcements with this key, since the job last began."""
        with self._lock, contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline(_LONGEST_LINE)).endswith(b"\n") or len(line) == _LONGEST_LINE:
                self._offset += len(line)
                with contextlib.suppress(ValueError):
                    if found := _NEWS.search(line):
                        item = json.loads(found[1]) if found[1] else {"failed": found[2].decode()}
                        self._news = [item] if "began" in item else [*self._news, item]
        return [item for item in self._news if key in item]

    def tail(self) -> str:
        """The last few lines and the file's name, for the end of an error message."""
        try:
            with self.path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
                lines = file.read().decode(errors="replace").splitlines()
        except OSError:
            return f"it wrote no {self.path}"
        said = " | ".join([line.strip() for line in lines if line.strip() and MARK not in line][-5:])
        return f"{said or 'it said nothing'} (see {self.path})"
