"""Hosts from SkyPilot: one cluster, with a worker on each node. It needs the `skypilot` package."""

from __future__ import annotations

import contextlib
import copy
import json
import os
import shlex
import tempfile
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy._extras import install_command

from ._trait import JobTrait, say, write_private
from ._workers import Start, Worker, WorkerJob, beside_worker, tcp

_relaunching = threading.Lock()


@contextlib.contextmanager
def _sky() -> Iterator[Any]:
    try:
        import sky
    except ImportError:
        raise RuntimeError(f"SkyPilot is not installed: {install_command('skypilot')}") from None
    try:
        yield sky
    except Exception as error:
        raise RuntimeError(f"SkyPilot: {error}") from error


class SkyPilotJob(WorkerJob):
    """`resources` is a `sky.Resources`, or the mapping that a task's YAML has under that key.

    With `out_of_cluster`, the worker's port is opened, and all traffic goes through the head node.
    """

    def __init__(
        self,
        meshes: Mapping[str, int],
        resources: Any = None,
        cluster_name: str | None = None,
        monarch_port: int = 22222,
        idle_minutes_to_autostop: int | None = None,
        down_on_autostop: bool = True,
        python_exe: str = "python",
        setup_commands: str | None = None,
        workdir: str | None = None,
        file_mounts: Mapping[str, str | Mapping[str, Any]] | None = None,
        *,
        setup: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        interface: str | None = None,
        out_of_cluster: bool = False,
    ) -> None:
        super().__init__(meshes)
        self._how = Start(python_exe, setup, wrapper, interface)
        self._resources = dict(
            resources.to_yaml_config() if hasattr(resources, "to_yaml_config") else resources or {}
        )
        if out_of_cluster:
            ports = self._resources.get("ports") or []
            self._resources["ports"] = [*(ports if isinstance(ports, list) else [ports]), str(monarch_port)]
        self._given_name, self._port, self._outside = cluster_name, monarch_port, out_of_cluster
        self._autostop = idle_minutes_to_autostop, down_on_autostop and idle_minutes_to_autostop is not None
        self._fields = {"setup": setup_commands, "workdir": workdir and os.path.abspath(workdir)}
        self._files = dict(file_mounts or {})
        self._launches = 0

    @property
    def cluster_name(self) -> str:
        return self._given_name or f"viceroy-{(self.apply_id or 'new')[:8]}"

    def _wishes(self) -> object:
        return (
            self._how,
            self._resources,
            self._given_name,
            self._port,
            self._autostop,
            self._fields,
            self._files,
        )

    def _adopt(self, other: JobTrait) -> None:
        outside = self._outside
        super()._adopt(other)
        self._outside = outside

    def _task_config(self, settings: str) -> dict[str, Any]:
        there = f".viceroy/{(self.apply_id or 'new')[:8]}.json"
        worker = shlex.join(self._how.with_setup())
        return {
            "name": "viceroy-workers",
            "num_nodes": self.size,
            "resources": dict(self._resources),
            **{key: value for key, value in self._fields.items() if value},
            "file_mounts": {**copy.deepcopy(self._files), f"~/{there}": settings},
            # If one node's command failed, SkyPilot would end the others'.
            "run": f"for try in 1 2 3 4 5; do {worker} <~/{there} && break; sleep 1; done; true",
        }

    def dry_run(self) -> str:
        return json.dumps(self._task_config("(settings and credentials, made at launch)"), indent=2)

    def _launch(self) -> None:
        with tempfile.TemporaryDirectory(prefix="viceroy-") as folder, _sky() as sky:
            settings = self._settings(
                port=self._port, fixed_port=True, interface=self._how.interface, directory=self._start_in
            )
            write_private(path := Path(folder, "worker.json"), settings)
            task = sky.Task.from_yaml_config(self._task_config(str(path)))
            idle, down = self._autostop
            sky.stream_and_get(sky.launch(task, self.cluster_name, idle_minutes_to_autostop=idle, down=down))
        self._launches += 1

    def _record(self) -> Any:
        with _sky() as sky:
            records = sky.get(sky.status([self.cluster_name], refresh=sky.StatusRefreshMode.FORCE))
        return records[0] if records else None

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a SkyPilotJob has no batch mode")
        if self._given_name and self._record():  # It would be torn down with this job.
            raise RuntimeError(f"a SkyPilot cluster named {self.cluster_name} exists, and is not this job's")
        self._new_credentials()
        self._save()  # A launch goes on in SkyPilot's server even if this process is killed.
        try:
            self._launch()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._kill()
            raise

    def alive(self) -> bool:
        return (record := self._record()) is not None and record["status"].name == "UP"

    def workers(self) -> list[Worker]:
        if (record := self._record()) is None or record["status"].name != "UP":
            raise RuntimeError(f"{self} is not up")
        return [
            Worker(tcp(inner, self._port), inner, (self._launches, rank))
            for rank, (inner, _) in enumerate(record["handle"].stable_internal_external_ips)
        ]

    def gateway(self, worker: Worker) -> str | None:
        if not self._outside or beside_worker():
            return None
        with _sky() as sky:
            endpoints = sky.get(sky.endpoints(self.cluster_name, self._port))
        if not endpoints:
            raise RuntimeError(f"SkyPilot has no endpoint for port {self._port} of {self.cluster_name}")
        return "tcp://" + str(next(iter(endpoints.values()))).rpartition("//")[2]

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """SkyPilot cannot replace one node, so a cluster that has lost any is launched anew."""
        launches, rank = lost.key
        with _relaunching:
            if launches == self._launches and not self.alive():
                say(f"{self} was pre-empted; launching it again")
                self._check_active()
                self._kill()
                self._launch()
                if not self.active:
                    raise RuntimeError("the job has been killed")
                self._save()
            elif launches == self._launches and lost.host in avoid:
                raise RuntimeError(f"SkyPilot cannot replace the single node {lost.host}")
            return self.workers()[int(rank)]

    def _kill(self) -> None:
        if self._record() is not None:
            with _sky() as sky:
                sky.get(sky.down(self.cluster_name))

    def __str__(self) -> str:
        return f"the SkyPilot cluster {self.cluster_name}"
