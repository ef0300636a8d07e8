"""The base of the jobs that start Viceroy's own workers."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from viceroy.actor import HostMesh, attach_to_workers, make_credentials
from viceroy.actor.workers import TRUST_ALL

from ._file_format import stored
from ._trait import JobState, JobTrait

SETTINGS_FORMAT = 1
SIDECAR = "VICEROY_SIDECAR"
START_SECONDS = 600.0  # From having a machine until its worker listens.
RENEWALS = 10  # In the time of one lease.

changing = threading.RLock()
"""Held to add to an allocation or to release it, so that nothing is added after the release."""


def tcp(host: str, port: int | str) -> str:
    """The address of a port on a host, which may be an IPv6 address."""
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


@stored("Worker")
@dataclass(frozen=True)
class Worker:
    """One running worker of a job."""

    address: str
    host: str  # The machine, as its scheduler names it.
    key: Any = None  # What its job needs to replace it.


@stored("Start")
@dataclass(frozen=True)
class Start:
    """How a worker is started on its machine."""

    python: str = "python"
    setup: Sequence[str] = ()  # Lines of bash.
    wrapper: Sequence[str] = ()
    interface: str | None = None

    def __post_init__(self) -> None:
        setup, wrapper = self.setup, self.wrapper
        object.__setattr__(self, "setup", (setup,) if isinstance(setup, str) else tuple(setup))
        object.__setattr__(
            self, "wrapper", tuple(shlex.split(wrapper) if isinstance(wrapper, str) else wrapper)
        )

    def python_command(self, *arguments: str) -> list[str]:
        """The command that runs Python with these arguments, under the wrapper."""
        return [*self.wrapper, self.python, *arguments]

    def command(self, *settings: str) -> list[str]:
        """The command that runs the worker, without the set-up lines."""
        return self.python_command("-P", "-m", "viceroy.job.worker", *settings)

    def setup_lines(self) -> list[str]:
        """The set-up as lines of bash, which cannot read the worker's input and stop at a failure."""
        return ["set -e", "{", *self.setup, "} </dev/null", "set +e"] if self.setup else []

    def with_setup(self, *settings: str) -> list[str]:
        """The command that runs the set-up lines and then the worker."""
        if not self.setup:
            return self.command(*settings)
        return [
            "bash",
            "-lc",
            "\n".join([*self.setup_lines(), "exec " + shlex.join(self.command(*settings))]),
        ]


@stored("Sidecar")
class Sidecar(NamedTuple):
    """A Python process beside each worker. When it exits, so does the worker."""

    arguments: list[str]
    output: str
    needs: str | None = None  # A file. A worker that does not see it, as its owner, has no sidecar.

    def run(self, **options: Any) -> int:
        """Returns its exit status. The options are those of `Popen`."""
        with open(self.output, "ab") as log:
            command, env = [sys.executable, *self.arguments], os.environ | {SIDECAR: "1"}
            return subprocess.call(command, stdout=log, stderr=log, env=env, **options)


def is_own(path: str | Path) -> bool:
    """Whether the file exists and belongs to this user."""
    try:
        return os.stat(path).st_uid == os.geteuid()
    except OSError:
        return False


def beside_worker() -> bool:
    """Whether this process is a sidecar or comes from one, and so is inside the cluster."""
    return SIDECAR in os.environ


@stored("WorkerJob")
class WorkerJob(JobTrait):
    """A job that starts Viceroy's own workers.

    Each allocation has credentials of its own, which reach the workers on a pipe or in a private file.
    """

    _start_in: str | None = None  # For pods and clouds' nodes that see it, in place of their usual directory.

    _drains = False  # Whether a worker whose ssh ends waits for its procs with a lease.

    def __init__(self, meshes: Mapping[str, int]) -> None:
        super().__init__()
        self._meshes: dict[str, int] = {}
        self.credentials: tuple[bytes, bytes] | None = None
        self.sidecar: Sidecar | None = None
        self.folder: Path | None = None
        """Where logs go. By default, a new folder for each allocation."""
        for name, count in meshes.items():
            self._add(name, count)

    def _add(self, name: str, count: int) -> None:
        if self.active:
            raise RuntimeError("meshes cannot be added to a job that has been applied")
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"the mesh {name!r} needs a positive number of hosts, not {count!r}")
        self._meshes[name] = count

    @property
    def size(self) -> int:
        """The number of hosts in all its meshes."""
        return sum(self._meshes.values())

    @abstractmethod
    def _requirements(self) -> object:
        """All that decides whether an allocation will do for another job, besides the meshes."""

    @abstractmethod
    def alive(self) -> bool:
        """Whether the allocation still stands. Raises RuntimeError if that cannot be found out."""

    @abstractmethod
    def workers(self) -> list[Worker]:
        """Waits for all the workers, for as long as the scheduler's queue takes."""

    @abstractmethod
    def dry_run(self) -> str:
        """What `apply` would submit, without the credentials."""

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """Waits for a worker in place of that one, on none of the machines in `avoid`."""
        raise RuntimeError(f"{self} cannot replace a host")

    def gateway(self, worker: Worker) -> str | None:
        """The address through which this process reaches the worker, if it cannot dial it."""
        return None

    def logs(self) -> list[Path]:
        """The files on this machine that hold the workers' output."""
        return []

    def dedicate(self, record: Path, transient: bool) -> None:
        """Makes it one run's job, which is saved in `record` and has its logs beside that.

        Workers start in this directory if they see it. A `transient` job is of no use without this process.
        """
        self._cache, self.folder = str(record), record.parent
        self._start_in, self._transient, self._drains = os.getcwd(), transient, True

    def can_run(self, spec: JobTrait) -> bool:
        """Whether this allocation is alive, and is what `spec` asks for."""
        if not isinstance(spec, WorkerJob) or type(spec).__qualname__ != type(self).__qualname__:
            return False
        same = (
            list(spec._meshes.items()) == list(self._meshes.items())
            and spec._requirements() == self._requirements()
        )
        return same and self.active and self.alive()

    def apply(self, client_script: str | None = None) -> None:
        """Requests the allocation. A script runs inside it, and its exit ends the job."""
        if not self._meshes:
            raise ValueError("the job has no meshes; call add_mesh")
        super().apply(client_script)

    def kill(self) -> None:
        """Releases the allocation at once, after any replacement that is being added to it."""
        with changing:
            super().kill()

    def attach(self, workers: Sequence[Worker]) -> HostMesh:
        """A mesh of these workers, reached with the job's credentials and gateways."""
        ca, key = self.credentials or (TRUST_ALL, None)
        addresses = [worker.address for worker in workers]
        via = [gateway for worker in workers if (gateway := self.gateway(worker))]
        return attach_to_workers(workers=addresses, ca=ca, private_key=key, via=via or None)

    def _state(self) -> JobState:
        workers, meshes = self.workers(), {}
        for name, count in self._meshes.items():
            meshes[name], workers = self.attach(workers[:count]), workers[count:]
        for mesh in meshes.values():
            mesh.initialized._block(None)
            mesh.initialized._result()
        return JobState(meshes)

    def _new_credentials(self) -> None:
        self.credentials = make_credentials()

    def _settings(self, **settings: object) -> bytes:
        credentials = self.credentials and [pem.decode() for pem in self.credentials]
        common = {"format": SETTINGS_FORMAT, "credentials": credentials, "directory": os.getcwd()}
        return (
            json.dumps({**common, "companion": self.sidecar, "drains": self._drains, **settings}).encode()
            + b"\n"
        )

    def _default_folder(self) -> Path:
        return Path(".monarch", "logs", (self.apply_id or "NEW")[:8]).absolute()

    def _pause(self, seconds: float = 0.05) -> None:
        time.sleep(seconds)
        self._check_active()

    def _check_active(self) -> None:
        if not self.active:
            raise RuntimeError("the job has been killed")
