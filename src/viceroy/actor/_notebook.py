"""Interrupts a notebook's cell. A SIGINT that lands in the kernel's own code loses the cell's reply."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
import traceback
from types import FrameType
from typing import Any

from .futures import running_loop

_SIGNAL = signal.SIGRTMIN + 12
_last = -1, -1e9  # The cell that was last interrupted, and when.


def _shell() -> Any:
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    return shell if hasattr(shell, "kernel") else None


def is_kernel() -> bool:
    return _shell() is not None


def _in_cell(frame: FrameType | None) -> bool:
    names = _shell().user_global_ns
    return any(
        each.f_globals is names and each.f_code.co_name == "<module>"
        for each, _ in traceback.walk_stack(frame)
    )


def _on_signal(_number: int, frame: FrameType | None) -> None:
    global _last
    # Between cells the kernel ignores SIGINT. For a cell with an `await`, it has a handler that cancels it.
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or (handler is signal.default_int_handler and not _in_cell(frame)):
        return
    # Ranks tend to fail together, and a second interrupt would cut `finally` blocks short.
    cell, now = _shell().execution_count, time.monotonic()
    if cell == _last[0] and now - _last[1] < 2:
        return
    _last = cell, now
    handler(signal.SIGINT, frame)
    if loop := running_loop():  # That handler does not wake it.
        loop.call_soon_threadsafe(lambda: None)


def prepare() -> None:
    if is_kernel():
        with contextlib.suppress(ValueError):  # The runtime is being started from another thread.
            signal.signal(_SIGNAL, _on_signal)


def interrupt_cell() -> None:
    """Interrupts the running cell, if there is one. Any thread may call it."""
    if signal.getsignal(_SIGNAL) is _on_signal:
        signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
