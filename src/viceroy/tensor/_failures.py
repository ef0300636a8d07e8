"""An error on a worker, and the place in the controller's program that it is traced back to."""

from __future__ import annotations

import dataclasses
import itertools
import os
import sys
import time
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from viceroy.actor import ActorError

_DEPTH = 20
_SITES = 1 << 15
_HERE = os.path.dirname(__file__)

_numbers: dict[tuple[int, ...], int] = {}
_stacks: dict[int, list[tuple[CodeType, int]]] = {}  # Holding the code keeps its id() from being reused.
_next_number = itertools.count(1).__next__


def site() -> int:
    """A number for the caller's stack. Every operation has one, so this looks up no lines."""
    key: list[int] = []
    frame: FrameType | None = sys._getframe(3)
    for _ in range(_DEPTH):
        if frame is None:
            break
        key += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    if (number := _numbers.get(found := tuple(key))) is None:
        if len(_numbers) >= _SITES:
            _stacks.pop(_numbers.pop(next(iter(_numbers))), None)
        number = _numbers[found] = _next_number()
        frames = itertools.islice(traceback.walk_stack(sys._getframe(3)), _DEPTH)
        _stacks[number] = [(frame.f_code, line) for frame, line in frames]
    return number


def _format_site(number: int) -> str:
    frames = [
        traceback.FrameSummary(code.co_filename, line, code.co_name)
        for code, line in reversed(_stacks.get(number, ()))
        if os.path.dirname(code.co_filename) != _HERE
    ]
    return "".join(traceback.format_list(frames)) or "  (no longer known)\n"


@dataclasses.dataclass(frozen=True)
class Failure:
    """Stands on a worker for a tensor that could not be computed."""

    rank: int
    site: int
    error: ActorError
    time: float

    @staticmethod
    def of(error: BaseException, what: str, rank: int, site: int) -> Failure:
        if isinstance(error, Tainted):
            return error.failure
        wrapped = error if isinstance(error, ActorError) else ActorError(error, f"{what} failed.")
        # The frames would keep tensors and process groups alive.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        return Failure(rank, site, wrapped, time.time())


def first_failure(values: Iterable[Any]) -> Failure | None:
    """The earliest Failure among the values. Later ones may be mere consequences."""
    return min((value for value in values if isinstance(value, Failure)), key=lambda f: f.time, default=None)


class Tainted(Exception):
    """Passes an input's failure on to the outputs."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(f"it depends on a failure on rank {failure.rank}: {failure.error}")
        self.failure = failure


class RemoteException(Exception):
    """The value depends on an operation that raised `exception` on the proc of this `rank`."""

    def __init__(self, failure: Failure, controller_traceback: str | None = None) -> None:
        super().__init__(failure, controller_traceback or _format_site(failure.site))
        self.exception, self.rank = failure.error.exception, failure.rank
        self.controller_traceback: str = self.args[1]
        self.worker_traceback = failure.error.exception_formatted

    def __str__(self) -> str:
        return (
            f"{self.args[0].error.message} The controller issued it at (most recent call last):\n"
            f"{self.controller_traceback}On the proc of rank {self.rank}:\n{self.worker_traceback}"
        )
