"""Code that travels by value: its source text for remote tracebacks, and what stops it from travelling."""

from __future__ import annotations

import inspect
import linecache
import marshal
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from ._actor import EndpointProperty

Sources = dict[str, list[str]]

_INSTALLED = os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep


def is_users(file: str) -> bool:
    """Whether the file is the user's own: neither Python's, nor Viceroy's, nor an installed package's."""
    return not file.startswith(_INSTALLED) and "-packages/" not in file


def users_files(modules: set[str]) -> list[str]:
    """The files of those modules that are the user's own."""
    files = [getattr(sys.modules.get(name), "__dict__", {}).get("__file__") for name in modules]
    return [file for file in files if isinstance(file, str) and is_users(file)]


def _functions(cls: type) -> Iterator[FunctionType]:
    for member in vars(cls).values():
        function = member._method if isinstance(member, EndpointProperty) else member
        if isinstance(function, FunctionType):
            yield function


def _fails(value: object) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return True
    return False


def _suspects(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield from ((f"argument {key}", value) for key, value in (*enumerate(args), *kwargs.items()))
    for base in filter(_fails, cls.__mro__):
        for function in _functions(base):
            used = inspect.getclosurevars(function)
            for name, value in {**used.globals, **used.nonlocals}.items():
                if value is not cls and value is not base:
                    yield f"{function.__qualname__} refers to `{name}`", value
        yield from (
            (f"{base.__name__}.{name}", value) for name, value in vars(base).items() if name[0] != "_"
        )


def find_unpicklable(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Names the argument or variable that keeps an actor from being pickled.

    Pickle itself names only the type that it refuses, which may be far from anything that the user wrote.
    """
    return next((what for what, value in _suspects(cls, args, kwargs) if _fails(value)), None)


def sources_of(cls: type) -> Sources:
    """The text of the files that define the class, if those are the main script."""
    bases = [base for base in cls.__mro__ if base.__module__ == "__main__"]
    files = {function.__code__.co_filename for base in bases for function in _functions(base)}
    return {file: lines for file in files if (lines := linecache.getlines(file))}


def remember(sources: Sources) -> None:
    """Lets this process's tracebacks show the lines of source files that it does not have."""
    for file, lines in sources.items():
        if not os.path.exists(file):
            # With no modification time, linecache never checks the entry against the disk.
            linecache.cache[file] = (sum(map(len, lines)), None, lines, file)


def unsaved_lines(file: str) -> list[str] | None:
    """The text of a notebook's cell, which is on no disk."""
    entry = linecache.cache.get(file, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def load_code(data: bytes, lines: list[str] | None) -> CodeType:
    """Rebuilds a code object that was sent with its source lines, if those are on no disk."""
    code: CodeType = marshal.loads(data)
    if lines:
        remember({code.co_filename: lines})
    return code
