"""Distributed tensors to and from actors. They pass within each proc, and never through a message."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from viceroy.actor import Future, ProcMesh, ValueMesh

from ._borrows import give
from ._engine import mesh_of, new_id
from ._exchange import exchange_of
from ._meta import Opaque, Outcome, storage_of, walk
from ._packing import Packer
from ._plans import Plan, check_writes, place_of, plans, predict, remember, signature, state_of
from ._remote import check_rule
from ._scope import scope
from ._tensor import KNOWN, MIXED, VARIES, Handle, is_handle
from ._transfers import TakeResult, hand_over, take_over


def _claim(engine: int, token: int) -> list[Any]:
    """Runs on the actor's thread as it unpickles a call, and waits for the stream."""
    values = take_over(exchange_of(engine).take(token))
    return [value.detach() if isinstance(value, torch.Tensor) else value for value in values]


@dataclasses.dataclass
class _Later:
    """Is unpickled as `function(*arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _check_ordinary(name: str, handles: list[Handle]) -> None:
    if scope.recording:
        raise NotImplementedError(f"{name} is a message to an actor, which a replay would not send again")
    if any(getattr(handle, "sharding", None) is not None for handle in handles):
        raise TypeError(f"{name} does not take a sharded tensor; use full_tensor()")


def send_with_call(handle: Handle, procs: ProcMesh) -> tuple[Any, ...]:
    """Pickles a handle for an actor's call. The actor gets a copy, since the stream does not wait for it."""
    _check_ordinary("a call", [handle])
    place, ranks = place_of("a call", [handle], any_stream=True), procs.region.ranks()
    engine = place.outbox.engine
    if procs.all_procs != engine.procs or not set(ranks) <= set(place.mesh.grid.ranks):
        raise TypeError("a distributed tensor can be passed only to actors on the procs of its mesh")
    token = give(place, [handle], ranks, copies=True, agrees=bool(state_of([handle]) & MIXED))
    engine.flush()  # Even while coalescing: the actor waits for this, and the caller may wait for the actor.
    return list.pop, (_Later(_claim, (engine.id, token)),)


def _return(engine: int, token: int, given: list[Any], result: Any) -> None:
    """Runs on the actor's thread, in place of pickling the result."""
    given_storages, leaves = set(map(storage_of, given)), []

    def keep(leaf: Any) -> None:
        if isinstance(leaf, torch.Tensor) and storage_of(leaf) not in given_storages:
            leaf = leaf.detach().clone()  # It may be the actor's own, which its next call may change.
        if isinstance(leaf, torch.Tensor | Opaque):
            leaves.append(leaf)

    walk(keep, result)
    exchange_of(engine).put(token, hand_over(leaves, written=given))


def rref(
    name: str,
    procs: ProcMesh,
    rule: Any,
    call: Callable[[Callable[[Any], Any], Any, Any], Future[ValueMesh[Any]]],
    args: Any,
    kwargs: Any,
) -> Any:
    check_rule(rule)
    if rule in (None, "cached"):
        raise ValueError(f'rref needs @endpoint(propagate=...) on {name}, with a function or "inspect"')
    packer = Packer()
    walk(packer.key, (args, kwargs))
    handles = packer.handles
    _check_ordinary(name, handles)
    place = place_of(name, handles) if handles else mesh_of(procs).on(scope.stream)
    engine, grid = place.outbox.engine, place.mesh.grid
    if procs.all_procs != engine.procs or tuple(procs.region.ranks()) != grid.ranks:
        raise TypeError(f"rref needs the actors of {name} on exactly the procs of its tensors")

    def with_inputs(pick: Callable[[int], Any]) -> Any:
        return walk(lambda leaf: pick(packer.key(leaf)) if is_handle(leaf) else leaf, (args, kwargs))

    def on_fakes(fakes: list[Any]) -> Any:
        fake_args, fake_kwargs = with_inputs(fakes.__getitem__)
        return rule(*fake_args, **fake_kwargs)

    outcome = Outcome() if rule == "inspect" else predict(on_fakes, handles)
    check_writes(name, handles, outcome.writes)
    for handle in handles:
        handle._ref.storage.state &= ~KNOWN
    token = new_id()
    given = _Later(
        _claim, (engine.id, give(place, handles, grid.ranks, agrees=bool(state_of(handles) & MIXED)))
    )
    finish = functools.partial(_return, engine.id, token, given)  # type: ignore[arg-type]
    replies = call(finish, *with_inputs(lambda index: _Later(list.__getitem__, (given, index))))

    def pass_on_errors() -> None:
        outcomes = zip(grid.ranks, replies.get().values(), strict=True)
        if errors := {rank: error for rank, error in outcomes if isinstance(error, Exception)}:
            place.mesh.workers.deliver.call(token, errors)

    engine.follow(pass_on_errors)
    if (plan := plans.get(key := (name, place, outcome[1:], signature(handles)))) is None:
        step = TakeResult(name=name, grid=grid, count=len(handles), outcome=outcome._replace(result=None))
        plan = remember(key, Plan(place, step, VARIES))
    plan.outcome = outcome
    result = plan.issue(handles, (token,))
    engine.flush()
    return result
