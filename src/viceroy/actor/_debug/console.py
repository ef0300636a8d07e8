"""The commands of `viceroy debug`. Each line that it sends gets one line of JSON: some text, and a prompt."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import re
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from viceroy._base import local_sockets

if TYPE_CHECKING:
    from .controller import DebugController, DebugSessionInfo, Session

_HELP = """\
list                            The actors that sit at a breakpoint
attach ACTOR RANK               A pdb prompt in one of them; `detach` leaves it
cast ACTOR ranks(SPEC) COMMAND  A pdb command in several. SPEC: `3`, `0,2`, `2:8:2` or `hosts=0:2, gpus=1`
continue                        Let them all go on
help                            This
quit                            Leave them as they are
"""


def table(sessions: list[Session]) -> str:
    """The list of actors at a breakpoint, as text."""
    rows = [("ACTOR", "RANK", "POINT", "HOST", "WHERE")]
    for info in (session.info for session in sessions):
        point = ",".join(f"{label}={index}" for label, index in info.coords.items())
        where = f"{info.function} ({info.filename}:{info.lineno})"
        rows.append((info.actor_name, str(info.rank), point, info.hostname, where))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    text = "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows)
    return text if sessions else "No actor is at a breakpoint.\n"


def _ranges(text: str) -> list[range]:
    ranges = []
    for term in text.strip("(),").split(","):
        if term.isdecimal():
            ranges.append(range(int(term), int(term) + 1))
        elif found := re.fullmatch(r"(\d*):(\d*)(?::([1-9]\d*))?", term):
            ranges.append(range(int(found[1] or 0), int(found[2] or sys.maxsize), int(found[3] or 1)))
        else:
            raise ValueError(f"{term!r} is neither a number nor a range such as 2:8:2")
    return ranges


def _chooser(spec: str) -> Callable[[DebugSessionInfo], bool]:
    ranks, *named = re.split(r"([^\W\d]\w*)=", "".join(spec.split()))
    if ranks and named:
        raise ValueError("give ranks or dimensions, not both")
    wanted = dict(zip(named[::2], map(_ranges, named[1::2]), strict=True)) or {"": _ranges(ranks)}

    def chooses(info: DebugSessionInfo) -> bool:
        place = info.coords | {"": info.rank}
        if unknown := wanted.keys() - place.keys():
            raise ValueError(f"{info.actor_name} has no dimension named {min(unknown)}")
        return all(any(place[label] in each for each in ranges) for label, ranges in wanted.items())

    return chooses


class _Console:
    def __init__(self, controller: DebugController) -> None:
        self._controller = controller
        self._attached: Session | None = None
        self.prompt: str | None = "(viceroy) "  # None at the end.

    def _attach(self, session: Session | None) -> None:
        self._attached, self.prompt = session, f"(Pdb {session.info}) " if session else "(viceroy) "

    def _find(self, actor: str, spec: str) -> list[Session]:
        chooses = _chooser(spec)
        found = [s for s in self._controller.waiting() if s.info.actor_name == actor and chooses(s.info)]
        if not found:
            raise ValueError(f"no such rank of {actor} is at a breakpoint; try `list`")
        return found

    async def _release(self, session: Session) -> None:
        await self._controller.order(session, "clear")
        await self._controller.order(session, "continue")

    async def obey(self, line: str) -> str:
        try:
            return await (self._in_pdb(self._attached, line) if self._attached else self._at_top(line))
        except ValueError as error:
            return f"Error: {error}.\n"

    async def _in_pdb(self, session: Session, line: str) -> str:
        output = "" if line == "detach" else await self._controller.order(session, line)
        if line == "detach" or session.over:
            self._attach(None)
        return output + f"{session.info} has left the debugger.\n" * session.over

    async def _at_top(self, line: str) -> str:
        if line in ("list", "l"):
            return table(self._controller.waiting())
        if found := re.fullmatch(r"(?:attach|a)\s+(.+?)\s+(\d+)", line):
            self._attach(session := self._find(found[1], found[2])[0])
            info = session.info
            return session.take_output() or f"> {info.filename}({info.lineno}){info.function}()\n"
        if found := re.fullmatch(r"cast\s+(.+?)\s+ranks\(((?:[^()]|\([^()]*\))*)\)\s*(\S.*)", line):
            sessions = self._find(found[1], found[2])
            for session in sessions:
                session.take_output()
            outputs = await asyncio.gather(*(self._controller.order(each, found[3]) for each in sessions))
            pairs = zip(sessions, outputs, strict=True)
            return "".join(f"{each.info}: {row}\n" for each, output in pairs for row in output.splitlines())
        if line in ("continue", "c"):
            await asyncio.gather(*map(self._release, self._controller.waiting()))
        elif line in ("quit", "q"):
            self.prompt = None
        elif line in ("help", "h"):
            return _HELP
        elif line:
            raise ValueError(f"{line!r} is not a command; try `help`")
        return ""


async def _attend(
    controller: DebugController, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    console, text = _Console(controller), table(controller.waiting())
    with contextlib.suppress(OSError, ValueError), contextlib.closing(writer):
        if not local_sockets.is_own(writer.get_extra_info("socket")):
            return
        reading = asyncio.ensure_future(reader.readline())
        while True:
            writer.write(json.dumps([text, console.prompt]).encode() + b"\n")
            await writer.drain()
            if not (line := await reading):
                return
            # A command may take any time. It is waited for until the user hangs up.
            reading = asyncio.ensure_future(reader.readline())
            obeying = asyncio.ensure_future(console.obey(line.decode(errors="replace").strip()))
            await asyncio.wait([reading, obeying], return_when=asyncio.FIRST_COMPLETED)
            if obeying.cancel():
                return
            text = obeying.result()


async def serve(listener: socket.socket, controller: DebugController) -> None:
    """Answers each `viceroy debug` that connects to the listener, until this task is cancelled."""
    server = await asyncio.start_unix_server(functools.partial(_attend, controller), sock=listener)
    try:
        await asyncio.Event().wait()
    finally:
        server.close()
