"""A run's hosts once it has them: what is copied to them, and their successors."""

from __future__ import annotations

import contextlib
import glob
import os
import tempfile
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.actor import Actor, HostMesh, endpoint
from viceroy.actor._future import in_background
from viceroy.job import SlurmJob, _sync
from viceroy.job._workers import Worker, WorkerJob
from viceroy.settings.run import RunConfig
from viceroy.train.config import Config
from viceroy.train.data import prepare
from viceroy.train.data.shards import is_shard

_MOST_CODE = 256 << 20
_providers: dict[int, HostProvider] = {}


def job_folder(out: Path) -> Path:
    return out / "job"


def state_path(out: Path) -> Path:
    return job_folder(out) / "state.pkl"


class _PathCheck(Actor):
    @endpoint
    def sees(self, paths: list[str]) -> bool:
        return all(os.path.exists(path) or glob.glob(path, recursive=True) for path in paths)


def _is_clutter(folder: Path) -> bool:
    return folder.name.startswith(".") or any(
        (folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "events.jsonl", "job/lock")
    )


class HostProvider:
    def __init__(self, job: WorkerJob, config: RunConfig, script: list[str] | None) -> None:
        self.job, self._config, self._script = job, config, script
        _providers[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (id(self),)  # The manager shares this process, and must share the allocation's record.

    def warned(self) -> bool:
        return isinstance(self.job, SlurmJob) and self.job.warned()

    async def provision(self, hosts: HostMesh) -> None:
        """Copies the code or the tokens to the hosts, unless they all see them."""
        procs = hosts.spawn_procs(name="eye", preload=[])
        checks = procs.spawn("eye", _PathCheck)

        async def seen(*paths: str) -> bool:
            return all((await checks.sees.call(list(paths))).values())

        try:
            if isinstance(config := self._config, Config):
                paths, data = await in_background(lambda: prepare(config).paths()), config.data
                if not await seen(*paths) and not (data and await seen(*data)):
                    ready = [path for path in paths if is_shard(path)]
                    if ready and not await seen(*ready):
                        raise UsageError(f"Ready tokens are not copied, and a host does not see {ready[0]}.")
                    cached = [Path(path) for path in paths if not is_shard(path)]
                    for folder in {path.parent for path in cached}:
                        there = _sync.list_files(folder, lambda _: True)
                        listing = {path.name: there[path.name] for path in cached}
                        await _sync.send(hosts, folder, "$WORKSPACE_DIR/.tokens", listing)
                return
            with contextlib.ExitStack() as stack:
                marker = os.getcwd()
                with contextlib.suppress(OSError):  # A folder of the same name may hold older code.
                    marker = stack.enter_context(tempfile.TemporaryDirectory(prefix=".viceroy-", dir=marker))
                shared = await seen(marker)
            if not shared:
                await _sync.send(hosts, Path.cwd(), "$WORKSPACE_DIR", self._code())
        finally:
            await procs.kill()

    def _code(self) -> _sync.Listing:
        listing, why = _sync.list_files(Path.cwd(), _is_clutter), f"The hosts do not see {Path.cwd()}"
        if (size := sum(size for _, size, _ in listing.values())) > _MOST_CODE:
            raise UsageError(f"{why}, and at {size >> 20} MiB it is too large to copy; the limit is 256 MiB.")
        if self._script and self._script[0] != "-m" and os.path.relpath(self._script[0]) not in listing:
            raise UsageError(
                f"{why}, so it is copied to them, but {self._script[0]} would not be in the copy."
            )
        return listing

    async def replace(self, lost: Worker, avoid: list[str]) -> tuple[Worker, HostMesh]:
        def attach() -> tuple[Worker, HostMesh]:
            worker = self.job.replace(lost, avoid)
            return worker, self.job.attach([worker])

        worker, mesh = await in_background(attach)
        await mesh.initialized
        await self.provision(mesh)
        return worker, mesh.slice(hosts=0)


def _find(key: int) -> HostProvider:
    return _providers[key]
