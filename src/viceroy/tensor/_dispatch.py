"""Turns each of torch's operators into an op. Only their schemas and fake kernels say what they do."""

from __future__ import annotations

import functools
import pickle
from typing import Any

import torch

from viceroy._base import torch_private

from ._calls import Operator, RandomOperator, Value, apply
from ._dtensors import ShardedOperator, ShardedRandomOperator
from ._engine import BYTES_PER_OP
from ._fetch import check_may_wait, common_value
from ._meta import Meta, Outcome, Slot, walk
from ._plans import Plan, check_writes, like, place_of, plans, predict, remember, state_of
from ._random import draw, is_recomputing
from ._scope import misuse, scope
from ._tensor import KNOWN, MIXED, VARIES, Tensor

aten = torch.ops.aten

_NUMBERS = (int, float, bool, complex)
_UNPREDICTABLE = (*torch_private.FAKE_TENSOR_REFUSALS, NotImplementedError)


class _Schema:
    def __init__(self, func: Any) -> None:
        declared = torch_private.schema_of(func)
        arguments = declared.arguments
        self.names = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self.random = torch.Tag.nondeterministic_seeded in func.tags
        # With no result and no `out` to resize, an operator has no shape to predict.
        self.only_updates = (
            bool(self.written) and not declared.returns and not any(a.is_out for a in arguments)
        )
        # A number that is an operand, or sets an update such as an optimizer's, changes no shape. Such
        # numbers travel with each op, so that a new learning rate needs no new plan.
        kinds = {"Tensor", "number", "Optional[number]", "List[number]"}
        if not declared.returns:
            kinds.add("float")
        has_operand = any("Tensor" in str(a.type) and not a.kwarg_only for a in arguments)
        self.free = {a.name: has_operand and str(a.type) in kinds for a in arguments}
        self.free_at = list(self.free.values())
        self.special = _SPECIAL.get(func)


class _Call:
    """Sorts a call's arguments into the key of its plan, distributed inputs and values."""

    __slots__ = ("has_local", "inputs", "key", "values")

    def __init__(self, schema: _Schema, args: Any, kwargs: Any) -> None:
        self.key: list[Any] = [schema, scope.stream, scope.mesh, torch.get_default_dtype()]
        self.inputs: list[Tensor] = []
        self.values: list[Any] = []
        self.has_local = False
        self.scan(args, schema.free_at)
        if kwargs:
            self.key += kwargs
            self.scan(kwargs.values(), [schema.free[name] for name in kwargs])

    def scan(self, args: Any, frees: Any) -> None:
        key = self.key
        for arg, free in zip(args, frees):  # noqa: B905  (defaults are left out)
            kind = type(arg)
            if kind is Tensor:
                ref = arg._ref
                key += ref.meta, ref.place, ref.storage.state
                self.inputs.append(arg)
            elif kind in _NUMBERS:
                if free:
                    key.append(kind)
                    self.values.append(arg)
                else:
                    key.append(repr(arg))  # Equality confuses 1 with True, and 0.0 with -0.0.
            elif kind is list or kind is tuple:
                if arg and type(arg[0]) is int and not free:
                    key.append(tuple(arg))
                else:
                    key.append(len(arg))
                    self.scan(arg, [free] * len(arg))
            elif isinstance(arg, torch.Tensor):
                key += arg.dtype, arg.shape, arg.device
                self.values.append(arg)
                self.has_local = True
            else:
                key.append(arg)


_schema_of = functools.cache(_Schema)


def dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    schema = _schema_of(func)
    if schema.special and (result := schema.special(*args)) is not NotImplemented:
        return result
    call = _Call(schema, args, kwargs)
    if not call.inputs and (call.has_local or scope.mesh is None or func.namespace == "profiler"):
        if scope.recording:
            if schema.written and scope.mesh:
                raise RuntimeError(f"{func} changes a local tensor, which a replay would not do again")
            scope.recording.add_local(call.values)
        return func(*args, **kwargs or {})
    return _issue(func, schema, call, args, kwargs or {})


def _issue(func: Any, schema: _Schema, call: _Call, args: Any, kwargs: Any) -> Any:
    if call.has_local:
        if scope.recording:
            scope.recording.add_local(call.values)
        call.values = [_snapshot(v) if isinstance(v, torch.Tensor) else v for v in call.values]
    if (plan := plans.get(key := tuple(call.key))) is None:
        plan = _plan(func, schema, call, args, kwargs, key)
    elif plan.draws:
        call.values += _ticket()
    result = plan.issue(call.inputs, call.values)
    if plan.folds and not scope.recording:
        _fold(func, call, args, kwargs)
    return result


def _ticket() -> tuple[int, bool]:
    (ticket,) = draw(1)
    if scope.recording:
        scope.recording.tickets[ticket] = None
    return ticket, is_recomputing()


def _draws(func: Any, schema: _Schema, args: Any, kwargs: Any) -> bool:
    """Whether the call draws random numbers. Attention is tagged as random even with its dropout off."""
    if not schema.random or func.namespace != "aten":
        return schema.random
    given = {
        a.name: a.default_value for a in torch_private.schema_of(func).arguments if a.has_default_value()
    }
    given |= dict(zip(schema.names, args, strict=False)) | kwargs
    return all(given.get(name) != 0 for name in ("dropout_p", "train", "training"))


def _snapshot(tensor: torch.Tensor) -> torch.Tensor:
    with torch_private.without_dispatch():
        return tensor.detach().resolve_conj().resolve_neg().clone()


def _fold(func: Any, call: _Call, args: Any, kwargs: Any) -> None:
    """Applies the op to the controller's copies of known scalars.

    Optimizers count steps in a scalar and read it back, which would otherwise wait for the procs.
    """
    args, kwargs = walk(lambda a: a._ref.storage.constant if type(a) is Tensor else a, (args, kwargs))
    with torch_private.without_dispatch():
        func(*args, **kwargs)
    for tensor in call.inputs:
        tensor._ref.storage.state |= KNOWN


def _template(func: Any, schema: _Schema, args: Any, kwargs: Any) -> tuple[Any, Any, tuple[int, ...]]:
    """The arguments with a Slot or Value wherever _Call took one out, and the slots that are written to."""
    slots, values, writes = 0, 0, []

    def mark(name: str, arg: Any) -> Any:
        nonlocal slots, values
        if isinstance(arg, list | tuple):
            return [mark(name, item) for item in arg]
        if type(arg) is Tensor:
            writes.extend([slots] * (name in schema.written))
            return Slot((slots := slots + 1) - 1)
        if isinstance(arg, torch.Tensor):
            is_scalar = arg.dim() == 0 and arg.device.type == "cpu" and name not in schema.written
            if not is_scalar and func is not aten.lift_fresh_copy.default:
                raise misuse(
                    f"{func} mixes distributed tensors with a local one of shape {list(arg.shape)}; "
                    "make that while the mesh is active, or send it with to_mesh(tensor, procs)"
                )
        elif isinstance(arg, torch.Generator | torch.UntypedStorage | torch.ScriptObject):
            raise misuse(f"{func} was given a {type(arg).__name__}, which exists only in this process")
        elif not (type(arg) in _NUMBERS and schema.free[name]):
            return torch.device(arg.type) if isinstance(arg, torch.device) else arg
        return Value((values := values + 1) - 1)

    marked = [mark(name, arg) for name, arg in zip(schema.names, args, strict=False)]
    return marked, {name: mark(name, arg) for name, arg in kwargs.items()}, tuple(writes)


def _plan(func: Any, schema: _Schema, call: _Call, args: Any, kwargs: Any, key: Any) -> Plan:
    name, inputs = str(func), call.inputs
    place = place_of(name, inputs)
    args, kwargs, writes = _template(func, schema, args, kwargs)
    check_writes(name, inputs, writes)

    def on_fakes(fakes: list[Any]) -> Any:
        if func is aten.lift_fresh_copy.default:
            return torch.empty_strided(
                call.values[0].shape, call.values[0].stride(), dtype=call.values[0].dtype
            )
        return apply(func, args, kwargs, fakes, call.values)

    outcome: Outcome | None
    try:
        outcome = predict(on_fakes, inputs, exact=True)
    except _UNPREDICTABLE:
        outcome = Outcome() if schema.only_updates else None
    if outcome is None:
        check_may_wait(name)
    if outcome and "dtype" in schema.names[len(args) :] and not inputs and len(outcome.outputs) == 1:
        # The procs do not share this process's default dtype.
        kwargs["dtype"] = outcome.outputs[0].meta.dtype  # type: ignore[union-attr]
    if draws := _draws(func, schema, args, kwargs):
        call.values += _ticket()
    state = state_of(inputs) | (VARIES if draws else 0)
    sharded = any(tensor._ref.meta.placements is not None for tensor in inputs)
    if sharded:
        _check_sharded(name, inputs, writes)
        state = MIXED
    plain, random = (ShardedOperator, ShardedRandomOperator) if sharded else (Operator, RandomOperator)
    step = (random if draws else plain)(
        name=name,
        grid=place.mesh.grid,
        count=len(inputs),
        outcome=(Outcome() if sharded or not outcome else outcome)._replace(writes=writes),
        arguments=pickle.dumps((args, kwargs)),
        module=torch_private.defining_module(func),
    )
    plan = Plan(place, step, state)
    plan.draws = draws
    if sharded or not outcome:
        plan.try_out(inputs, tuple(call.values))
    elif writes and not (outcome.outputs or schema.random):
        plan.folds = all(tensor._ref.storage.state & KNOWN for tensor in inputs)
    return remember(key, plan) if outcome else plan


def _check_sharded(name: str, inputs: list[Tensor], writes: tuple[int, ...]) -> None:
    """An unsharded input counts as the same whole tensor on each proc, so it may not vary or be written."""
    for index, tensor in enumerate(inputs):
        if tensor._ref.meta.placements is None and (index in writes or tensor._ref.storage.state & VARIES):
            what = "writes a sharded result to a tensor that is not sharded"
            if index not in writes:
                what = "mixes a sharded tensor with one that may differ between procs"
            raise misuse(f"{name} {what}; shard() that one, or use full_tensor() on the other")


def _detach(tensor: Any) -> Any:
    """Detaches on the controller alone, since workers have no autograd."""
    if type(tensor) is not Tensor:
        return NotImplemented
    if scope.uses:
        scope.uses.add([tensor])
    return like(tensor, tensor._ref)


def _lift(tensor: Any) -> Any:
    """Sends a local tensor to the active mesh. `torch.tensor(data)` calls this last."""
    if type(tensor) is Tensor:
        return tensor
    if scope.mesh is None:
        return NotImplemented
    func = aten.lift_fresh_copy.default
    schema = _schema_of(func)
    call = _Call(schema, (tensor,), None)
    call.key.append(Meta.of(tensor))
    scope.mesh.on(scope.stream).outbox.weigh(tensor.nbytes // BYTES_PER_OP)
    lifted = _issue(func, schema, call, (tensor,), {})
    if tensor.dim() == 0 and not scope.recording:
        lifted._ref.storage.constant = _snapshot(tensor)
        lifted._ref.storage.state |= KNOWN
    return lifted


def _item(tensor: Any) -> Any:
    if type(tensor) is not Tensor:
        return NotImplemented
    storage = tensor._ref.storage
    known = storage.state & KNOWN and not scope.recording
    return (storage.constant if known else common_value(tensor)).item()


_SPECIAL: dict[Any, Any] = {
    aten.detach.default: _detach,
    aten.lift_fresh.default: _lift,
    torch_private.ITEM_OPERATOR: _item,
}
