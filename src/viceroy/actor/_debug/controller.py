"""The actor, in the client, that knows which actors sit at a breakpoint and passes commands to them."""

from __future__ import annotations

import asyncio
import builtins
import contextlib
import dataclasses
import os
import shlex
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from viceroy._base import local_sockets
from viceroy._base.text import say

from .. import runtime
from .._actor import Actor, concurrent_endpoint, endpoint
from .._errors import SupervisionError
from .console import serve, table

if TYPE_CHECKING:
    from .._procs import ProcMesh

Key = tuple[str, int]  # A proc and its thread.

_PING_SECONDS = 0.5
_MOST_OUTPUT = 1 << 20
_MOST_PROGRAMS = 1000


@dataclasses.dataclass(frozen=True)
class DebugSessionInfo:
    """Which actor is at a breakpoint, and where."""

    actor_name: str
    rank: int
    coords: dict[str, int]
    hostname: str
    function: str
    lineno: int
    filename: str

    def __str__(self) -> str:
        return f"{self.actor_name}[{self.rank}]"


@dataclasses.dataclass
class Session:
    """One thread's pdb, as the controller sees it."""

    info: DebugSessionInfo
    output: str = ""  # That no console has shown.
    asks: asyncio.Future[str] | None = None
    over: bool = False

    @property
    def waits(self) -> bool:
        """Whether the pdb is at its prompt."""
        return not self.over and self.asks is not None and not self.asks.done()

    def take_output(self) -> str:
        """What the pdb has printed since the last call."""
        output, self.output = self.output, ""
        return output


def _listen() -> tuple[list[socket.socket], str]:
    """Also returns the command that reaches them. The port only names a socket that is this user's alone."""
    first = local_sockets.debug_port()
    for port in range(first, first + _MOST_PROGRAMS):
        with contextlib.suppress(OSError):
            listeners = [local_sockets.listen(f"debug-{port}")]
            break
    else:
        raise RuntimeError(f"other programs have the debugger's {_MOST_PROGRAMS} ports from {first} on")
    if folder := os.path.dirname(os.fsdecode(runtime.journal)):
        with contextlib.suppress(OSError):  # Another program has the same folder.
            listeners.append(local_sockets.listen(local_sockets.name_for("debug", folder)))
            return listeners, f"viceroy debug {shlex.quote(folder)}"
    return listeners, "viceroy debug" + f" --port {port}" * (port != local_sockets.DEBUG_PORT)


class DebugController(Actor):
    """Passes commands from consoles to the actors that are at a breakpoint."""

    def __init__(self) -> None:
        self._sessions: dict[Key, Session] = {}
        self._watchers: dict[Key, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        listeners, self._command = _listen()
        self._servers = [asyncio.create_task(serve(listener, self)) for listener in listeners]

    @endpoint
    async def list(self, print_output: bool = True) -> builtins.list[DebugSessionInfo]:
        """The actors that are at a breakpoint."""
        if print_output:
            print(table(self.waiting()), end="")
        return [session.info for session in self.waiting()]

    @concurrent_endpoint
    async def wait_pending_session(self) -> None:
        """Returns once any actor is at a breakpoint."""
        await self._until(self.waiting)

    @concurrent_endpoint
    async def stopped(self, key: Key, output: str, info: DebugSessionInfo, proc: ProcMesh) -> str:
        """A pdb calls this at each prompt, with its output so far. It returns the next command."""
        if not self._sessions:
            where = f"{info.function} ({info.filename}:{info.lineno})"
            advice = f"Run `{self._command}` on {socket.gethostname()}."
            say(f"{info} is at a breakpoint in {where}. {advice}")
        if key not in self._sessions:
            self._sessions[key] = Session(info)
            self._watchers[key] = asyncio.create_task(self._watch(key, proc))
        session = self._sessions[key]
        session.info, session.output = info, (session.output + output)[-_MOST_OUTPUT:]
        session.asks = asyncio.get_running_loop().create_future()
        self._changed.set()
        return await session.asks

    @endpoint
    async def ended(self, key: Key, output: str) -> None:
        """A pdb calls this when its thread goes on."""
        self._end(key, output)

    def _end(self, key: Key, output: str) -> None:
        if session := self._sessions.pop(key, None):
            self._watchers.pop(key).cancel()
            if session.asks and session.waits:
                session.asks.set_result("continue")
            session.over, session.output = True, session.output + output
            self._changed.set()

    async def _watch(self, key: Key, proc: ProcMesh) -> None:
        with contextlib.suppress(SupervisionError):
            while await proc.initialized:
                await asyncio.sleep(_PING_SECONDS)
        self._end(key, "Its proc has ended.\n")

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def waiting(self) -> builtins.list[Session]:
        """The sessions that are at a prompt, by actor and rank."""
        sessions = (session for session in self._sessions.values() if session.waits)
        return sorted(sessions, key=lambda session: (session.info.actor_name, session.info.rank))

    async def order(self, session: Session, command: str) -> str:
        """Gives a pdb a command. Returns what it prints, up to its next prompt or its end."""
        await self._until(lambda: session.waits or session.over)
        if session.asks and session.waits:
            session.asks.set_result(command)
        await self._until(lambda: session.waits or session.over)
        return session.take_output()
