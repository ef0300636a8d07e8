"""Who is running: the current actor, and the message that it is handling."""

from __future__ import annotations

import contextvars
import dataclasses
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from viceroy._core import Kind, Queue, Route

from . import runtime
from ._errors import printable
from ._pickling import NOTHING
from ._shape import Point

if TYPE_CHECKING:
    from ._hosts import HostMesh
    from ._ownership import Owned
    from ._procs import ProcMesh
    from .futures import Future


def new_id() -> int:
    return int.from_bytes(os.urandom(8)) >> 1 or 1


@dataclasses.dataclass(frozen=True)
class ActorId:
    """An actor's name, proc and host, and a number that no other actor has."""

    actor_name: str
    proc_name: str
    addr: str
    uid: int

    def __str__(self) -> str:
        return f"{self.actor_name}-{self.uid:x}.{self.proc_name}@{self.addr}"


@dataclasses.dataclass(frozen=True)
class Creator:
    """The part of an `Instance` that can be sent elsewhere."""

    rank: Point
    proc: ProcMesh
    proc_mesh: ProcMesh
    name: str
    class_name: str
    creator: Creator | None
    path: str

    def __str__(self) -> str:
        return self.path


def actor_path(parent: str, class_name: str, name: str, where: object) -> str:
    return f"{parent}.<{class_name} {name}{where or ''}>"


class Instance:
    """One running actor, or the root of a process."""

    def __init__(self, identity: Creator, mailbox: Queue) -> None:
        self._identity, self._mailbox, self._id = identity, mailbox, mailbox.id
        self._owned: dict[int, Owned] = {}
        self._exiting: dict[Owned, Future[None]] = {}  # Stopped procs that may not have gone yet.
        self._at_end: list[Callable[[], None]] = []  # Run after `__cleanup__`.
        self.rank, self.proc, self.proc_mesh = identity.rank, identity.proc, identity.proc_mesh
        self.name, self.class_name, self.creator = identity.name, identity.class_name, identity.creator
        self.proc_id = self.proc._proc_name()
        self.actor_id = ActorId(self.name, self.proc_id, self.proc.host_mesh._addresses()[0], self._id)

    def stop(self, reason: str | None = None) -> None:
        """Stops this actor and all that it owns, after the messages that are already queued."""
        if self._id == 0:
            raise RuntimeError("the root ends with its process; use shutdown_context() or stop the proc mesh")
        Route(self.proc._list(), Kind.STOP, self._id, (reason or "it stopped itself").encode()).send(
            NOTHING, 0
        )

    def abort(self, reason: str | None = None) -> None:
        """Fails this actor, ahead of its queue."""
        self._mailbox.push_urgent(Kind.ERROR, printable(reason or "no reason was given"))

    kill = abort

    def __repr__(self) -> str:
        return self._identity.path


@dataclasses.dataclass(frozen=True, slots=True)
class Context:
    """The running actor, and its place in the slice that was called."""

    actor_instance: Instance
    message_rank: Point


current: contextvars.ContextVar[Context | None] = contextvars.ContextVar("viceroy.context", default=None)
os.register_at_fork(after_in_child=lambda: current.set(None))


def context() -> Context:
    """The current actor's context; outside any actor, that of the process's root."""
    return current.get() or runtime.root_context()


def current_rank() -> Point:
    """This actor's position in the view that the current message was sent to."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """The dimensions of the slice that was called."""
    return dict(context().message_rank.extent)


def current_actor_name() -> str:
    """The running actor's id, as text."""
    return str(context().actor_instance.actor_id)


def this_proc() -> ProcMesh:
    """The caller's own process, as a mesh of one."""
    return context().actor_instance.proc


def this_host() -> HostMesh:
    """The caller's own host, as a mesh of one."""
    return this_proc().host_mesh
