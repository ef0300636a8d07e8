"""A lease on workers that nothing else would end once their controller's machine is lost."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable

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

    os.environ[_WORKER] = str(os.getpid())
    signal.signal(signal.SIGALRM, expire)
    signal.signal(signal.SIGUSR2, lambda *_: signal.setitimer(signal.ITIMER_REAL, seconds))
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _renew() -> None:
    if worker := os.environ.get(_WORKER):
        os.kill(int(worker), signal.SIGUSR2)


class _Renewer(Actor):
    """Owns the procs that renew, so that a lost host is no failure of the program's."""

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True

    @endpoint
    async def run(self, key: object, hosts: HostMesh, seconds: float) -> None:
        self._task = asyncio.create_task(self._keep_renewing(key, hosts, seconds))

    async def _keep_renewing(self, key: object, hosts: HostMesh, seconds: float) -> None:
        while _wanted[key]():
            procs = hosts.spawn_procs(name="lease", bootstrap=_renew, preload=[])
            with contextlib.suppress(SupervisionError, ActorError):
                await procs.initialized
            procs.kill()
            await asyncio.sleep(seconds / RENEWALS)


def keep_renewing(key: object, hosts: HostMesh, seconds: float, wanted: Callable[[], bool]) -> None:
    """Renews the lease of these hosts, for as long as that is `wanted`. Each key starts that only once."""
    if _wanted.setdefault(key, wanted) is wanted:
        this_proc().spawn("lease", _Renewer).run.broadcast(key, hosts, seconds)
