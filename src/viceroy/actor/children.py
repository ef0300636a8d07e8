"""Lets a proc's children under `multiprocessing`, such as a data loader's workers, run its code."""

from __future__ import annotations

import functools
import io
import sys
import types
from collections.abc import Callable
from multiprocessing import reduction, spawn
from typing import Any

from ._launch import FIND_VICEROY
from ._pickling import Pickler


class _Call:
    """Whoever unpickles this makes the call."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def repeat_in_children(function: Callable[..., object], *arguments: object) -> None:
    """Has each child that is not a plain fork make this call before it imports the main module."""
    prepare = spawn.get_preparation_data

    def with_call(name: str) -> dict[str, Any]:
        # The child takes on this process's `sys.path` only after it has unpickled all of this.
        calls = _Call(exec, FIND_VICEROY, {}), _Call(function, *arguments)
        return {**prepare(name), f"{function.__module__}.{function.__name__}": calls}

    spawn.get_preparation_data = with_call


def _has_name(value: type | types.FunctionType) -> bool:
    """Whether pickle finds it by name. A script's own `__main__` counts, since a child imports that."""
    module: Any = sys.modules.get(value.__module__)
    return (
        functools.reduce(lambda at, name: getattr(at, name, None), value.__qualname__.split("."), module)
        is value
    )


def _reduce(pickler: Any, value: Any) -> Any:
    kind = type(value)
    if kind is types.FunctionType or issubclass(kind, type):
        if _has_name(value):
            return NotImplemented
        if not hasattr(
            pickler, "by_value"
        ):  # One for the whole pickle, so that functions share their globals.
            pickler.by_value = Pickler(io.BytesIO())
        return pickler.by_value.reducer_override(value)
    if kind in pickler.dispatch_table or not hasattr(pickler, "by_value"):
        return NotImplemented
    if kind is types.CodeType:
        return pickler.by_value.reducer_override(value)
    reduce = Pickler.dispatch_table.get(kind)  # For the parts of functions and classes, such as cells.
    return reduce(value) if reduce else NotImplemented


def send_code_by_value() -> None:
    """Lets `multiprocessing` pickle code from the client's `__main__`, which is in no module here."""
    if "reducer_override" not in vars(reduction.ForkingPickler):
        reduction.ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]
        repeat_in_children(send_code_by_value)
