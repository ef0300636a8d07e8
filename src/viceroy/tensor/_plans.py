"""A plan is what the controller has worked out for one signature. Issuing it again is cheap."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from viceroy._base.torch_private import FakeTensor, FakeTensorMode, fake_tensor_log, without_modes

from ._calls import trial
from ._engine import Place, new_id, wait
from ._executor import DEFINE, Op, Step
from ._failures import RemoteException, site
from ._meta import Meta, Opaque, Outcome, Slot, Unsupported, observe, walk
from ._scope import active_mesh, misuse, scope
from ._tensor import (
    FROZEN,
    INHERITED,
    KNOWN,
    LENT,
    RETURNED,
    Handle,
    OpaqueRef,
    Ref,
    Storage,
    placeholder,
    rebind,
)

_PLANS = 1 << 14

# A key holds the layout, place and state of each input, so only a new plan needs to check for misuse.
plans: dict[Any, Plan] = {}


def signature(inputs: Sequence[Handle]) -> tuple[Any, ...]:
    return scope.stream, *[(t._ref.meta, t._ref.place, t._ref.storage.state) for t in inputs]


def remember(key: Any, plan: Plan) -> Plan:
    if len(plans) >= _PLANS:
        plans.pop(next(iter(plans)), None)
    plans[key] = plan
    return plan


def place_of(name: str, inputs: Sequence[Handle], any_stream: bool = False) -> Place:
    """Where a call with these inputs runs, if they may be used together here."""
    if not inputs:
        return active_mesh().on(scope.stream)
    place = inputs[0]._ref.place
    for ref in (handle._ref for handle in inputs):
        if ref.place.mesh is not place.mesh:
            if ended := ref.place.mesh.engine.ended or place.mesh.engine.ended:
                raise misuse(f"{name} was given a tensor that was lost with its engine: {ended}")
            meshes = f"{place.mesh.procs.region} and {ref.place.mesh.procs.region}"
            raise misuse(f"{name} mixes tensors of two meshes, {meshes}; move one with to_mesh()")
        if ref.place.outbox.stream is not (place.outbox.stream if any_stream else scope.stream):
            streams = f"{ref.place.outbox.stream} on {place.outbox.stream if any_stream else scope.stream}"
            raise misuse(f"{name} uses a tensor of {streams}; borrow it first")
        if ref.storage.state & LENT:
            raise misuse(f"{name} uses a tensor that is borrowed mutably; drop the borrow first")
        if ref.storage.state & RETURNED:
            raise misuse(f"{name} uses a borrowed tensor after its borrow was dropped")
    return place


def check_writes(name: str, inputs: Sequence[Handle], writes: Sequence[int]) -> None:
    if any(inputs[index]._ref.storage.state & FROZEN for index in writes):
        raise misuse(f"{name} writes to a tensor that is borrowed read-only")


def state_of(inputs: Sequence[Handle]) -> int:
    return functools.reduce(int.__or__, (handle._ref.storage.state for handle in inputs), 0) & INHERITED


@functools.cache
def _fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
    mode.cache_enabled = False  # Plans are the cache.
    return mode


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch logs each error of a fake tensor as well as raising it."""
    fake_tensor_log.addFilter(refuse := lambda record: False)
    try:
        yield
    finally:
        fake_tensor_log.removeFilter(refuse)


def predict(function: Callable[[list[Any]], Any], inputs: Sequence[Handle], exact: bool = False) -> Outcome:
    """Runs a function on fake tensors."""
    mode = _fake_mode()

    def fake(meta: Meta | None) -> torch.Tensor | Opaque:
        return OpaqueRef() if meta is None else FakeTensor(mode, meta.blank("meta"), meta.device)

    with without_modes(), _quietly():
        fakes = [fake(handle._ref.meta) for handle in inputs]
        with mode:
            return observe(function, fakes, exact)[0]


class Plan:
    """A step that the workers have been told of, and what the controller needs to issue it again."""

    folds = False  # Whether the controller also applies it to its copies of known scalars.
    draws = False  # Whether its ops carry a ticket for random numbers.

    def __init__(self, place: Place, step: Step, state: int = 0, target: Place | None = None) -> None:
        """The outputs are at `target`, and have `state`."""
        self.id, self.outbox, self.place, self.target = new_id(), place.outbox, place, target or place
        self.name, self.state, self.outcome = step.name, state, step.outcome
        self.outbox.emit((DEFINE, self.id, step))

    def __del__(self) -> None:
        self.outbox.free(self.id)

    def try_out(self, inputs: Sequence[Handle], values: Op = ()) -> None:
        """Runs it on the procs, and waits for its outcome. `issue` must follow, to take the outputs."""
        op = (self.id, site(), *[handle._ref.id for handle in inputs])
        try:
            self.outcome, *others = wait(self.place.ask(functools.partial(trial, op, values))).values()
        except RemoteException as error:
            raise error.exception if isinstance(error.exception, Unsupported) else error from None
        for other in others:
            if _essence(other) != _essence(self.outcome):
                raise ValueError(
                    f"{self.name} must give the same shapes and plain values on every proc, "
                    f"and gave {_essence(self.outcome)} and {_essence(other)}"
                )

    def issue(self, inputs: Sequence[Handle], values: Sequence[Any] = ()) -> Any:
        result, outputs, writes, reshaped = self.outcome
        outbox, count = self.outbox, len(inputs)
        refs = [handle._ref for handle in inputs]
        for meta, alias in outputs:
            if alias is None:
                refs.append(Ref(self.target, meta, Storage(self.state)))
            else:
                refs.append(Ref(self.target, meta, refs[alias].storage))
                refs[-1].storage.state = (refs[-1].storage.state | self.state) & ~KNOWN
        if (uses := scope.uses) is not None:
            uses.add(inputs)
            if (recording := scope.recording) is not None:
                recording.add(outbox, refs[:count], refs[count:])
        outbox.emit((self.id, site(), *[ref.id for ref in refs], *values))
        for index in writes:
            storage = refs[index].storage
            storage.state = (storage.state | self.state) & ~KNOWN
        for index, output in reshaped:
            rebind(inputs[index], refs[output])  # type: ignore[arg-type]
        if type(result) is Slot:
            return (
                inputs[result.index] if result.index < count else _view(refs, inputs, result.index, outputs)
            )
        if result is None:
            return None
        handles = [*inputs, *[_view(refs, inputs, index, outputs) for index in range(count, len(refs))]]
        return walk(lambda leaf: handles[leaf.index] if type(leaf) is Slot else leaf, result)


def _view(refs: list[Ref], inputs: Sequence[Any], index: int, outputs: Sequence[Any]) -> Any:
    alias = outputs[index - len(inputs)].alias
    if alias is not None and alias < len(inputs):
        return like(inputs[alias], refs[index])
    return placeholder(refs[index])


def like(base: torch.Tensor, ref: Ref) -> Any:
    """A placeholder that can be a view of `base`: autograd wants both or neither to be inference tensors."""
    if torch.is_inference_mode_enabled() == base.is_inference():
        return placeholder(ref)
    with torch.inference_mode(base.is_inference()):
        return placeholder(ref)


def _essence(outcome: Outcome) -> str:
    def show(leaf: Any) -> str:
        return "tensor" if type(leaf) is Slot else repr(leaf)

    return f"{walk(show, outcome.result)} with {[str(output.meta) for output in outcome.outputs]}"
