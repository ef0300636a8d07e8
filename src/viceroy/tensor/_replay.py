"""Recording a block that repeats, so that one message runs it again."""

from __future__ import annotations

import contextlib
import functools
import gc
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from viceroy._base import torch_private

from ._calls import Alias
from ._engine import Mesh, Outbox, new_id
from ._executor import RECORD, REPLAY
from ._meta import Outcome, Output
from ._plans import Plan, place_of, plans, remember, signature
from ._random import draw, is_recomputing
from ._scope import active_mesh, on_mesh, scope
from ._settings import Settings
from ._tensor import INHERITED, Ref, Storage, Tensor, placeholder, rebind

P = ParamSpec("P")
R = TypeVar("R")

_SIGNATURES = 16
_TRIES = 3


def _copy(ref: Ref, storage: Storage | None = None) -> Ref:
    return Ref(ref.place, ref.meta, storage or ref.storage)


def _alias(mesh: Mesh, old: Sequence[int], new: Sequence[int]) -> None:
    place = mesh.on(scope.stream)
    if (plan := plans.get(key := ("alias", place, len(old)))) is None:
        outcome = Outcome(outputs=(Output(None),) * len(old))
        plan = remember(key, Plan(place, Alias(grid=mesh.grid, count=len(old), outcome=outcome)))
    place.outbox.ops.append((plan.id, 0, *old, *new))


def _run(call: Callable[[list[Tensor]], Any], refs: list[Ref]) -> tuple[Any, dict[int, Tensor]]:
    """The result, and by position the arguments whose layout or data the function has changed in place."""
    result = call(inputs := [placeholder(ref) for ref in refs])
    if scope.uses:  # It may return a tensor from outside as it is.
        scope.uses.add(torch_private.tree_flatten(result)[0])
    return result, {i: t for i, t in enumerate(inputs) if type(t._ref) is Ref and t._ref is not refs[i]}


class Recording:
    """Workers keep the ops, which name tensors by number. This keeps what those numbers rely on."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self._outbox, self._id = mesh, mesh.on(scope.stream).outbox, new_id()
        self._made: dict[int, weakref.ref[Ref]] = {}
        # The tensors that it uses or leaves behind, apart from arguments and results, and their states.
        self._outside: dict[int, tuple[weakref.ref[Ref], int]] = {}
        # The local tensors whose values it has taken in, and their versions.
        self._local: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}
        self.tickets: dict[int, None] = {}  # In order. One that checkpoint draws again is here once.
        self._length = 0

    def __del__(self) -> None:
        self._outbox.free(self._id)

    def add(self, outbox: Outbox, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> None:
        if outbox is not self._outbox:
            raise NotImplementedError("a replayed function must keep to one stream, and to one spawn's procs")
        self._length += 1
        for ref in inputs:
            if ref.id not in self._made and ref.id not in self._outside:
                self._outside[ref.id] = weakref.ref(ref), ref.storage.state
        self._made.update((ref.id, weakref.ref(ref)) for ref in outputs)

    def add_local(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Tensor) and not value.is_inference():
                self._local[id(value)] = weakref.ref(value), torch_private.version_of(value)

    def record(self, call: Callable[[list[Tensor]], Any], arguments: list[Tensor]) -> Any:
        """Runs the function on aliases of its arguments, and returns aliases of its results."""
        own = [_copy(tensor._ref) for tensor in arguments]
        self._parameters = [ref.id for ref in own]
        self._made.update((ref.id, weakref.ref(ref)) for ref in own)
        _alias(self._mesh, [tensor._ref.id for tensor in arguments], self._parameters)
        self._outbox.emit((RECORD, self._id))
        scope.recording = self
        try:
            leaves, self._structure = torch_private.tree_flatten(_run(call, own))
            results = [leaf._ref for leaf in leaves if isinstance(leaf, Tensor)]
            kept = [_copy(ref) for ref in results]
            self.add(self._outbox, results, [])
            _alias(self._mesh, [ref.id for ref in results], [ref.id for ref in kept])
            self._leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            self._states = [ref.storage.state for ref in own]
            self._classify(kept, own)
            del leaves, results
            gc.collect()  # So that whatever is still alive has been kept on purpose.
        finally:
            scope.recording = None
            self._outbox.emit((RECORD, None))
        del own
        alive = {id: (weak, ref.storage.state) for id, weak in self._made.items() if (ref := weak())}
        self._keeps_argument = not alive.keys().isdisjoint(self._parameters)
        self._left_behind = tuple(alive)
        self._outside |= alive
        self._made.clear()
        self._local = {key: entry for key, entry in self._local.items() if entry[0]() is not None}
        return self._result([_copy(ref) for ref in kept], arguments)

    def _classify(self, results: list[Ref], arguments: list[Ref]) -> None:
        """Notes whose storage each result shares: an argument's, that of a tensor outside, or a new one."""
        owners: dict[Storage, int | Storage] = {
            ref.storage: ref.storage for weak, _ in self._outside.values() if (ref := weak())
        }
        owners |= {ref.storage: index for index, ref in enumerate(arguments)}
        for ref in results:
            owners.setdefault(ref.storage, -1 - len(owners))
        self._results = [(r.id, r.place, r.meta, owners[r.storage], r.storage.state) for r in results]

    def _result(self, refs: list[Ref], arguments: list[Tensor]) -> Any:
        _alias(self._mesh, [id for id, *_ in self._results], [ref.id for ref in refs])
        tensors = map(placeholder, refs)
        result, changed = torch_private.tree_unflatten(
            [next(tensors) if x is Tensor else x for x in self._leaves], self._structure
        )
        for index, tensor in changed.items():
            rebind(arguments[index], tensor._ref)
        return result

    def still_holds(self) -> bool:
        return (
            not self._keeps_argument
            and all((ref := weak()) and ref.storage.state == state for weak, state in self._outside.values())
            and all(
                (t := weak()) is not None and torch_private.version_of(t) == version
                for weak, version in self._local.values()
            )
        )

    def replay(self, arguments: list[Tensor]) -> Any:
        outbox, storages = self._outbox, dict(enumerate(tensor._ref.storage for tensor in arguments))
        _alias(self._mesh, [tensor._ref.id for tensor in arguments], self._parameters)
        tickets = dict(zip(self.tickets, draw(len(self.tickets)), strict=True)) if self.tickets else {}
        outbox.ops.append((REPLAY, self._id, self._left_behind, tickets, is_recomputing()))
        for index, state in enumerate(self._states):
            storages[index].state = state
        refs = [
            Ref(
                place,
                meta,
                owner
                if isinstance(owner, Storage)
                else storages.setdefault(owner, Storage(state & INHERITED)),
            )
            for _, place, meta, owner, state in self._results
        ]
        result = self._result(refs, arguments)
        outbox.ops += [*self._parameters, *(id for id, *_ in self._results)]
        outbox.weigh(self._length)
        outbox.engine.flush(unless_held=True)
        return result


class _History:
    """Of the calls with one signature."""

    warm = False
    settings = Settings()  # Of the last run as Python.
    recording: Recording | None = None
    wasted = 0  # Recordings in a row that were never replayed.


class Replayed(Generic[P, R]):
    def __init__(self, function: Callable[P, R]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._histories: dict[Any, _History] = {}
        # Keyed by id, since instances may be equal or unhashable. If the recordings were stored in the
        # instance, a copy of it would share them.
        self._instances: dict[int, dict[Any, _History]] = {}

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., R]:
        """A method has its own recordings for each instance, which go when that does."""
        if instance is None:

            @functools.wraps(self._function)
            def unbound(instance: Any, /, *args: Any, **kwargs: Any) -> R:
                return self.__get__(instance)(*args, **kwargs)

            return unbound
        if (key := id(instance)) not in self._instances:
            try:
                weakref.finalize(instance, self._instances.pop, key, None)
            except TypeError:
                name = type(instance).__name__
                raise TypeError(f"{name} has a replayed method, so its __slots__ need __weakref__") from None
        bound: Replayed[..., R] = Replayed(types.MethodType(self._function, instance))
        bound._histories = self._instances.setdefault(key, {})
        return bound

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if scope.recording:
            return self._function(*args, **kwargs)
        leaves, structure = torch_private.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        mesh = scope.mesh or (tensors[0]._ref.place.mesh if tensors else active_mesh())
        history = self._history(mesh, leaves, structure, tensors)
        result: R
        if history.recording and history.recording.still_holds() and history.settings.unchanged():
            history.wasted = 0
            result = history.recording.replay(tensors)
            history.settings.uses.repeat()
            return result

        def call(inputs: list[Tensor]) -> Any:
            each = iter(inputs)
            filled = [next(each) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = torch_private.tree_unflatten(filled, structure)
            return self._function(*args, **kwargs)

        for tensor in tensors:
            place_of("a replayed function", [tensor])
        if history.recording:
            history.warm, history.recording = False, None
            if history.wasted == _TRIES:
                warnings.warn(
                    "this function cannot be replayed, and runs as ordinary code: between calls, "
                    "a tensor that it uses is replaced, or a local one, a `requires_grad`, a module's "
                    "`training` flag or an optimizer's option changes. Update a distributed tensor in place, "
                    "or pass it in and return it. Keep a learning rate that changes in such a tensor",
                    stacklevel=2,
                )
        given_up = history.wasted >= _TRIES
        history.settings = Settings(None if given_up else history.settings)
        with on_mesh(mesh), contextlib.nullcontext() if given_up else history.settings.noting():
            # The first call is not recorded: it may set up state, as an optimizer's does.
            if not history.warm or given_up:
                result = torch_private.tree_map_only(Tensor, Tensor.detach, call(tensors))
                history.warm = True
            else:
                result = (recording := Recording(mesh)).record(call, tensors)
                history.recording, history.wasted = recording, history.wasted + 1
        return result

    def _history(self, mesh: Mesh, leaves: list[Any], structure: Any, tensors: list[Tensor]) -> _History:
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and (leaf.requires_grad or not isinstance(leaf, Tensor)):
                raise TypeError("a replayed function takes no local tensor, and none that requires grad")
        constants = tuple(Tensor if isinstance(leaf, Tensor) else (type(leaf), leaf) for leaf in leaves)
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        key = mesh, structure, constants, modes, signature(tensors)
        if key not in self._histories and len(self._histories) >= _SIGNATURES:
            del self._histories[next(iter(self._histories))]
        return self._histories.get(key) or self._histories.setdefault(key, _History())


def replayed(function: Callable[P, R]) -> Callable[P, R]:
    """Runs the function twice for each signature. Later, one message repeats the second run."""
    return Replayed(function)
