"""Running a Python function on each proc, with that proc's tensors."""

from __future__ import annotations

import functools
import hashlib
import pkgutil
import random
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar, overload

import torch

from viceroy.actor import Future, ValueMesh

from ._calls import Function, call_function, together, unpack
from ._engine import BYTES_PER_OP
from ._executor import Executor
from ._failures import Failure, RemoteException, site
from ._fetch import check_may_wait, position_of
from ._meta import Grid, Outcome, walk
from ._packing import Packer, RemoteProcessGroup
from ._plans import Plan, check_writes, place_of, plans, predict, remember, signature, state_of
from ._random import is_recomputing
from ._scope import scope
from ._tensor import KNOWN, MIXED, VARIES, Tensor

__all__ = ["Remote", "RemoteProcessGroup", "call_on_shard_and_fetch", "remote"]

P = ParamSpec("P")
R = TypeVar("R")

# A generator of its own, since the program may have seeded the `random` module.
_chooser = random.SystemRandom()


def check_rule(propagate: Any) -> None:
    if propagate == "mocked":
        raise NotImplementedError('propagate="mocked" is not implemented')
    if not (callable(propagate) or propagate in (None, "cached", "inspect")):
        raise ValueError(f'propagate must be a function, "cached", "inspect" or None, not {propagate!r}')


class _Call(Packer):
    """One use of a remote function. It is pickled at once, so later changes to arguments have no effect."""

    def __init__(self, remote: Remote[..., Any], args: Any, kwargs: Any) -> None:
        super().__init__()
        self.name = remote.name
        self.pickles = self.pack(remote.function), self.pack((args, kwargs))

    def locate(self) -> None:
        self.place = place_of(self.name, self.handles)
        for group in self.groups.values():
            if group.device_mesh != self.place.mesh.procs:
                raise TypeError(f"{self.name} was given a process group of another mesh than it runs on")
        self.sharded = any(isinstance(t, Tensor) and t.sharding is not None for t in self.handles)
        self.agrees = bool(self.groups or state_of(self.handles) & MIXED)
        if self.groups:
            self.place.outbox.engine.connect()
        for handle in self.handles:
            handle._ref.storage.state &= ~KNOWN  # The function may write to it unannounced.

    def predict(self, rule: Callable[..., Any]) -> Outcome:
        def on_fakes(fakes: list[Any]) -> Any:
            args, kwargs = unpack(
                self.pickles[1], lambda k: fakes[k] if isinstance(k, int) else self.groups[k]
            )
            return rule(*args, **kwargs)

        return predict(on_fakes, self.handles)

    def issue(self, rule: Any) -> Any:
        outcome = self.predict(rule) if callable(rule) else Outcome()
        check_writes(self.name, self.handles, outcome.writes)
        tried = rule in (None, "cached")
        detail = (
            hashlib.blake2b(b"".join(self.pickles)).digest() if tried else (outcome.outputs, *outcome[2:])
        )
        options = rule == "inspect", bool(self.groups), (recomputing := is_recomputing())
        key = self.name, options, self.place, detail, signature(self.handles)
        if (plan := plans.get(key)) is None:
            step = Function(
                name=self.name,
                grid=self.place.mesh.grid,
                count=len(self.handles),
                outcome=outcome._replace(result=None),
                agrees=self.agrees,
                has_groups=bool(self.groups),
                ignores_result=rule == "inspect",
                recomputing=recomputing,
            )
            plan = Plan(self.place, step, VARIES | (MIXED if self.sharded else 0))
            if tried:
                plan.try_out(self.handles, self.pickles)
                check_writes(self.name, self.handles, plan.outcome.writes)
            remember(key, plan)
        if not tried:
            plan.outcome = outcome
        plan.outbox.weigh(sum(map(len, self.pickles)) // BYTES_PER_OP)
        return plan.issue(self.handles, self.pickles)

    def question(self, position: int | None = None) -> Callable[[Executor], Any]:
        check_may_wait(self.name)
        self.locate()
        grid, ids = self.place.mesh.grid, [handle._ref.id for handle in self.handles]
        if position is not None and self.groups and len(grid.ranks) > 1:
            raise ValueError(f"{self.name} takes a process group, so it cannot run on only one proc")
        rank = None if position is None else grid.ranks[position]
        options = self.agrees, bool(self.groups), self.name, site()
        return functools.partial(_answer, grid, rank, ids, self.pickles, *options)


def _answer(
    grid: Grid,
    rank: int | None,
    ids: list[int],
    pickles: tuple[bytes, bytes],
    agrees: bool,
    has_groups: bool,
    name: str,
    site: int,
    executor: Executor,
) -> Any:
    def attempt() -> Any:
        if agrees:
            executor.agree(grid, executor.failure_of(ids))
        inputs = [v.detach() if isinstance(v, torch.Tensor) else v for v in executor.read(ids)]
        return call_function(executor, grid, inputs, *pickles) if rank in (None, executor.rank) else None

    return together(executor, grid, name, site, attempt) if has_groups else attempt()


def _unless_failed(answer: Any) -> Any:
    if isinstance(answer, Failure):
        raise RemoteException(answer)
    return answer


class Remote(Generic[P, R]):
    """Calling it gives placeholders at once. Its adverbs, which are an endpoint's, give real values."""

    def __init__(self, function: Callable[P, R] | str, propagate: Any) -> None:
        if not (callable(function) or isinstance(function, str)):
            raise TypeError(f"remote takes a function or a dotted path, not {function!r}")
        check_rule(propagate)
        self.function, self._propagate = function, propagate
        self.name = function if isinstance(function, str) else getattr(function, "__name__", repr(function))
        self.__doc__ = None if isinstance(function, str) else function.__doc__

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """With no active mesh and no distributed argument, as on a worker, it is an ordinary call."""
        if scope.mesh is None and not _holds_handle(args, kwargs):
            function = (
                pkgutil.resolve_name(self.function) if isinstance(self.function, str) else self.function
            )
            return function(*args, **kwargs)
        (call := _Call(self, args, kwargs)).locate()
        result: R = call.issue(self._propagate)
        return result

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Runs it on every proc, and gives their results."""
        question = (call := _Call(self, args, kwargs)).question()
        return call.place.ask(question)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Runs it on a mesh of one proc, and gives the result."""
        (call := _Call(self, args, kwargs)).locate()
        if len(procs := call.place.mesh.procs) != 1:
            raise ValueError(f"call_one needs a mesh of one proc, and this has the shape {procs.extent}")
        return _on_one(call, 0)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Runs it on one proc, picked at random."""
        (call := _Call(self, args, kwargs)).locate()
        return _on_one(call, _chooser.randrange(len(call.place.mesh.procs)))

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Future[R]]:
        """Runs it on every proc. The futures give the results in order of arrival."""
        question = (call := _Call(self, args, kwargs)).question()
        answers = call.place.mesh.workers.ask.stream(*call.place.prepare_question(), question)
        return (answer.map(_unless_failed) for answer in answers)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Runs it on every proc, and wants no result."""
        (call := _Call(self, args, kwargs)).locate()
        call.issue("inspect")

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """The same as calling it: the results stay on the procs."""
        return self(*args, **kwargs)


def _holds_handle(args: Any, kwargs: Any) -> bool:
    walk((packer := Packer()).key, (args, kwargs))
    return bool(packer.handles)


def _on_one(call: _Call, position: int) -> Future[Any]:
    question = call.question(position)
    return call.place.ask(question).map(lambda answers: answers.get(position))


@overload
def remote(function: Callable[P, R], /, *, propagate: Any = None) -> Remote[P, R]: ...
@overload
def remote(function: str, /, *, propagate: Any = None) -> Remote[..., Any]: ...
@overload
def remote(*, propagate: Any = None) -> Callable[[Callable[P, R]], Remote[P, R]]: ...
def remote(function: Any = None, /, *, propagate: Any = None) -> Any:
    """Wraps a function, or the dotted path of one, to run on each proc of a mesh.

    `propagate` says how its results are known beforehand. A function with the same parameters is run on fake
    tensors. With None or "cached", the first call with each signature waits. "inspect" means no results.
    """
    return functools.partial(Remote, propagate=propagate) if function is None else Remote(function, propagate)


def call_on_shard_and_fetch(
    function: Remote[..., R], /, *args: Any, shard: dict[str, int] | None = None, **kwargs: Any
) -> Future[R]:
    """Runs a remote function on one proc, and gives its result."""
    if not isinstance(function, Remote):
        raise TypeError(f"call_on_shard_and_fetch takes what remote() returns, not {function!r}")
    (call := _Call(function, args, kwargs)).locate()
    return _on_one(call, position_of(call.place.mesh, shard, {}))
