"""A lease on workers that nothing else would end once their controller's machine is lost."""

import asyncio
import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from viceroy.actor import Actor, ActorError, HostMesh, MeshFailure, SupervisionError, endpoint, this_proc
from viceroy.actor.workers import drain_workers

from .worker_job import RENEWALS

_WORKER = "VICEROY_LEASED_WORKER"
_wanted: dict[object, Callable[[], bool]] = {}  # For the hosts whose lease this process renews.

expired = threading.Event()
"""In a worker: set when its lease has run out."""


def begin(seconds: float) -> None:
    """In a worker, before its agent starts. Once the lease runs out, it ends with its last leased proc."""

    def expire(*_: object) -> None:
        expired.set()
        signal.setitimer(signal.ITIMER_REAL, seconds)  # The agent may be yet to start.
        drain_workers()  # A run's trainers may have yet to save.

    def renew(*_: object) -> None:
        expired.clear()
        signal.setitimer(signal.ITIMER_REAL, seconds)

    os.environ[_WORKER] = str(os.getpid())
    signal.signal(signal.SIGALRM, expire)
    signal.signal(signal.SIGUSR2, renew)
    renew()


def _keep_renewing(seconds: float) -> None:
    """In a proc beside the worker. It goes on while the controller is busy or stopped, and ends with it."""

    def run() -> None:
        while worker := os.environ.get(_WORKER):
            os.kill(int(worker), signal.SIGUSR2)
            time.sleep(seconds / RENEWALS)

    threading.Thread(target=run, name="viceroy-lease", daemon=True).start()


class _Holder(Actor):
    """Owns the procs that renew, so that a lost host is no failure of the program's."""

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True

    @endpoint
    async def run(self, hosts: dict[object, HostMesh], seconds: float) -> None:
        self._tasks = [asyncio.create_task(self._hold(*each, seconds)) for each in hosts.items()]

    async def _hold(self, key: object, host: HostMesh, seconds: float) -> None:
        renew = functools.partial(_keep_renewing, seconds)
        while _wanted[key]():
            # With a lease of its own, it keeps a worker that has begun to drain, and delays no exit.
            procs = host.spawn_procs(name="lease", bootstrap=renew, preload=[], lease=1.0)
            with contextlib.suppress(SupervisionError, ActorError):
                while _wanted[key]() and await procs.initialized:
                    await asyncio.sleep(seconds / RENEWALS)
            procs.kill()
            await asyncio.sleep(seconds / RENEWALS)


def hold(hosts: Mapping[Any, HostMesh], seconds: float, wanted: Callable[[], bool]) -> None:
    """Keeps each host's lease renewed, for as long as that is `wanted`. Each key starts that only once."""
    if new := {key: host for key, host in hosts.items() if _wanted.setdefault(key, wanted) is wanted}:
        this_proc().spawn("lease", _Holder).run.broadcast(new, seconds)
