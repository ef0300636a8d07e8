"""A job's `remote_mount` and `gather_mount`. Both copy, and so need no FUSE and no privileges."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy._base.text import say
from viceroy.actor import HostMesh, Point, SupervisionError, returns_future

from . import sync
from ._file_format import stored

_GATHER_SECONDS = 2.0
_LAST_COPY_SECONDS = 600.0


def point_name(point: Mapping[str, int]) -> str:
    return "_".join(f"{label}_{index}" for label, index in point.items())


def _chosen(hosts: dict[str, HostMesh], names: Sequence[str] | None) -> list[str]:
    if unknown := [name for name in names or () if name not in hosts]:
        raise ValueError(f"the job has no mesh named {unknown[0]!r} to mount on")
    return list(hosts if names is None else names)


@stored("RemoteMount")
class RemoteMount:
    def __init__(
        self,
        source: str | os.PathLike[str],
        target: str | os.PathLike[str] | None,
        meshes: Sequence[str] | None,
        python: str | None,
    ) -> None:
        self._source, self._meshes, self._python = Path(source).absolute(), meshes, python
        self._target = os.fspath(target or self._source)

    def attach(self, hosts: dict[str, HostMesh]) -> None:
        if self._python and not (self._source / self._python).exists():
            raise ValueError(
                f"there is no {self._source / self._python}; pass python_exe=None to use the workers'"
            )
        for name in _chosen(hosts, self._meshes):
            future = returns_future(sync.send)(hosts[name], self._source, self._target)
            future._block(None)
            future._result()
            if self._python:
                hosts[name] = hosts[name].with_python_executable(os.path.join(self._target, self._python))

    def detach(self) -> None:
        pass


@stored("GatherMount")
class GatherMount:
    def __init__(
        self, remote: str | os.PathLike[str], local: str | os.PathLike[str], meshes: Sequence[str] | None
    ) -> None:
        self._remote, self._local, self._meshes = os.fspath(remote), Path(local).absolute(), meshes
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def attach(self, hosts: dict[str, HostMesh]) -> None:
        self.detach()
        meshes, ending = {name: hosts[name] for name in _chosen(hosts, self._meshes)}, threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[self._gather(meshes, ending)], daemon=True)
        self._running = thread, ending
        thread.start()
        atexit.register(self.detach)

    def detach(self) -> None:
        """Copies once more, and stops."""
        if self._running:
            (thread, ending), self._running = self._running, None
            ending.set()
            thread.join(_LAST_COPY_SECONDS)

    async def _gather(self, meshes: dict[str, HostMesh], ending: threading.Event) -> None:
        async with contextlib.AsyncExitStack() as stack:
            pairs = []
            for name, mesh in meshes.items():
                folders = await stack.enter_async_context(sync.folders_on(mesh, gathering=True))
                for point in (Point(rank, mesh.extent) for rank in range(len(mesh))):
                    key = point_name(point)
                    source = sync.there(folders.slice(**point), self._remote.replace("$SUBDIR", key))
                    local = self._local / (name if len(meshes) > 1 else "") / key
                    pairs.append((source, sync.here(local, gathering=True)))
            told: set[str] = set()

            async def copy_all() -> None:
                for source, target in pairs:
                    try:
                        await sync.copy(source, target)
                        problems = [text for end in (source, target) for text in (await end("skipped"))[0]]
                    except (OSError, ValueError, RuntimeError, SupervisionError) as error:
                        problems = [str(error)]
                    for problem in sorted(set(problems) - told):
                        say(f"gather_mount: {problem}")
                    told.update(problems)

            while not ending.wait(_GATHER_SECONDS):
                await copy_all()
            await copy_all()
            if any([(await target("unsettled"))[0] for _, target in pairs]):
                await asyncio.sleep(_GATHER_SECONDS)
                await copy_all()
