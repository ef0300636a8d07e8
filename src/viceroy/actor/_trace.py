"""While a trace is being recorded, each process sends the recorder what it does (inspection/_recorder.py)."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from viceroy._core import Message, QueueFull

from ._channel import Port
from ._context import context
from ._future import running_loop

sink: Port[Any] | None = None  # To look at this is all that a call pays otherwise.


class Slice(NamedTuple):
    kind: str  # "send", "call", "span" or "log".
    name: str
    start: int  # In nanoseconds of Unix time.
    end: int
    proc: tuple[int, int]
    proc_name: str
    thread: tuple[int, str]
    task: int  # Slices of one thread nest only if they share this.
    details: dict[str, Any]


def _task() -> int:
    return id(sys.modules["asyncio"].current_task()) if running_loop() else 0


@contextlib.contextmanager
def timed(kind: str, name: str, **details: Any) -> Iterator[dict[str, Any]]:
    start = time.time_ns()
    try:
        yield details
    except BaseException as error:
        details["error"] = type(error).__name__
        raise
    finally:
        end, proc, thread = time.time_ns(), context().actor_instance.proc, threading.current_thread()
        where = proc._address()[1], proc._name, (thread.ident or 0, thread.name), _task()
        with contextlib.suppress(QueueFull):
            if port := sink:
                port.send((kind, name[:1000], start, end, *where, details))


def around(function: Callable[..., Any], name: str, call: Message) -> Callable[..., Any]:
    """An endpoint's body, recorded before the reply leaves."""
    timer = timed("call", name, call=(*call.sender[1], call.port))

    def plain(*args: Any, **kwargs: Any) -> Any:
        with timer:
            return function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with timer:
            return await function(*args, **kwargs)

    return awaited if inspect.iscoroutinefunction(function) else plain


def switch(to: list[Any] | None) -> bool:
    """Returns whether it has sent a last word, None, to the sink that it had."""
    global sink
    before, sink = sink, None
    if to:
        host, mesh, rank, port = to
        sink = Port((host, (mesh, rank)), port, return_undeliverable=False)
    elif before:
        before.send(None)
    return bool(before and not to)
