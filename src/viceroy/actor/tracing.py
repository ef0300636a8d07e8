"""While a trace is being recorded, each process sends the recorder what it does (inspection/_recorder.py)."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from viceroy._core import Kind, Message, QueueFull, Route

from ._channel import Port
from ._context import context
from ._ownership import by_id
from ._pickling import NOTHING
from .futures import running_loop

sink: Port[Any] | None = None  # The recorder's port. While there is none, a call pays only for this check.
_START_SECONDS = 30.0


def _forget_after_fork() -> None:
    global sink
    sink = None


os.register_at_fork(after_in_child=_forget_after_fork)


class Slice(NamedTuple):
    """One timed piece of work in a trace."""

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
    """Records the block as a slice. It yields the slice's details, to which the block may add."""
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
    """Wraps an endpoint's body, so that its slice is recorded before the reply leaves."""
    timer = timed("call", name, call=(*call.sender[1], call.port))

    def plain(*args: Any, **kwargs: Any) -> Any:
        with timer:
            return function(*args, **kwargs)

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        with timer:
            return await function(*args, **kwargs)

    return awaited if inspect.iscoroutinefunction(function) else plain


def await_own_procs() -> None:
    """Waits for the procs that this process has spawned. One that is not up yet would not hear of a trace."""
    meshes = [owned for owned in list(by_id.values()) if owned.mesh == owned.procs]
    pings = [Route(owned.members, Kind.CALL).call(NOTHING, True, _START_SECONDS) for owned in meshes]
    for ping, owned in zip(pings, meshes, strict=True):
        ping.wait(len(owned.proc_ranks), None)


def switch(to: list[Any] | None) -> bool:
    """Starts sending to that port, or stops. Returns whether it has sent None to the old sink, as the end."""
    global sink
    before, sink = sink, None
    if to:
        host, mesh, rank, port = to
        sink = Port((host, (mesh, rank)), port, return_undeliverable=False)
    elif before:
        before.send(None)
    return bool(before and not to)
