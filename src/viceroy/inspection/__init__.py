"""Looks into a running program, across its hosts, from another process of the same user on its machine."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from viceroy._base import local_sockets

from . import journal

__all__ = ["Inspector", "Unavailable", "serve", "trace"]

_SECONDS = 6.0
_WRITING_SECONDS = 120.0


class Unavailable(Exception):
    """No program answers for that folder."""

    def __init__(self, message: str, absent: bool = False) -> None:
        super().__init__(message)
        self.absent = absent  # Otherwise there is one, which may answer later.


def serve(folder: str | Path) -> None:
    """Lets an `Inspector` of `folder` see this program. Procs spawned from now on log to `folder/logs`."""
    from . import _server

    _server.start(local_sockets.name_for("inspect", folder), journal.home(Path(folder)))


def trace(path: str | Path) -> contextlib.AbstractContextManager[object]:
    """Records the calls and spans of every proc, for the length of a block, in a file for Perfetto."""
    from viceroy.actor.tracing import await_own_procs

    from ._recorder import recording

    await_own_procs()
    return recording(Path(path))


class Inspector:
    """Each method returns within a few seconds, whatever state the procs are in, or raises `Unavailable`."""

    def __init__(self, folder: str | Path) -> None:
        self._folder = Path(folder)

    def tree(self) -> list[dict[str, Any]]:
        """Hosts, procs and actors, each after its parent."""
        return self._ask("tree")

    def stacks(self, name: str = "", rank: int | None = None) -> list[dict[str, Any]]:
        """The procs' Python stacks, with those that are alike in one group, and the smallest group first."""
        return self._ask("stacks", name, rank)

    def logs(
        self, name: str = "", rank: int | None = None, text: str = "", limit: int = 500
    ) -> list[dict[str, Any]]:
        """The last lines that have `text`, from procs that have `name` in theirs. The newest is last."""
        wanted = journal.Filter(name, rank, text)
        lines = journal.Follower(self._folder, wanted).read(limit)
        try:
            lines += self._ask("unwritten", name, rank, text, limit)
        except Unavailable:
            if not os.path.isdir(journal.home(self._folder)):
                raise
        return journal.newest(lines, limit)

    def trace(self, path: str | Path, seconds: float) -> dict[str, int]:
        """As `trace` for that long, which it waits. Returns how many `slices` it wrote, and `dropped`."""
        return self._ask("trace", os.path.abspath(path), seconds, patience=seconds + _WRITING_SECONDS)[0]

    def _ask(self, *request: object, patience: float = _SECONDS) -> list[dict[str, Any]]:
        name = local_sockets.name_for("inspect", self._folder)
        try:
            with local_sockets.connect(name, patience) as link, link.makefile("rb") as replies:
                link.sendall(json.dumps(request).encode() + b"\n")
                answer: list[dict[str, Any]] | str = json.loads(replies.readline())
        except ConnectionRefusedError:
            raise Unavailable(f"No program on this machine is running in {self._folder}.", True) from None
        except OSError as error:
            answer = str(error)
        except ValueError:
            answer = "it has ended, or has too many connections"
        if isinstance(answer, str):
            raise Unavailable(f"The program in {self._folder} does not answer: {answer}.")
        return answer
