"""What a controller watches besides its run: signals, `viceroy stop`, and the workers' output."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from viceroy.actor import this_host
from viceroy.job.processes import MARK
from viceroy.job.worker_job import WorkerJob
from viceroy.runlog.folder import stop_path

_POLL_SECONDS = 0.25


class Watch:
    """Takes SIGTERM, SIGHUP, `signals` and `viceroy stop` for Ctrl-C, and prints what the workers write.

    The KeyboardInterrupt that it raises has the signal's number.
    """

    _current: ClassVar[Watch | None] = None

    def __init__(self, out: Path, job: WorkerJob | None, signals: Iterable[int] = ()) -> None:
        self._signals = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *signals}
        self._stands_for = 0  # The signal for which another thread has sent SIGUSR2.
        self._out, self._job = out, job
        self._offsets: dict[Path, int] = {}
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self.stopping = False

    def __enter__(self) -> Watch:
        # A service manager sends SIGTERM to every process at once, and the checkpoint needs the runtime's.
        before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
        try:
            this_host()
        finally:
            signal.signal(signal.SIGTERM, before)
        signal.signal(signal.SIGUSR2, self._interrupt)  # From the thread below.
        for number in self._signals:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._interrupt)
        self._thread.start()
        Watch._current = self
        return self

    def __exit__(self, *_: object) -> None:
        Watch._current = None
        self._ending.set()
        self._thread.join(2)

    def _interrupt(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP and self.stopping:  # A terminal that closes sends several.
            return
        self.stopping = True
        number, self._stands_for = self._stands_for or number, 0
        raise KeyboardInterrupt(number)

    def _send(self, number: int) -> None:
        self._stands_for = number
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    @staticmethod
    def stop_once(number: int) -> None:
        """From any thread: as if this process had got that signal, unless the run is stopping already."""
        if (watch := Watch._current) and not watch.stopping:
            watch.stopping = True
            watch._send(number)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._ending.wait(_POLL_SECONDS)
            with contextlib.suppress(OSError):
                if not last:
                    stop_path(self._out).unlink()
                    self._send(signal.SIGTERM)
            for path in list(self._job.logs()) if self._job else ():
                with contextlib.suppress(OSError, ValueError):
                    self._relay(path)

    def _relay(self, path: Path) -> None:
        with path.open("rb") as log:
            log.seek(self._offsets.get(path, 0))
            while (line := log.readline(1 << 20)).endswith(b"\n") or len(line) == 1 << 20:
                self._offsets[path] = log.tell()
                if MARK.encode() not in line:
                    print(line.decode(errors="replace"), end="", flush=True)
