"""Finds a worker's address on the job's `interface`, where the scheduler knows only its main one."""

import dataclasses
import os
from urllib.parse import urlsplit

from viceroy.actor import Actor, ActorError, SupervisionError, endpoint

from .worker_job import START_SECONDS, Worker, WorkerJob, tcp


class _Locator(Actor):
    @endpoint
    def address(self) -> str | None:
        return os.environ.get("VICEROY_HOST")  # The worker sets it, if it was given an interface.


def on_interface(job: WorkerJob, workers: list[Worker]) -> list[Worker]:
    """The same workers, at their addresses on that interface. It asks them, so they must be starting."""
    try:
        procs = job.attach(workers).spawn_procs(name="locator", preload=[])
        try:
            hosts = list(procs.spawn("locator", _Locator).address.call().get(START_SECONDS).values())
        finally:
            procs.kill()
    except (ActorError, SupervisionError, TimeoutError) as error:
        raise RuntimeError(f"the workers of {job} did not give their addresses: {error}") from None
    return [
        dataclasses.replace(worker, address=tcp(host, urlsplit(worker.address).port or 0)) if host else worker
        for worker, host in zip(workers, hosts, strict=True)
    ]
