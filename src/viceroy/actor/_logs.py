"""Brings procs' output to the process that owns them."""

from __future__ import annotations

import contextlib
import logging
import re
import sys
import threading
import time
import warnings
from typing import TYPE_CHECKING

from viceroy._core import ANY, HostCommand, Kind, Queue

from ._actor import Actor, endpoint
from .futures import Future, Joined

if TYPE_CHECKING:
    from ._procs import ProcMesh


class _Levels(Actor):
    @endpoint
    def set(self, level: int) -> None:
        logging.basicConfig(format="%(message)s")
        logging.getLogger().setLevel(level)


class _Printer:
    """Prints each line with its origin or, with a window, one of each kind with a count."""

    def __init__(self, procs: ProcMesh) -> None:
        self.procs, self.queue = procs, Queue.open()
        self.window: float | None = None
        self._due = 0.0
        self._similar: dict[tuple[int, str], tuple[str, int]] = {}
        self._lock = threading.Lock()
        _printers[procs._id] = self
        threading.Thread(target=self._run, name="viceroy-logs", daemon=True).start()

    def _run(self) -> None:
        while self.procs._id in _printers:
            self.queue.wait(ANY, max(self._due - time.monotonic(), 0) if self._similar else None)
            self.print(everything=False)

    def print(self, everything: bool) -> None:
        with self._lock:
            while message := self.queue.pop(ANY):
                text = message.raw.decode(errors="replace")
                for line in text[1:].split("\n")[:-1]:
                    self._add(int(text[0]), message.rank, line)
            if everything or time.monotonic() >= self._due or len(self._similar) > 10_000:
                for (stream, _), (line, count) in self._similar.items():
                    _write(stream, f"[{count} similar log lines] {line}")
                self._similar.clear()

    def _add(self, stream: int, rank: int, line: str) -> None:
        if self.window is None:
            return _write(stream, f"[{self.procs._name}] [{rank}] {line}")
        if not self._similar:
            self._due = time.monotonic() + self.window
        key = stream, re.sub(r"\d+", "", line)
        first, count = self._similar.get(key, (line, 0))
        self._similar[key] = first, count + 1

    def redirect(self, port: int) -> Future[None]:
        """Ready once all that the procs have written so far is printed."""
        procs = self.procs
        synced = procs._command(procs._shape.ranks(), lambda _: [HostCommand.stream(procs._id, port)])
        return Joined([synced], lambda: self.print(everything=True))


_printers: dict[int, _Printer] = {}


def _write(stream: int, line: str) -> None:
    print(line + "\n", end="", file=sys.stdout if stream == 1 else sys.stderr, flush=True)  # In one write.


def _flush_after_cell(*_: object) -> None:
    for printer in list(_printers.values()):
        printer.redirect(printer.queue.id)._block(10)


def _remove(printer: _Printer) -> None:
    _printers.pop(printer.procs._id, None)
    printer.print(everything=True)
    printer.queue.push_urgent(Kind.VALUE, "")


async def set_options(procs: ProcMesh, stream: bool, window: float | None, level: int) -> None:
    if not 0 <= level <= 255:
        raise ValueError(f"a log level is from 0 to 255, not {level}")
    if window is not None and not stream:
        raise RuntimeError("cannot set an aggregation window without streaming to the client")
    levels = procs.spawn("log_levels", _Levels)
    await levels.set.call(level)
    with contextlib.suppress(TimeoutError):
        await levels.stop()
    printer = _printers.get(procs._id)
    if stream and not procs._captured:
        warnings.warn(
            "streaming needs configure(enable_log_forwarding=True) before spawn_procs", stacklevel=3
        )
    elif stream:
        printer = printer or _Printer(procs)
        await printer.redirect(printer.queue.id)
        printer.window = window
        if shell := "IPython" in sys.modules and sys.modules["IPython"].get_ipython():
            shell.events.register("post_run_cell", _flush_after_cell)
    elif printer:
        await printer.redirect(0)
        _remove(printer)


def flush_after(procs: ProcMesh, gone: Future[None]) -> Future[None]:
    printer = _printers.get(procs._id)
    return Joined([gone], lambda: _remove(printer)) if printer else gone
