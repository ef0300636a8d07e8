"""What an owner keeps of each mesh that it has spawned."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from viceroy import _core, config

from . import _saving
from ._errors import MeshFailure
from .futures import Future, join

if TYPE_CHECKING:
    from ._context import Instance
    from ._procs import ProcMesh


# Even when one actor has used up the grace, idle procs need a moment to exit and to say that they are done.
_LEAST_GRACE = 1.0
_ANSWER_SECONDS = 5.0


class Owned:
    """The owner's record of one mesh, which the handle that `spawn` returned shares with its slices."""

    def __init__(
        self,
        owner: Instance,
        mesh: int,
        members: _core.ProcList,
        *,
        procs: ProcMesh,
        describe: Callable[[list[int], _core.Cause], MeshFailure],
        start: Callable[[list[int]], Future[None]],
        stop: Callable[[str, float], Future[None]],
        kill: Callable[..., Future[None]] = lambda _: join(),  # Takes ranks, and may take a grace.
        leased: bool = False,
    ) -> None:
        self.owner, self.mesh, self.procs = owner, mesh, procs._id
        self.members, self.hosts = members, procs._hosts
        self.proc_ranks = procs._shape.ranks()
        self.describe, self.start, self._stop, self.kill = describe, start, stop, kill
        self.leased = leased
        self.used = False  # This process has spawned actors on these procs.
        self.quiet = False  # The user is not told if these procs are killed with work unfinished.
        self.hurried = False  # A cleanup in these procs gets extra time only while it writes.
        self.saves = False  # This process has spawned actors with a cleanup of the user's on these procs.
        self.one_for_all = False
        self.replacing = threading.Lock()
        self.stopped: str | None = None
        self._stopping: Future[None] | None = None
        owner._owned[mesh] = by_id[mesh] = self
        _core.adopt_mesh(owner._id, mesh, members)

    def stop(self, reason: str, grace: float) -> Future[None]:
        if self._stopping is None:
            self.release(reason)
            self._stopping = self._stop(reason, grace)
            if self.mesh == self.procs:
                exiting = self.owner._exiting
                exiting[self] = self._stopping
                for procs, gone in list(exiting.items()):
                    if gone.wait(0):
                        exiting.pop(procs, None)
        return self._stopping

    def release(self, reason: str) -> None:
        """Gives up the mesh, and if it is one of procs, the actors that this process has on them."""
        with releasing:
            is_broken = self.stopped is None and 0 < len(_core.ended_ranks(self.mesh)) < len(self.proc_ranks)
            if is_broken and (procs := by_id.get(self.procs)):
                procs.hurry()  # The survivors' cleanup may wait for the others, as in a collective.
            self.stopped = self.stopped or reason
            for actors in self.hosted_meshes():
                actors.release(reason)
        self.owner._owned.pop(self.mesh, None)
        _core.retire_mesh(self.mesh)
        # A report may still be on its way, and is described from this record.
        released[self.mesh] = self.describe
        by_id.pop(self.mesh, None)
        if len(released) > 1024:
            released.pop(next(iter(released)), None)

    def hurry(self) -> None:
        """After a failure, so that no stuck cleanup holds up the recovery, unless the user set a limit."""
        self.hurried = not config.is_set("cleanup_timeout")

    def time_to_hear(self, grace: float) -> float:
        """A proc puts off its own kill, but not while a cleanup that has already begun holds the GIL."""
        return max(grace, config.seconds("process_exit_timeout")) if self.saves else grace

    def hosted_meshes(self) -> list[Owned]:
        return [other for other in list(by_id.values()) if other.procs == self.mesh and other is not self]


releasing = threading.RLock()  # So that no rank is replaced in a mesh that is being stopped.
by_id: dict[int, Owned] = {}
released: dict[int, Callable[[list[int], _core.Cause], MeshFailure]] = {}
os.register_at_fork(after_in_child=by_id.clear)  # A forked child owns none of them.


def failure_of(directive: _core.Directive) -> MeshFailure:
    owned = by_id.get(directive.mesh)
    if describe := (owned.describe if owned else released.get(directive.mesh)):
        return describe(directive.ranks, directive.cause)
    return MeshFailure.of(
        f"{directive.mesh:x}", "a mesh that was stopped long ago", directive.ranks, directive.cause
    )


def procs_to_await(owner: Instance) -> list[Owned]:
    """Its procs that may clean up when it ends."""
    meshes = [*owner._owned.values(), *owner._exiting]
    return [owned for owned in meshes if owned.mesh == owned.procs and not owned.leased]


def any_answers(procs: list[Owned]) -> bool:
    """A host that answers will end its stopped procs in time, so they can be waited for."""
    if _saving.watch:  # Those that were stopped before the failure was known would take their ten minutes.
        procs = [owned for owned in procs if owned.hurried or owned.stopped is None]
    hosts = list({host for owned in procs for host in owned.hosts._addresses()})
    commands = [_core.HostCommand.describe()] * len(hosts)
    return bool(hosts) and _core.command_hosts(hosts, commands, True, None).wait(1, _ANSWER_SECONDS)


def stop_owned(owner: Instance, reason: str, grace: float, failed: bool = False) -> Iterator[Future[None]]:
    """Stops actors and then procs, so that cleanup can use any of the procs. Wait for each future in turn."""
    deadline = time.monotonic() + grace
    actors = [owned for owned in list(owner._owned.values()) if owned.mesh != owned.procs]
    yield join([owned.stop(reason, grace) for owned in reversed(actors)])
    grace = max(deadline - time.monotonic(), _LEAST_GRACE)
    for owned, gone in list(owner._exiting.items()):
        if not gone.wait(0):  # An earlier stop, which nobody has waited for, gets this deadline too.
            owned.kill(owned.proc_ranks, owned.time_to_hear(grace))
    for owned in reversed(list(owner._owned.values())):
        if owned.mesh == owned.procs:
            owned.quiet = failed or owned.leased  # Leased procs serve until they are ended.
            if failed or _saving.watch:  # The owner's successor may need their GPUs.
                owned.hurry()
            owned.stop(reason, grace)
    yield join(list(owner._exiting.values()))
