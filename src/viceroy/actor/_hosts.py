"""Meshes of machines."""

from __future__ import annotations

import math
import operator
import pickle
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import cloudpickle

from viceroy import _core, compat, config
from viceroy._base import affinity, extensions
from viceroy._core import HostCommand, Kind, Message

from . import runtime, tracing
from ._context import context, new_id
from ._errors import printable
from ._launch import BUILD, Commands, Setup, Surroundings, launch
from ._ownership import Owned, by_id
from ._procs import ProcMesh, milliseconds
from ._shape import Extent, Point, Shape, Shaped
from .futures import Future, Joined, Replies, in_background, join


class _Attachment:
    """Shared by the views of one host mesh, in the process that attached it."""

    def __init__(self) -> None:
        self.spawned: set[int] = set()
        self.shut_down = False


def _start_limit() -> float:
    """Monarch has a limit for each stage of a start. Here there is one, and raising either lifts it."""
    limit, ready = config.seconds("mesh_proc_spawn_max_idle"), config.seconds("host_spawn_ready_timeout")
    return max(limit, ready) if ready > 30 else limit


class HostMesh(Shaped):
    """Machines on which procs can be spawned."""

    is_fake_in_process = False
    _whole = False  # True for the handle that attach_to_workers returned.

    def __init__(self, all_addresses: list[str], shape: Shape, python: str | None = None) -> None:
        self._all_addresses, self._shape, self._python = all_addresses, shape, python
        self._attachment = _Attachment()

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], Any] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: Commands = None,
        *,
        preload: Sequence[str] | None = None,
        lease: float = 0.0,
    ) -> ProcMesh:
        """Starts procs on every host, and returns their mesh at once.

        `bootstrap` runs in each before any actor. The procs are forked from a server that has already
        imported the modules in `preload`, and which stays warm for the next time. With a `lease`, they and
        their actors outlive their owner by that many seconds, in which another may `claim` them.
        """
        owner = context().actor_instance
        per_host = {label: operator.index(size) for label, size in (per_host or {}).items()}
        count = self._check_spawn(per_host, proc_bind, preload)
        if not lease >= 0:
            raise ValueError(f"a lease is a number of seconds, not {lease}")
        extent = Extent([*self.extent, *per_host], [*self.extent.sizes, *per_host.values()])
        procs = ProcMesh(new_id(), name or "procs", self._view(self._shape), count, Shape.of(extent))
        stem = re.sub(r"[^\w.-]", "_", f"{procs._name[:40]}-{procs._id:x}", flags=re.ASCII)
        to_files, tail = config.get("enable_file_capture"), config.get("tail_log_lines")
        procs._captured = config.get("enable_log_forwarding") or to_files or tail > 0
        limits = (
            # Imports take as long as they take, on a cold network file system for minutes.
            milliseconds(_start_limit() + (600 if preload else 0)),
            milliseconds(config.seconds("get_proc_state_max_idle")),
            procs._captured,
            tail or (20 if runtime.journal else 0),
            stem if to_files else "",
            milliseconds(lease),
            printable(re.sub(r"\s", " ", procs._name[:200])),
            runtime.journal,
        )
        addresses, here = self._addresses(), owner.actor_id.addr
        inherited = runtime.surroundings() if here in addresses else Surroundings()
        settings, function = config.get_runtime_config(), cloudpickle.dumps(bootstrap) if bootstrap else None
        variables = config.variables_for_procs()  # Procs on other hosts have their worker's environment.
        # A program that uses torch will want it in its procs. It is not waited for, nor imported ahead of
        # code that may set variables for it.
        guess = (
            preload is None
            and "torch" in sys.modules
            and config.get("preload_torch")
            and runtime.is_client()
            and not (bootstrap or bootstrap_command or proc_bind)
        )
        modules = ["torch", "torch._dynamo"] if guess else preload or ()
        bind = [dict(entry) for entry in proc_bind] if proc_bind else None
        each = bootstrap_command if callable(bootstrap_command) else None
        commands = [each(Point(rank, extent)) for rank in range(len(procs))] if each else None

        def spawn_commands(ranks: list[int]) -> list[HostCommand]:
            around = inherited if addresses[ranks[0] // count] == here else Surroundings()
            setup = pickle.dumps(
                Setup(
                    procs,
                    around,
                    settings,
                    function,
                    bind,
                    runtime.controllers,
                    compat.standing_in(),
                    lease > 0,
                    runtime.network_worker,
                    runtime.journal,
                    tracing.sink,
                )
            )
            groups: Any = (
                [([rank], commands[rank]) for rank in ranks] if commands else [(ranks, bootstrap_command)]
            )
            return [
                HostCommand.spawn(
                    procs._id,
                    group,
                    launch(around, variables, self._python, command, modules, guess),
                    setup,
                    *limits,
                )
                for group, command in groups
            ]

        def start(ranks: list[int]) -> Future[None]:
            return procs._command(ranks, spawn_commands)

        procs._whole = True
        procs._owned = Owned(
            owner,
            procs._id,
            procs._list(),
            procs=procs,
            describe=procs._view(procs._shape)._failure,
            start=start,
            stop=procs._stop,
            kill=procs._end,
            leased=lease > 0,
        )
        self._attachment.spawned = {procs._id} | (self._attachment.spawned & by_id.keys())
        start(procs._shape.ranks())
        return procs

    def _check_spawn(
        self, per_host: dict[str, int], proc_bind: Sequence[Mapping[str, str]] | None, preload: object
    ) -> int:
        if self._attachment.shut_down:
            raise RuntimeError("cannot spawn procs: this host mesh has been shut down")
        for label, size in per_host.items():
            if label in self._shape.labels:
                raise ValueError(f"per_host cannot reuse {label!r}, a dimension of the hosts")
            if size < 1:
                raise ValueError(f"per_host[{label!r}] must be a positive integer, not {size!r}")
        count = math.prod(per_host.values())
        if proc_bind is not None and len(proc_bind) != count:
            raise ValueError(f"proc_bind has {len(proc_bind)} entries for {count} procs on each host")
        if unknown := sorted({key for entry in proc_bind or () for key in entry} - affinity.KEYS):
            raise ValueError(f"proc_bind takes the keys {sorted(affinity.KEYS)}, not {unknown}")
        if isinstance(preload, str):
            raise TypeError("preload takes a list of module names, not one string")
        return count

    def agent_pids(self) -> Future[list[int]]:
        """The process id of each host's agent. It fails if a host has other versions than this process."""

        def read(replies: list[Message]) -> list[int]:
            if replies[0].kind is Kind.ENDED:
                raise RuntimeError(
                    f"cannot reach host {self._addresses()[replies[0].rank]}: {replies[0].cause().text}"
                )
            answers = [reply.raw.decode().split(" ", 1) for reply in sorted(replies, key=lambda r: r.rank)]
            for address, (_, build) in zip(self._addresses(), answers, strict=True):
                if build != BUILD:
                    raise RuntimeError(f"host {address} runs {build}, and this process runs {BUILD}")
            return [int(pid) for pid, _ in answers]

        context()
        call = _core.command_hosts(self._addresses(), [HostCommand.describe()] * len(self), False, None)
        return Replies(call, len(self), read)

    @property
    def initialized(self) -> Future[bool]:
        """Ready once every host has answered."""
        return Joined([self.agent_pids()], lambda: True)

    def stop(self) -> Future[None]:
        """Stops the procs that were spawned through this mesh. The hosts stay up."""
        self._check_owner("stop")
        grace = config.seconds("process_exit_timeout")
        spawned = [by_id[mesh] for mesh in self._attachment.spawned if mesh in by_id]
        return join([owned.stop("its host mesh was stopped", grace) for owned in spawned])

    def shutdown(self) -> Future[None]:
        """Stops every proc on these hosts, and ends their workers."""
        self._check_owner("shut down")
        stopped = self.stop()
        self._attachment.shut_down = True

        def end_workers() -> Future[None]:
            stopped.exception()
            call = _core.command_hosts(self._addresses(), [HostCommand.shutdown()] * len(self), True, None)
            return Replies(call, len(self), lambda _: None)

        return in_background(lambda: end_workers().get())

    def _check_owner(self, verb: str) -> None:
        if not self._whole:
            raise RuntimeError(f"cannot {verb} a slice or a copy of a host mesh, or this_host()")
        if self._attachment.shut_down:
            raise RuntimeError(f"cannot {verb} a host mesh that has already been shut down")

    def with_python_executable(self, python_executable: str) -> HostMesh:
        """A view whose procs, and theirs, run under another interpreter."""
        view = self._view(self._shape)
        view._python, view._whole = str(python_executable), self._whole
        return view

    async def sync_workspace(self, workspace: Any, conda: bool = False, auto_reload: bool = False) -> None:
        """Copies what has changed in the workspace's folders to `$WORKSPACE_DIR` on each host."""
        self._check_owner("sync")
        if conda or auto_reload:
            raise NotImplementedError("Viceroy's sync_workspace does not have conda or auto_reload")
        await extensions.load("HostMesh.sync_workspace")(self, workspace)

    @property
    def stream_logs(self) -> bool:
        """Whether new procs' output can be brought to the client, as `enable_log_forwarding` allows."""
        return bool(config.get("enable_log_forwarding"))

    @property
    def region(self) -> Shape:
        """Which ranks of the mesh as it was attached this view has."""
        return self._shape

    async def __aenter__(self) -> Self:
        if self._attachment.shut_down:
            raise RuntimeError("this host mesh has already been shut down")
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if not self._attachment.shut_down:
            await self.shutdown()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostMesh) and (self._addresses(), self.extent) == (
            other._addresses(),
            other.extent,
        )

    def __hash__(self) -> int:
        return hash(tuple(self._addresses()))

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMesh, (self._all_addresses, self._shape, self._python)

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"

    def _view(self, shape: Shape) -> HostMesh:
        view = HostMesh(self._all_addresses, shape, self._python)
        view._attachment = self._attachment
        return view

    def _addresses(self) -> list[str]:
        return [self._all_addresses[rank] for rank in self._shape.ranks()]

    def _only(self, position: int) -> HostMesh:
        return HostMesh([self._all_addresses[self._shape.ranks()[position]]], Shape.unity(), self._python)
