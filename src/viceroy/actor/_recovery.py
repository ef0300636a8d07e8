"""Replacing failed ranks in place, by hand or by a policy."""

from __future__ import annotations

import dataclasses
import time
from typing import Any, Literal

from viceroy import _core

from ._mesh import ActorMesh
from ._ownership import Owned, by_id, releasing
from ._procs import ProcMesh
from .futures import Future, in_background


@dataclasses.dataclass(frozen=True)
class Restart:
    """Up to `attempts` restarts in any `within` seconds; the next failure goes to the owner.

    The first waits `backoff` seconds, and each further one twice as long, up to `max_backoff`.
    """

    strategy: Literal["one_for_one", "one_for_all"] = "one_for_one"
    attempts: int = 3
    within: float = 60.0
    backoff: float = 0.0
    max_backoff: float = 30.0

    def __post_init__(self) -> None:
        if self.strategy not in ("one_for_one", "one_for_all"):
            raise ValueError(f"strategy must be 'one_for_one' or 'one_for_all', not {self.strategy!r}")
        if not (self.attempts >= 0 and self.within > 0 and 0 <= self.backoff <= self.max_backoff):
            raise ValueError(f"{self} needs attempts >= 0, within > 0 and 0 <= backoff <= max_backoff")


def _owned(mesh: Any) -> Owned:
    if not isinstance(mesh, ActorMesh) or mesh._owned is None or mesh._owned.stopped is not None:
        raise ValueError("only the owner of an actor mesh that has not been stopped can replace its ranks")
    if mesh._owned.procs not in by_id:
        raise ValueError(f"ranks of {mesh._name} cannot be replaced: this process did not spawn its procs")
    return mesh._owned


def supervise(mesh: Any, policy: Restart) -> None:
    """From now on the mesh's failed ranks are replaced, and its owner hears only when the budget is spent."""
    owned = _owned(mesh)
    owned.one_for_all = policy.strategy == "one_for_all"
    _core.set_restart_policy(
        owned.mesh, owned.one_for_all, policy.attempts, policy.within, policy.backoff, policy.max_backoff
    )


def replace(mesh: Any) -> Future[list[int]]:
    """Constructs the failed ranks of a mesh again, in new procs where need be, and gives those ranks.

    Every handle to the mesh, wherever it is, then reaches the new actors. Given a proc mesh, this starts its
    dead procs again, with no actors in them.
    """
    if isinstance(mesh, ProcMesh):
        if (procs := mesh._owned) is None or procs.stopped is not None:
            raise ValueError("only the owner of a proc mesh that has not been stopped can replace its ranks")
        return in_background(lambda: _replace_procs(procs, mesh))
    owned = _owned(mesh)
    return in_background(lambda: _replace(owned, mesh._shape.ranks()))


def restart(directive: _core.Directive) -> None:
    def run() -> None:
        time.sleep(directive.restart_after or 0)
        if owned := by_id.get(directive.mesh):
            _replace(owned, directive.ranks)

    # A replacement that cannot start is a failure like the first, and comes back as the next directive.
    in_background(run)


def _replace_procs(procs: Owned, mesh: ProcMesh) -> list[int]:
    with procs.replacing:
        ranks = sorted(set(mesh.region.ranks()).intersection(_core.ended_ranks(procs.mesh)))
        if not ranks:
            return []
        procs.kill(ranks).get()
        with releasing:
            if procs.stopped is not None:
                return []
            _core.revive_ranks(procs.mesh, ranks)
            started = procs.start(ranks)
        started.get()
        mesh.initialized.get()
        return ranks


def _replace(actors: Owned, among: list[int]) -> list[int]:
    with actors.replacing:
        procs = by_id.get(actors.procs)
        ranks = sorted(set(among).intersection(_core.ended_ranks(actors.mesh)))
        if procs is None or not ranks:
            return []
        places = actors.proc_ranks
        if actors.one_for_all:
            # The survivors may be stuck in a collective, and only a new process is sure to free them.
            ranks, renewed = list(range(len(places))), places
        else:
            renewed = sorted({places[rank] for rank in ranks}.intersection(_core.ended_ranks(procs.mesh)))
        if renewed:
            # Even for procs that are gone: this flushes out news of them that would hit their successors.
            procs.kill(renewed).get()
        with releasing:
            if actors.stopped is not None:
                return []
            if renewed:
                _core.revive_ranks(procs.mesh, renewed)
                procs.start(renewed)
            placed = actors.start(ranks)
        placed.get()
        return ranks
