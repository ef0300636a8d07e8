"""What every job can do, and the file through which the next client finds it."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

from viceroy import inspection
from viceroy._base.files import write_private
from viceroy._base.text import say
from viceroy.actor import HostMesh
from viceroy.inspection.dashboard_process import Dashboard

from . import _file_format
from ._mounts import GatherMount, RemoteMount

DEFAULT_JOB_PATH = ".monarch/job_state.pkl"
BATCH = "MONARCH_BATCH_JOB"
BATCH_STATE = "VICEROY_BATCH_STATE"
FilePath = str | os.PathLike[str]

_ADMIN_PORT = 1729


@dataclass
class TelemetryConfig:
    """The options of `enable_telemetry`."""

    retention_secs: int = 3600
    include_dashboard: bool = False
    dashboard_port: int = 8265
    snapshot_interval_secs: float = 30.0


@dataclass
class MeshAdminConfig:
    """The options of `enable_admin`."""

    admin_addr: str | None = None


class JobState:
    """A job's host meshes, each of which is an attribute."""

    admin_url: str | None = None
    telemetry_url: str | None = None
    dashboard_url: str | None = None
    query_engine = query_engine_client = None

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts:
            raise AttributeError(f"the job has no mesh named {name!r}; it has {', '.join(hosts) or 'none'}")
        return hosts[name]

    def __repr__(self) -> str:
        return f"JobState({self._hosts})"


class JobTrait(ABC):
    """A description of host meshes, and once applied, a handle on their allocation."""

    _clients_own: tuple[str, ...] = ("_mounts", "_dashboard")  # Kept when a saved job is adopted.
    _dashboard: tuple[str | None, int] | None = None  # The address that was asked for, and the usual port.
    _transient = False  # Whether the allocation is of no use once the process that applies it has gone.

    def __init__(self) -> None:
        self._apply_id: str | None = None
        self._mounts: list[RemoteMount | GatherMount] = []
        self._cache: str | None = None

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Asks for the machines, and starts a worker on each."""

    @abstractmethod
    def _state(self) -> JobState:
        """Waits for the workers, and attaches to them."""

    @abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Whether this allocation is alive, and is what `spec` asks for."""

    @abstractmethod
    def _kill(self) -> None:
        """Gives the machines back."""

    @property
    def active(self) -> bool:
        """Whether it has been applied and not killed."""
        return self._apply_id is not None

    @property
    def apply_id(self) -> str | None:
        """The id of the allocation. None unless the job is active."""
        return self._apply_id

    def apply(self, client_script: str | None = None) -> None:
        """Requests the allocation. A script runs inside it, and its exit ends the job."""
        if self.active:
            return
        self._apply_id = str(uuid.uuid4())
        try:
            self._create(client_script)
        except BaseException:
            self._apply_id = None
            raise
        self._save()

    def state(self, cached_path: FilePath | None = DEFAULT_JOB_PATH) -> JobState:
        """Attaches to this job's hosts: those that `cached_path` records if they fit, or else new ones."""
        if not self.active and os.environ.get(BATCH) == "1" and BATCH_STATE in os.environ:
            self._adopt(job_load(os.environ[BATCH_STATE]))
        elif not self.active and cached_path is not None:
            with _locked(Path(cached_path).parent):
                self._use_cache(os.path.realpath(cached_path))
        self._transient = cached_path is None
        try:
            self.apply()
        finally:
            self._transient = False
        state = self._state()
        if cached_path is not None:
            inspection.serve(Path(cached_path).parent)
        for mount in self._mounts:
            mount.attach(state._hosts)
        if self._dashboard:
            folder = None if cached_path is None else Path(cached_path).parent
            state.admin_url = state.telemetry_url = state.dashboard_url = _watch(folder, *self._dashboard)
        return state

    def _use_cache(self, path: str) -> None:
        cached = job_load(path) if os.path.exists(path) else None
        if cached and cached.active and cached.can_run(self):
            self._adopt(cached)
        elif cached and cached.active:
            say(f"releasing the job that {path} records, {cached}: it has ended, or differs from this one")
            with contextlib.suppress(NotImplementedError):  # It was only attached to, and owns nothing.
                cached.kill()
        self._cache = path
        self.apply()  # Saved before the wait in the queue, so that an interrupted client loses no allocation.

    def _adopt(self, other: JobTrait) -> None:
        vars(self).update(vars(other) | {name: getattr(self, name) for name in self._clients_own})

    def _save(self) -> None:
        if self._cache:
            self.dump(self._cache)

    def kill(self) -> None:
        """Releases the allocation at once. Meshes that are still attached report failures."""
        if not self.active:
            return
        for mount in self._mounts:
            mount.detach()
        self._kill()
        mine, self._apply_id = self._apply_id, None
        with contextlib.suppress(OSError, ValueError):
            if self._cache and job_load(self._cache).apply_id == mine:
                os.unlink(self._cache)

    def dumps(self) -> bytes:
        """The job as bytes, for `job_loads`. They hold its credentials."""
        return _file_format.dumps(self)

    def dump(self, filename: FilePath) -> None:
        """Saves the job in a file that only this user can read, since it holds the credentials."""
        write_private(filename, self.dumps())

    def remote_mount(
        self,
        source: FilePath,
        mntpoint: FilePath | None = None,
        meshes: Sequence[str] | None = None,
        python_exe: str | None = ".venv/bin/python",
        **ignored: Any,
    ) -> Self:
        """Each `state()` copies what has changed in `source` to the workers, by default to the same path."""
        self._mounts.append(RemoteMount(source, mntpoint, meshes, python_exe))
        return self

    def gather_mount(
        self, remote_mount_point: FilePath, local_mount_point: FilePath, meshes: Sequence[str] | None = None
    ) -> Self:
        """From the next `state()` on, what changes in each worker's folder is copied to this machine."""
        self._mounts.append(GatherMount(remote_mount_point, local_mount_point, meshes))
        return self

    def enable_telemetry(self, config: TelemetryConfig | None = None, **options: Any) -> Self:
        """The next `state()` starts a dashboard, which lasts as long as this process."""
        admin = options.pop("mesh_admin_config", None)
        port = (config or TelemetryConfig(**options)).dashboard_port
        self._dashboard = (admin.admin_addr if admin else None, port)
        return self

    def enable_admin(self, config: MeshAdminConfig | None = None, **options: Any) -> Self:
        """The same as `enable_telemetry`, at another address."""
        self._dashboard = ((config or MeshAdminConfig(**options)).admin_addr, _ADMIN_PORT)
        return self

    def telemetry_query_client(self) -> NoReturn:
        """Raises, since Viceroy has no SQL over telemetry."""
        raise RuntimeError("Viceroy's telemetry has no SQL; read the dashboard's /api or /metrics")

    def profile(self, *, on_trace_ready: object = None) -> NoReturn:
        """Raises, and names `viceroy.inspection.trace`, which takes its place."""
        raise RuntimeError("Viceroy traces a block across the job with viceroy.inspection.trace(path)")

    def __str__(self) -> str:
        return f"a {type(self).__name__}"


@functools.cache
def _watch(folder: Path | None, address: str | None, usual_port: int) -> str:
    """Starts a dashboard of this program, and returns its address."""
    if folder is None:
        folder = Path(tempfile.mkdtemp(prefix="viceroy-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    inspection.serve(folder)
    dashboard = Dashboard(folder, address, usual_port)
    atexit.register(dashboard.close)
    say(f"dashboard: {dashboard.url}")
    return dashboard.url


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Of two clients that start together, one allocates and the other adopts."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # The file system has no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def job_loads(data: bytes) -> JobTrait:
    """Reads what `dumps` gave, in this release or an earlier one. Use only bytes that you trust."""
    if not isinstance(job := _file_format.loads(data), JobTrait):
        raise ValueError("it is not a job that Viceroy saved")
    return job


def job_load(filename: FilePath = DEFAULT_JOB_PATH) -> JobTrait:
    """Reads a saved job, unless another user could have written the file."""
    with open(filename, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:  # A job names commands to run.
            raise PermissionError(f"{filename} is not loaded, because another user could have written it")
        try:
            return job_loads(file.read())
        except ValueError as error:
            raise ValueError(f"cannot use {filename}: {error}. Release its job, and delete it") from None
