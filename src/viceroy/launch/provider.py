"""A run's hosts once it has them: what is copied to them, and their successors."""

from __future__ import annotations

import contextlib
import glob
import os
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.actor import Actor, HostMesh, SupervisionError, endpoint, returns_future
from viceroy.actor.futures import in_background
from viceroy.job import sync
from viceroy.job.worker_job import Worker
from viceroy.launch.allocation import Allocation
from viceroy.launch.program import Seen

_MOST_CODE = 256 << 20
_providers: dict[int, JobHosts] = {}


class _PathCheck(Actor):
    @endpoint
    def sees(self, paths: list[str]) -> bool:
        return all(os.path.exists(path) or glob.glob(path, recursive=True) for path in paths)


def _is_clutter(folder: Path) -> bool:
    return folder.name.startswith(".") or any(
        (folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "events.jsonl", "job/lock")
    )


async def copy_code(arguments: list[str], hosts: HostMesh, seen: Seen) -> None:
    """Copies the working directory to the hosts, for the script in `arguments`, unless they all see it."""
    with contextlib.ExitStack() as stack:
        marker = os.getcwd()
        with contextlib.suppress(OSError):  # A host's folder of the same name may hold older code.
            marker = stack.enter_context(tempfile.TemporaryDirectory(prefix=".viceroy-", dir=marker))
        if await seen([marker]):
            return
    listing, why = sync.list_files(Path.cwd(), _is_clutter), f"The hosts do not see {Path.cwd()}"
    if (size := sum(size for _, size, _ in listing.values())) > _MOST_CODE:
        raise UsageError(f"{why}, and at {size >> 20} MiB it is too large to copy; the limit is 256 MiB.")
    if arguments[0] != "-m" and os.path.relpath(arguments[0]) not in listing:
        raise UsageError(f"{why}, so it is copied to them, but {arguments[0]} would not be in the copy.")
    await sync.send(hosts, Path.cwd(), "$WORKSPACE_DIR", listing)


async def copy_files(paths: list[Path], hosts: HostMesh, target: str) -> None:
    """Copies those files into a folder of that name in each host's workspace."""
    for folder in {path.parent for path in paths}:
        there = sync.list_files(folder, lambda _: True)
        listing = {path.name: there[path.name] for path in paths if path.parent == folder}
        await sync.send(hosts, folder, f"$WORKSPACE_DIR/{target}", listing)


class JobHosts:
    """The orchestrator's `HostProvider`, for hosts from a launcher."""

    def __init__(
        self, allocation: Allocation, provision: Callable[[HostMesh, Seen], Awaitable[None]]
    ) -> None:
        self.job, self._allocation, self._provision = allocation.job, allocation, provision
        self.preemptible = allocation.preemptible
        _providers[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # The manager is in this process. A copy of the job would not release the hosts that it has added.
        return _find, (id(self),)

    def warned(self) -> bool:
        """Whether the scheduler has said that it is about to take most of the hosts back."""
        return self._allocation.warned()

    async def _prepare(self, hosts: HostMesh) -> None:
        procs = hosts.spawn_procs(name="path-check", preload=[])
        checks = procs.spawn("path-check", _PathCheck)

        async def seen(paths: list[str]) -> bool:
            return all((await checks.sees.call(paths)).values())

        try:
            await self._provision(hosts, seen)
        finally:
            await procs.kill()

    def take_up(self, workers: list[Worker]) -> HostMesh:
        """Attaches to the job's new workers, and copies to them what they do not see."""
        mesh = self.job.attach(workers)
        mesh.initialized.get()
        try:
            returns_future(self._prepare)(mesh).get()
        except (OSError, SupervisionError) as error:
            raise RuntimeError(f"cannot prepare the hosts: {error}") from None
        return mesh

    async def replace(self, lost: Worker, avoid: list[str]) -> tuple[Worker, HostMesh]:
        """Waits for a host in place of that one, and copies to it what it does not see."""

        def attach() -> tuple[Worker, HostMesh]:
            worker = self.job.replace(lost, avoid)
            return worker, self.job.attach([worker])

        worker, mesh = await in_background(attach)
        await mesh.initialized
        await self._prepare(mesh)
        return worker, mesh.slice(hosts=0)


def _find(key: int) -> JobHosts:
    return _providers[key]
