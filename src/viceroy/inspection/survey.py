"""Asks host agents about their procs. They answer in time whatever state the procs are in."""

import dataclasses
import json
import re
from typing import Any

from viceroy import _core
from viceroy._core import HostCommand, Kind, Message
from viceroy.actor import Future, this_host
from viceroy.actor.futures import Replies
from viceroy.actor.runtime import STACK_SIGNAL

_TRAVEL_SECONDS = 1.0


@dataclasses.dataclass
class Usage:
    """What a process has used."""

    pid: int | None = None
    seconds: float | None = None  # Of CPU time so far.
    memory: int | None = None

    @staticmethod
    def of(status: str, page: int) -> "Usage":
        """Reads the text of `/proc/PID/stat`. `page` is that host's page size."""
        if not (found := re.fullmatch(r"(\d+) \(.*\) (.*)\n", status, re.DOTALL)):
            return Usage()
        fields = found[2].split()
        return Usage(int(found[1]), (int(fields[11]) + int(fields[12])) / 100, int(fields[21]) * page)


@dataclasses.dataclass
class Proc:
    """What its agent knows of one proc, and the proc's answer."""

    mesh: int
    rank: int
    name: str
    host: str
    state: str
    usage: Usage
    tail: list[str]
    answer: Any = None  # From its Python.
    dump: str = ""  # Its stacks from a signal handler, if its Python did not answer.

    @property
    def label(self) -> str:
        """Its name and rank, as in `trainers[3]`."""
        return f"{self.name.rstrip('.')}[{self.rank}]"


@dataclasses.dataclass
class Host:
    """One agent's answer."""

    address: str
    name: str
    usage: Usage = dataclasses.field(default_factory=Usage)  # Its agent's. Empty if that did not answer.
    procs: list[Proc] = dataclasses.field(default_factory=list)
    reached: list[str] = dataclasses.field(default_factory=list)
    unwritten: bytes = b""


def _host(address: str, reply: Message) -> Host:
    if reply.kind is not Kind.VALUE:
        return Host(address, address)
    (name, status, page, unwritten), reached, *rows = _core.read_rows(reply.raw)
    host = Host(address, name.decode(errors="replace"), Usage.of(status.decode("latin-1"), int(page)))
    host.reached, host.unwritten = [each.decode() for each in reached], unwritten
    for row in rows:
        mesh, rank, title, state, stat, tail, said = (f.decode(errors="replace") for f in [*row, b""][:7])
        proc = Proc(int(mesh), int(rank), title or "client", host.name, state, Usage.of(stat, int(page)), [])
        proc.tail = tail.split("\n")[:-1]
        proc.answer, proc.dump = (json.loads(said), "") if said.startswith("{") else (None, said)
        host.procs.append(proc)
    host.procs.sort(key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(9), p.name), p.mesh, p.rank))
    return host


def survey(
    addresses: list[str],
    question: str = "",
    *,
    prefix: str = "",
    output: bool = False,
) -> Future[list[Host]]:
    """Asks these hosts about their procs.

    `question` is one that actor/_probe.py knows, and goes to the procs whose names start with `prefix`.
    """

    def read(replies: list[Message]) -> list[Host]:
        hosts = [_host(addresses[reply.rank], reply) for reply in sorted(replies, key=lambda r: r.rank)]
        # One host may be listed under several addresses.
        return list({(host.name, host.usage.pid): host for host in hosts}.values())

    signal, patience = (STACK_SIGNAL, 2.5) if question == "stacks" else (0, 1.5)
    command = HostCommand.inspect(prefix, question, int(1000 * patience), signal, output)
    timeout = _TRAVEL_SECONDS + (patience if question else 0)
    call = _core.command_hosts(addresses, [command] * len(addresses), True, timeout)
    return Replies(call, len(addresses), read)


def all_addresses() -> list[str]:
    """The hosts that this one is in touch with. Dialling one that was lost would report its loss again."""
    here = this_host()._addresses()
    return here + survey(here, prefix="\0").get()[0].reached
