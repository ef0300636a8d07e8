"""Moves readings of the monotonic clock onto that of another host, or of another boot.

`time.perf_counter` reads the same clock. A number is taken for a reading only if the script's code assigns
one to its name and it lies in the clock's range, since either alone could take a sum of losses for one.
"""

from __future__ import annotations

import collections
import dis
import functools
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType
from typing import Any

from viceroy.ft._state import liveness

Reading = tuple[float, float, float]
"""The earliest monotonic time that the script can have seen, the present one, and the time of day."""

_CLOCKS = (time.monotonic, time.monotonic_ns, time.perf_counter, time.perf_counter_ns)
_SAME_ORIGIN_SECONDS = 1.0
_FURTHEST_DEADLINE_SECONDS = 30 * 86400

_earliest = [time.monotonic()]


def read() -> Reading:
    """For a snapshot."""
    return _earliest[0], time.monotonic(), time.time()


def _assignments(code: CodeType) -> Iterator[tuple[set[str], set[str], bool]]:
    """For each line that at most adds: the names that it reads, those that it sets, and whether it calls.

    A local variable's name ends in `@` and its code's id, since another function's may mean anything.
    """
    lines = collections.defaultdict(list)
    for each in dis.get_instructions(code):
        lines[each.positions and each.positions.lineno].append(each)
    for line in lines.values():
        if any(each.opname == "BINARY_OP" and each.argrepr not in ("+", "+=", "[]") for each in line):
            continue
        names = [
            (how, f"{name}@{id(code)}" if "FAST" in each.opname else name)
            for each in line
            for how, name in liveness.names_in(each)
        ]
        stored = {name for how, name in names if how == "STORE"}
        operations = {each.opname for each in line}
        if "STORE_SUBSCR" in operations:
            stored |= {
                each.argval for each in line if each.opname == "LOAD_CONST" and type(each.argval) is str
            }
        if "RETURN_VALUE" in operations and not stored:
            stored = {f"{code.co_name}()"}
        calls = any(each.startswith("CALL") for each in operations)
        yield {name for how, name in names if how == "LOAD"}, stored, calls


def _names_of_readings(codes: Iterable[CodeType], spaces: Iterable[Mapping[str, Any]]) -> set[str]:
    found = {f"{each.__name__}()" for each in _CLOCKS} | {"default_timer()"}
    for space in spaces:
        found |= {f"{name}()" for name, each in space.items() if any(each is one for one in _CLOCKS)}
    lines = [line for code in liveness.with_inner(codes) for line in _assignments(code)]
    while True:
        before = len(found)
        for loaded, stored, calls in lines:
            if any((f"{name.partition('@')[0]}()" if calls else name) in found for name in loaded):
                found |= stored
        if len(found) == before:
            break
    # Only the locals of the functions that are running are restored.
    running = {str(id(frame.f_code)) for frame, _ in traceback.walk_stack(None)}
    return found | {name for name, _, code in (each.partition("@") for each in found) if code in running}


class Shift:
    """Gives a reading from before `then` the age that it has by the time of day.

    `script` returns the script's code, and the globals of its modules.
    """

    def __init__(
        self, then: Reading, script: Callable[[], tuple[list[CodeType], list[dict[str, Any]]]]
    ) -> None:
        self._earliest, monotonic, of_day = then
        self._latest = monotonic + _FURTHEST_DEADLINE_SECONDS
        seconds = (time.monotonic() - time.time()) - (monotonic - of_day)
        self._seconds = seconds if abs(seconds) > _SAME_ORIGIN_SECONDS else 0.0
        self._names = functools.cache(lambda: _names_of_readings(*script()))
        _earliest[0] = min(_earliest[0], self._earliest + self._seconds)

    def __call__(self, name: object, value: Any) -> Any:
        """Any other value is returned as it is."""
        if not self._seconds or type(value) not in (int, float) or not value:
            return value
        unit = 10**9 if type(value) is int else 1
        if self._earliest * unit <= value <= self._latest * unit and name in self._names():
            return value + type(value)(self._seconds * unit)
        return value
