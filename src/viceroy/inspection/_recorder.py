"""Collects the slices that every proc sends while a trace is on (actor/tracing.py)."""

import contextlib
import json
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from viceroy.actor import Channel, PortReceiver
from viceroy.actor.tracing import Slice

from . import _perfetto
from .survey import all_addresses, survey

_MOST_SLICES = 250_000
_END_SECONDS = 10.0


def _switch(to: list[Any] | None) -> int:
    """Tells every proc to start or stop tracing. Returns how many have sent the end of their trace."""
    hosts = survey(all_addresses(), f"trace {json.dumps(to)}").get()
    return sum(bool(proc.answer and proc.answer["closed"]) for host in hosts for proc in host.procs)


class _Recorder:
    def __init__(self) -> None:
        self._busy = threading.Lock()
        self._changed = threading.Condition()
        self._address: list[Any] = []
        self._slices: list[Slice] | None = None
        self._ended_traces = self._dropped = 0

    def _collect(self, receiver: PortReceiver[Any]) -> None:
        while True:
            sent = receiver.recv().get()
            with self._changed:
                if sent is None:
                    self._ended_traces += 1
                    self._changed.notify()
                elif self._slices is not None and len(self._slices) < _MOST_SLICES:
                    self._slices.append(Slice(*sent))
                else:
                    self._dropped += 1
                # A proc that was starting or frozen when the trace ended is still sending, so tell it again.
                if sent and self._slices is None and self._dropped % 1024 == 1:
                    with contextlib.suppress(RuntimeError):  # The runtime has been shut down.
                        _switch(None)

    @contextlib.contextmanager
    def recording(self, path: Path) -> Iterator[dict[str, int]]:
        if not self._busy.acquire(blocking=False):
            raise RuntimeError("another trace is being recorded")
        with contextlib.ExitStack() as stack:
            stack.callback(self._busy.release)
            file = stack.enter_context(path.open("w"))
            if not self._address:
                port, receiver = Channel[Any].open()
                self._address = [port._proc[0], *port._proc[1], port._port]
                threading.Thread(
                    target=self._collect, args=[receiver], name="viceroy-trace", daemon=True
                ).start()
            slices: list[Slice] = []
            counts: dict[str, int] = {}
            with self._changed:
                self._slices, self._ended_traces, self._dropped = slices, 0, 0
            try:
                _switch(self._address)
                yield counts
            finally:
                expected = _switch(None)
                with self._changed:
                    self._changed.wait_for(lambda: self._ended_traces >= expected, _END_SECONDS)
                    counts |= {"slices": len(slices), "dropped": self._dropped}
                    self._slices, self._dropped = None, 0
                _perfetto.write(slices, counts["dropped"], file)


recording = _Recorder().recording
