"""The steps that compute: operators and remote functions."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import io
import pickle
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch

from viceroy._base import torch_private

from ._executor import Executor, Op, Step
from ._failures import Failure
from ._meta import Grid, Meta, Outcome, Output, Slot, observe, walk


@dataclasses.dataclass(frozen=True, slots=True)
class Value:
    """Stands for an argument that is sent with each op: an index into its values."""

    index: int


def apply(operator: Any, args: Any, kwargs: Any, inputs: Sequence[Any], values: Sequence[Any]) -> Any:
    """Calls it with an input for each Slot in the arguments, and a value for each Value."""

    def fill(leaf: Any) -> Any:
        kind = type(leaf)
        return inputs[leaf.index] if kind is Slot else values[leaf.index] if kind is Value else leaf

    return operator(*walk(fill, args), **walk(fill, kwargs))


def unpack(data: bytes, resolve: Callable[[Any], Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return resolve(key)

    return Unpickler(io.BytesIO(data)).load()


def conform(name: str, expected: Outcome, found: Outcome, values: list[Any]) -> list[Any]:
    """Gives outputs the layouts that the controller assumes, since later views depend on them."""
    if len(expected.outputs) != len(found.outputs):
        raise TypeError(f"{name} made {len(values)} tensors, where {len(expected.outputs)} were predicted")
    return [_fit(name, *each) for each in zip(expected.outputs, found.outputs, values, strict=True)]


def _fit(name: str, expected: Output, found: Output, value: Any) -> Any:
    want, got = expected.meta, found.meta
    if want is None and got is None:
        return value
    if want is None or got is None or str(want) != str(got):
        raise TypeError(f"{name} gave {got or 'an OpaqueRef'}, where {want or 'an OpaqueRef'} was predicted")
    same = all(a == b or size == 1 for a, b, size in zip(want.stride, got.stride, want.shape, strict=True))
    fits = (same and (want.conj, want.neg) == (got.conj, got.neg)) or 0 in want.shape
    # Some derivatives give a zero tensor, which has no memory and cannot be written to.
    if torch_private.is_zero_tensor(value):
        return Meta.dense(want.shape, want.dtype, want.device).blank(zeroed=True)
    if want.placements is not None or (fits if found.alias is None else expected.alias is not None):
        return value.detach() if value.requires_grad else value
    return want.blank().copy_(value.detach())


@dataclasses.dataclass(kw_only=True, eq=False)
class Call(Step):
    agrees: bool = False  # Whether the procs first tell each other of any failed input.
    tried: list[Any] | None = None  # The outputs of a trial, which the next op takes.

    def compute(self, inputs: list[Any], values: Op) -> Any:
        raise NotImplementedError

    def observe(self, op: Op, values: Op) -> tuple[Outcome, list[Any]]:
        if self.agrees:
            self.executor.agree(self.grid, self.executor.failure_of(self.inputs(op)))
        inputs = self.executor.read(self.inputs(op))
        return observe(lambda own: self.compute(own, values), inputs, exact=isinstance(self, Operator))

    def run(self, op: Op) -> None:
        self.run_checked(op)

    def run_checked(self, op: Op) -> bool:
        """Returns whether the outputs were exactly as predicted."""
        if (outputs := self.tried) is None:
            found, made = self.observe(op, op[2 + self.count + len(self.outcome.outputs) :])
            outputs = conform(self.name, self.outcome, found, made)
        else:
            made, self.tried = outputs, None
        self.executor.values.update(zip(self.outputs(op), outputs, strict=True))
        return all(a is b for a, b in zip(made, outputs, strict=True))


def trial(op: Op, values: Op, executor: Executor) -> Outcome | Failure:
    """Runs a call whose outcome the controller cannot predict, and describes it."""
    step: Call = executor.values[op[0]]
    try:
        found, step.tried = step.observe(op, values)
    except BaseException as error:
        failure = Failure.of(error, step.name, executor.rank, op[1])
        executor.taint([op[2 + index] for index in step.outcome.writes], failure)
        return failure
    step.tried = [value.detach() if getattr(value, "requires_grad", False) else value for value in step.tried]
    step.outcome = found._replace(writes=step.outcome.writes or found.writes)
    return step.outcome


@dataclasses.dataclass(kw_only=True, eq=False)
class Operator(Call):
    """`name` is an operator's, such as "aten.add.Tensor"."""

    arguments: bytes  # (args, kwargs), with a Slot or a Value for whatever varies.
    module: str | None = None  # Importing it defines a custom operator.

    @functools.cached_property
    def parts(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        if self.module:
            with contextlib.suppress(ImportError):  # The proc may have the operator from elsewhere.
                importlib.import_module(self.module)
        try:
            operator: Any = functools.reduce(getattr, self.name.split("."), torch.ops)
        except AttributeError:
            raise LookupError(f"this proc has no {self.name}; preload the module that defines it") from None
        args, kwargs = pickle.loads(self.arguments)
        return torch_private.kernel_of(operator), args, kwargs

    def compute(self, inputs: list[Any], values: Op) -> Any:
        return apply(*self.parts, inputs, values)

    def run(self, op: Op) -> None:
        if self.run_checked(op) and not self.outcome.reshaped:
            vars(self)["run"] = self.compile()

    def compile(self) -> Callable[[Op], None]:
        """Makes a one-line function for later ops, which have the first one's layouts and need no checks."""
        constants: list[Any] = []
        first_value = 2 + self.count + len(self.outcome.outputs)
        assigned: set[int] = set()

        def source(leaf: Any) -> str:
            if type(leaf) is list and any(type(item) in (Slot, Value) for item in leaf):
                return f"[{', '.join(map(source, leaf))}]"
            if type(leaf) is Slot:
                return f"v[op[{2 + leaf.index}]]"
            if type(leaf) is Value:
                return f"op[{first_value + leaf.index}]"
            constants.append(leaf)
            return f"c[{len(constants) - 1}]"

        def target(leaf: Any) -> str:
            if isinstance(leaf, tuple | list):
                return f"[{', '.join(map(target, leaf))}]"
            if type(leaf) is not Slot or leaf.index < self.count or leaf.index in assigned:
                return "_"
            assigned.add(leaf.index)
            return source(leaf)

        function, args, kwargs = self.parts
        listed = [*map(source, args), *(f"**{{{key!r}: {source(arg)}}}" for key, arg in kwargs.items())]
        line = f"{target(self.outcome.result)} = f({', '.join(listed)})"
        return _binder(line)(function, self.executor.values, constants)


@functools.lru_cache(maxsize=4096)
def _binder(line: str) -> Callable[..., Callable[[Op], None]]:
    names: dict[str, Any] = {}
    exec(compile(f"def bind(f, v, c):\n def run(op): {line}\n return run", "<operator>", "exec"), names)
    bind: Callable[..., Callable[[Op], None]] = names["bind"]
    return bind


@dataclasses.dataclass(kw_only=True, eq=False)
class RandomOperator(Operator):
    """An op's last two values are its ticket, and whether checkpoint is recomputing it."""

    @functools.cached_property
    def described(self) -> str:
        return f"{self.name}{self.parts[1:]}"

    def compute(self, inputs: list[Any], values: Op) -> Any:
        return self._drawing(inputs, values, lambda: Operator.compute(self, inputs, values))

    def compile(self) -> Callable[[Op], None]:
        run, read = super().compile(), self.executor.read
        return lambda op: self._drawing(read(self.inputs(op)), op, lambda: run(op))

    def _drawing(self, inputs: list[Any], values: Op, function: Callable[[], Any]) -> Any:
        device = self.parts[2].get("device") or (inputs[0].device if inputs else torch.device("cpu"))
        what = self.described, *[tensor.shape for tensor in inputs]
        with self.executor.generators.drawing(device.type, *self.executor.ticket(*values[-2:]), what):
            return function()


@dataclasses.dataclass(kw_only=True, eq=False)
class Function(Call):
    """An op's values are the pickles of the function and of its arguments."""

    has_groups: bool = False
    ignores_result: bool = False
    recomputing: bool = False

    def compute(self, inputs: list[Any], values: Op) -> Any:
        again = self.recomputing or self.executor.recomputing
        with self.executor.generators.forbidden(self.name) if again else contextlib.nullcontext():
            result = call_function(self.executor, self.grid, inputs, *values)
        return None if self.ignores_result else result

    def observe(self, op: Op, values: Op) -> tuple[Outcome, list[Any]]:
        attempt = functools.partial(super().observe, op, values)
        found: tuple[Outcome, list[Any]]
        found = (
            together(self.executor, self.grid, self.name, op[1], attempt) if self.has_groups else attempt()
        )
        return found


def _purpose(executor: Executor, grid: Grid) -> str:
    return f"{executor.stream}/{hash(grid.ranks + grid.sizes)}{grid.labels}/{executor.generations[grid]}"


def call_function(
    executor: Executor, grid: Grid, inputs: Sequence[Any], function: bytes, arguments: bytes
) -> Any:
    def resolve(key: Any) -> Any:
        if isinstance(key, int):
            return inputs[key]
        return executor.groups.get(_purpose(executor, grid), grid.along(key, executor.rank))

    target, (args, kwargs) = unpack(function, resolve), unpack(arguments, resolve)
    target = pkgutil.resolve_name(target) if isinstance(target, str) else target
    executor.generators.note_call(target)
    return target(*args, **kwargs)


def together(executor: Executor, grid: Grid, name: str, site: int, attempt: Callable[[], Any]) -> Any:
    """Runs a function that has collectives of its own. If it raises on one proc, it fails on all."""
    result, failure, purpose = None, None, _purpose(executor, grid)
    try:
        result = attempt()
    except BaseException as error:
        failure = Failure.of(error, name, executor.rank, site)
    if failure:
        executor.groups.discard(purpose)
    try:
        executor.agree(grid, failure)
    except Exception:
        executor.groups.discard(purpose)
        executor.generations[grid] += 1
        raise
    return result


@dataclasses.dataclass(kw_only=True, eq=False)
class Alias(Step):
    """Gives each input a second number."""

    def run(self, op: Op) -> None:
        values, failures = self.executor.values, self.executor.failures
        for old, new in zip(self.inputs(op), self.outputs(op), strict=True):
            table: dict[int, Any] = values if old in values else failures
            if old in table:
                table[new] = table[old]

    def involves(self, rank: int) -> bool:
        return True  # The inputs may be on several meshes.


@dataclasses.dataclass(kw_only=True, eq=False)
class Rank(Step):
    dims: tuple[str, ...]

    def run(self, op: Op) -> None:
        index, point = 0, self.grid.points()[self.executor.rank]
        for dim in self.dims:
            index = index * self.grid.sizes[self.grid.labels.index(dim)] + point[dim]
        self.executor.values[op[2]] = torch.tensor(index)
