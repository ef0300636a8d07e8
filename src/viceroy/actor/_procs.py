"""Meshes of processes."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from viceroy import _core, config
from viceroy._base import extensions
from viceroy._base.text import say
from viceroy._core import Call, Cause, HostCommand, Kind, Message, ProcList, Route

from . import _mesh
from ._context import context
from ._errors import MeshFailure, SupervisionError
from ._ownership import Owned
from ._pickling import NOTHING, pack
from ._shape import Extent, Point, Shape, Shaped
from .futures import Future, Joined, Replies, failed

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from viceroy.tensor import RemoteProcessGroup, Tensor

    from ._hosts import HostMesh

T = TypeVar("T")


class ProcMesh(Shaped):
    """Processes in which actors can be spawned."""

    _owned: Owned | None = None
    _whole = False  # True for the handle that spawn_procs returned.
    _captured = False
    _claimed = False

    def __init__(self, id: int, name: str, hosts: HostMesh, per_host: int, shape: Shape) -> None:
        self._id, self._name, self._hosts, self._per_host, self._shape = id, name, hosts, per_host, shape

    def spawn(self, name: str, Class: type[T], *args: Any, **kwargs: Any) -> T:
        """Starts one `Class(*args, **kwargs)` in each proc, and returns their mesh at once."""
        mesh: Any = _mesh.spawn(self, name, Class, args, kwargs)
        typed: T = mesh
        return typed

    @property
    def initialized(self) -> Future[bool]:
        """True once every proc is up and has run its bootstrap."""

        def check(replies: list[Message]) -> bool:
            for reply in replies:
                if reply.kind is Kind.ERROR:
                    raise reply.load()
                if reply.kind is Kind.ENDED:
                    failure = self._failure([self._shape.ranks()[reply.rank]], reply.cause())
                    raise SupervisionError(failure.report(), None, failure)
            return True

        context()
        return Replies(Route(self._list(), Kind.CALL).call(NOTHING, False, None), len(self), check)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stops the actors, and lets each interpreter end normally. Ready when the processes are gone."""
        if self._owned is None or not self._whole:
            return failed(
                ValueError("only the proc mesh that spawn_procs returned can be stopped, not a slice or copy")
            )
        return self._owned.stop(reason, config.seconds("process_exit_timeout"))

    def kill(self) -> Future[None]:
        """Sends SIGKILL, and reports no failure for it. Ready when the processes are gone."""
        if self._claimed:
            return self._end(self._shape.ranks(), 0)
        if self._owned is None or not self._whole:
            raise ValueError(
                "only the proc mesh that spawn_procs returned can be killed, not a slice or copy"
            )
        for owned in (self._owned, *self._owned.hosted_meshes()):
            _core.forget_mesh(owned.mesh)
        self._owned.quiet = True
        self._owned.release("its proc mesh was killed")
        return self._end(self._shape.ranks(), 0)

    def claim(self, term: int) -> Future[bool]:
        """Takes over procs that were spawned with a `lease`: they now end with this process, which may `kill`
        them, and earlier owners cannot. False if any has ended, or is held under this term or a higher one.
        """

        def read(replies: list[Message]) -> bool:
            counts = [int(reply.raw) for reply in replies if reply.kind is not Kind.ENDED]
            self._claimed = any(counts)
            return sum(counts) == len(self._hosts) * self._per_host

        context()
        hosts = self._hosts._addresses()
        call = _core.command_hosts(hosts, [HostCommand.claim(self._id, term)] * len(hosts), True, None)
        return Replies(call, len(hosts), read)

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Sets the procs' log level, and whether their output comes to this process."""
        from ._logs import set_options

        await set_options(self, stream_to_client, aggregate_window_sec, level)

    @property
    def host_mesh(self) -> HostMesh:
        """The host of a mesh of one proc; for a larger mesh, the hosts that it was spawned on."""
        if len(self) > 1:
            return self._hosts._view(self._hosts._shape)
        return self._hosts._only(self._shape.ndslice.offset // self._per_host)

    @property
    def region(self) -> Shape:
        """Which ranks of the mesh as it was spawned this view has."""
        return self._shape

    @property
    def all_procs(self) -> ProcMesh:
        """Every proc that was spawned together with these, along the one dimension `rank`."""
        return self._view(Shape.of(Extent(["rank"], [len(self._hosts) * self._per_host])))

    def activate(self) -> AbstractContextManager[None]:
        """Within this, torch makes tensors that have a shard on each of these procs."""
        block: AbstractContextManager[None] = extensions.load("ProcMesh.activate")(self)
        return block

    def rank_tensor(self, dim: str | Sequence[str]) -> Tensor:
        """A distributed scalar: each proc's index along these dimensions."""
        ranks: Tensor = extensions.load("ProcMesh.rank_tensor")(self, dim)
        return ranks

    def rank_tensors(self) -> dict[str, Tensor]:
        """`rank_tensor` of each dimension."""
        return {dim: self.rank_tensor(dim) for dim in self.extent}

    def process_group(self, dims: str | Sequence[str] = ()) -> RemoteProcessGroup:
        """An argument for a remote function, where it is a torch process group over these dimensions."""
        group: RemoteProcessGroup = extensions.load("ProcMesh.process_group")(dims, self)
        return group

    def to_table(self) -> str:
        """Each proc as `host.index`, in a row for each position in all dimensions but the last."""
        *outer, (last, width) = list(self.extent.items()) or [("", 1)]
        cells = ["{}.{}".format(*divmod(rank, self._per_host)) for rank in self._shape.ranks()]
        rows = [["", *(f"{last}={index}" if last else "" for index in range(width))]]
        for first in range(0, len(cells), width):
            label = " ".join(f"{dim}={Point(first, self.extent)[dim]}" for dim, _ in outer)
            rows.append([label, *cells[first : first + width]])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)

    async def __aenter__(self) -> Self:
        if self._owned and self._owned.stopped is not None:
            raise RuntimeError("this proc mesh has already been stopped")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, ProcMesh)
            and (self._id, self.extent) == (other._id, other.extent)
            and self._shape.ranks() == other._shape.ranks()
        )

    def __hash__(self) -> int:
        return hash((self._id, self._shape.ndslice.offset, len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh, (self._id, self._name, self._hosts, self._per_host, self._shape)

    def __repr__(self) -> str:
        return f"ProcMesh({self._name}, {self.extent})"

    def _view(self, shape: Shape) -> ProcMesh:
        view = ProcMesh(self._id, self._name, self._hosts, self._per_host, shape)
        view._owned, view._captured = self._owned, self._captured
        return view

    def _only(self, rank: int) -> ProcMesh:
        """The proc of this rank in the mesh as it was spawned."""
        shape = Shape([], _core.Slice(offset=rank, sizes=[], strides=[]))
        return ProcMesh(self._id, self._name, self._hosts, self._per_host, shape)

    def _list(self, positions: list[int] | None = None) -> ProcList:
        ranks = self._shape.ranks()
        chosen = ranks if positions is None else [ranks[i] for i in positions]
        return ProcList(self._id, self._hosts._addresses(), self._per_host, chosen)

    def _address(self) -> tuple[str, tuple[int, int]]:
        return self.host_mesh._addresses()[0], (self._id, self._shape.ndslice.offset)

    def _proc_name(self) -> str:
        return f"{self._name}-{self._id:x}[{self._shape.ndslice.offset}]"

    def _failure(self, ranks: list[int], cause: Cause) -> MeshFailure:
        where = Point(self._shape.ranks().index(ranks[0]), self.extent)
        return MeshFailure.of(self._name, f"proc {self._name}{where or ''}", ranks, cause)

    def _command(self, ranks: list[int], make: Callable[[list[int]], list[HostCommand]]) -> Future[None]:
        """Sends each host the commands for its share of `ranks`. A lost host counts as an answer."""
        addresses = self._hosts._addresses()
        shares = itertools.groupby(ranks, lambda rank: rank // self._per_host)
        pairs = [(addresses[host], command) for host, share in shares for command in make(list(share))]
        call = _core.command_hosts([host for host, _ in pairs], [command for _, command in pairs], True, None)
        return Replies(call, len(pairs), lambda _: None)

    def _end(self, ranks: list[int], grace: float = 0) -> Future[None]:
        return self._command(ranks, lambda share: [HostCommand.stop(self._id, share, milliseconds(grace))])

    def _stop(self, reason: str, grace: float) -> Future[None]:
        # The agents hear first, so that they take the exits that follow for what was asked.
        assert self._owned is not None
        first = self._owned.time_to_hear(grace)
        ended = self._end(self._shape.ranks(), first)
        limits = pack((first, grace, config.cleanup_seconds("process_exit_timeout"), self._owned.hurried))
        call = Route(self._list(), Kind.STOP, 0, reason.encode()).call(limits, True, None)
        gone = Joined([ended], lambda: self._report_unfinished(call))
        if self._captured:
            from ._logs import flush_after

            return flush_after(self, gone)
        return gone

    def _report_unfinished(self, stop: Call) -> None:
        """Names the procs that have gone without answering the request to stop."""
        assert self._owned is not None
        stop.cancel()  # The agents' notices come before their answers, so any other proc had gone earlier.
        causes = {
            reply.rank: reply.cause() for reply in stop.replies(0, len(self)) if reply.kind is Kind.ENDED
        }
        # The owner hears of a fault in the usual way. A proc that was never started or used had no work.
        ranks = [
            rank for rank, cause in causes.items() if not cause.fault and (cause.pid or self._owned.used)
        ]
        if ranks and not self._owned.quiet:
            text = f"ranks {sorted(ranks)} of the proc mesh {self._name!r} were killed with work unfinished"
            say(text)


def milliseconds(seconds: float) -> int:
    return min(int(seconds * 1000), 2**32 - 1)
