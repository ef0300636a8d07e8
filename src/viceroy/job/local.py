"""Jobs on this machine."""

from __future__ import annotations

import itertools
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy import _core
from viceroy.actor import this_host

from ._file_format import stored
from ._login import LoginJob, ProcessState
from ._trait import BATCH, JobState, JobTrait
from .processes import set_free
from .worker_job import Start, Worker, WorkerJob

launcher_hosts: tuple[WorkerJob, list[Worker]] | None = None
"""The hosts of `viceroy run --launcher`, which these jobs then hand out in place of this machine."""


@stored("ProcessJob")
class ProcessJob(LoginJob):
    """Hosts on this machine. Each is a worker on a Unix socket, which only this user can reach."""

    def __init__(self, meshes: Mapping[str, int], env: Mapping[str, str] | None = None) -> None:
        super().__init__()
        self._env = dict(env or {})
        for name, count in meshes.items():
            self._add(name, count)
            self._hosts[name] = [f"{name}_{index}" for index in range(count)]

    def _requirements(self) -> object:
        return self._env

    def _use_cache(self, path: str) -> None:
        if launcher_hosts is None:
            super()._use_cache(path)

    def _create(self, client_script: str | None) -> None:
        if launcher_hosts is None or client_script is not None:
            return super()._create(client_script)
        if self.size > (most := len(launcher_hosts[1])):
            raise RuntimeError(f"the job needs {self.size} hosts, and the launcher was asked for {most}")
        if self._env:
            raise RuntimeError("a launcher's workers have started already; set their variables with --setup")

    def _state(self) -> JobState:
        if launcher_hosts is None:
            return super()._state()
        ends = itertools.pairwise(itertools.accumulate(self._meshes.values(), initial=0))
        job, workers = launcher_hosts
        return JobState({name: job.attach(workers[slice(*next(ends))]) for name in self._meshes})

    def _start_host(self, host: str) -> ProcessState:
        settings = self._settings(address=_core.unique_address())
        return self._run(Start(sys.executable).command(), settings, {**os.environ, **self._env})

    def dry_run(self) -> str:
        """The command of each worker."""
        return "\n".join([shlex.join(Start(sys.executable).command())] * self.size)

    def __str__(self) -> str:
        return f"the local workers {', '.join(self._names())}"


@stored("LocalJob")
class LocalJob(JobTrait):
    """A job with no workers: every mesh is `this_host()`."""

    process: subprocess.Popen[bytes] | None = None
    """The script, in batch mode."""

    def __init__(self, hosts: Sequence[str] = ("hosts",)) -> None:
        super().__init__()
        self._names = list(hosts)

    def _use_cache(self, path: str) -> None:
        """It has nothing to record, and so no reason to release what is recorded."""

    def _create(self, client_script: str | None) -> None:
        if client_script is None:
            return
        folder = Path(".monarch", "logs", (self.apply_id or "")[:8])
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "stdout.log").open("wb") as out, (folder / "stderr.log").open("wb") as errors:
            self.process = subprocess.Popen(
                [sys.executable, client_script],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=errors,
                env={**os.environ, BATCH: "1"},
                start_new_session=True,
            )
        set_free(self.process.pid)

    def _state(self) -> JobState:
        return JobState(
            {
                name: this_host() if launcher_hosts is None else launcher_hosts[0].attach(launcher_hosts[1])
                for name in self._names
            }
        )

    def can_run(self, spec: JobTrait) -> bool:
        """Always False, since it has no allocation to share."""
        return False

    def _kill(self) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "process"}
