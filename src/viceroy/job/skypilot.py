"""Hosts from SkyPilot: one cluster, with a worker on each node. It needs the `skypilot` package."""

from __future__ import annotations

import contextlib
import copy
import io
import json
import os
import shlex
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from viceroy._base.extras import install_command
from viceroy._base.files import write_private
from viceroy._base.text import say
from viceroy.actor import HostMesh

from . import _lease
from ._file_format import stored
from ._interface import on_interface
from .worker_job import START_SECONDS, Start, Worker, WorkerJob, beside_worker, changing, tcp

LEASE_SECONDS = 1200.0  # How long a run's workers outlast its controller.
_POLL_SECONDS = 2.0
_IDLE_MINUTES = 5
_UNDER_WAY = {"INIT", "PENDING", "SETTING_UP", "RUNNING"}
_relaunching = threading.Lock()


class _Ended(RuntimeError):
    """The cluster is up, and will have no workers."""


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


@stored("SkyPilotJob")
class SkyPilotJob(WorkerJob):
    """The nodes of a SkyPilot cluster. `resources` is a `sky.Resources`, or its mapping in a task's YAML.

    With `out_of_cluster`, the worker's port is opened, and all traffic goes through the head node.
    """

    _clients_own = (*WorkerJob._clients_own, "_outside")
    _request: str | None = None  # A launch goes on in SkyPilot's server even if this process is killed.
    _job_id: int | None = None  # Of the workers' task. If it was never learned, that is the cluster's last.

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
        workdir = workdir and os.path.abspath(os.path.expanduser(workdir))
        self._fields = {"setup": setup_commands, "workdir": workdir}
        self._files = dict(file_mounts or {})
        self._launches = 0

    @property
    def cluster_name(self) -> str:
        """The name that was given, or else one made from the allocation's id."""
        return self._given_name or f"viceroy-{(self.apply_id or 'new')[:8]}"

    def _requirements(self) -> object:
        return (
            self._how,
            self._resources,
            self._given_name,
            self._port,
            self._autostop,
            self._fields,
            self._files,
        )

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
        """The task, as JSON and without the credentials."""
        return json.dumps(self._task_config("(settings and credentials, made at launch)"), indent=2)

    @property
    def _leased(self) -> bool:
        """Whether it is a run's, and of no use without that run's controller or a successor."""
        return self._drains and (self._transient or self.sidecar is not None)

    def _launch(self) -> None:
        with tempfile.TemporaryDirectory(prefix="viceroy-") as folder, _sky() as sky:
            settings = self._settings(
                port=self._port,
                fixed_port=True,
                interface=self._how.interface,
                directory=self._start_in,
                lease=LEASE_SECONDS if self._leased else None,
            )
            write_private(path := Path(folder, "worker.json"), settings)
            task = sky.Task.from_yaml_config(self._task_config(str(path)))
            idle, down = self._autostop
            with changing:
                self._check_active()
                request = sky.launch(task, self.cluster_name, idle_minutes_to_autostop=idle, down=down)
                self._request, self._job_id = str(request), None
                self._save()
            self._job_id = sky.stream_and_get(request)[0]
        with changing:
            self._check_active()
            self._request = None
            self._launches += 1
            self._save()
        if self._leased and idle is None and "autostop" not in self._resources:
            try:  # Asked of the launch, it would rule out the clouds that cannot do it.
                with _sky() as sky:
                    sky.get(sky.autostop(self.cluster_name, _IDLE_MINUTES, down=True))
            except RuntimeError as error:
                say(f"{self} will stay up if this machine is lost: {error}")

    def attach(self, workers: Sequence[Worker]) -> HostMesh:
        """A mesh of these workers. If they are a run's, this process holds their lease from now on."""
        hosts, mine, launch = super().attach(workers), self.apply_id, self._launches
        if self._leased:
            # A successor also attaches to the workers of earlier launches.
            held = {(mine, w.key): hosts.slice(hosts=i) for i, w in enumerate(workers) if w.key[0] == launch}
            _lease.hold(held, LEASE_SECONDS, lambda: (self.apply_id, self._launches) == (mine, launch))
        return hosts

    def _record(self) -> Any:
        """Another user of the same API server may have a cluster of this name."""
        with _sky() as sky:
            request = sky.status([self.cluster_name], refresh=sky.StatusRefreshMode.FORCE, all_users=True)
            records = sky.get(request)
        return records[0] if records else None

    def _task_state(self) -> str:
        """Of the workers' task, on a cluster that is up."""
        with _sky() as sky:
            states = sky.get(sky.job_status(self.cluster_name, [self._job_id] if self._job_id else None))
        return next((str(each.name) for each in states.values() if each), "GONE")

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a SkyPilotJob has no batch mode")
        if self._given_name and self._record():  # It would be torn down with this job.
            raise RuntimeError(f"a SkyPilot cluster named {self.cluster_name} exists, and is not this job's")
        self._new_credentials()
        try:
            self._launch()
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._kill()
            raise

    def alive(self) -> bool:
        """Whether the cluster is up, and the workers' task has not ended."""
        record = self._record()
        return record is not None and record.status.name == "UP" and self._task_state() in _UNDER_WAY

    def workers(self) -> list[Worker]:
        """Waits until the workers' task runs. If it has ended, this kills the job and raises."""
        try:
            return self._locate(self._await())
        except _Ended:
            with contextlib.suppress(RuntimeError):
                self.kill()
            raise

    def _locate(self, workers: list[Worker]) -> list[Worker]:
        return on_interface(self, workers) if self._how.interface else workers

    def _await(self) -> list[Worker]:
        """A launch returns before its `setup_commands` have run, and those may take any time."""
        if (record := self._record()) is None or record.status.name != "UP":
            raise RuntimeError(f"{self} is not up")
        told = ""
        while (state := self._task_state()) != "RUNNING":
            if state not in _UNDER_WAY:
                raise _Ended(f"the workers' task on {self} ended as {state}{self._log_tail()}")
            if told != (told := state):
                say(f"the workers' task on {self} is {state}")
            self._pause(_POLL_SECONDS)
        return [
            Worker(tcp(inner, self._port), inner, (self._launches, rank))
            for rank, (inner, _) in enumerate(record.handle.stable_internal_external_ips)
        ]

    def _log_tail(self) -> str:
        """The log goes with the cluster."""
        output = io.StringIO()
        with contextlib.suppress(RuntimeError), _sky() as sky:
            sky.tail_logs(self.cluster_name, self._job_id, follow=False, tail=10, output_stream=output)
        lines = [line.strip() for line in output.getvalue().splitlines() if line.strip()]
        return ": " + " | ".join(lines[-10:]) if lines else ""

    def gateway(self, worker: Worker) -> str | None:
        """With `out_of_cluster`, the address at which the head node's port is open."""
        if not self._outside or beside_worker():
            return None
        deadline = time.monotonic() + START_SECONDS
        while True:
            with _sky() as sky:
                endpoint: str | None = sky.get(sky.endpoints(self.cluster_name, self._port)).get(self._port)
            if endpoint and "://" in endpoint:
                raise RuntimeError(f"{self} has its port at {endpoint}, which carries only HTTP")
            if endpoint:
                return f"tcp://{endpoint}"
            if time.monotonic() > deadline:
                raise RuntimeError(f"SkyPilot has no endpoint for port {self._port} of {self.cluster_name}")
            self._pause(_POLL_SECONDS)  # A load balancer gets its address some time after the launch.

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """Launches the whole cluster anew if it has lost a node, since SkyPilot cannot replace just one."""
        launches, rank = lost.key
        with _relaunching:
            if launches == self._launches and not self.alive():
                say(f"{self} was pre-empted, or has lost its workers; launching it again")
                self._check_active()
                self._kill()
                self._launch()
                if self._leased:  # A spare host may not be asked for until its lease has run out.
                    self.attach(self._await())
            elif launches == self._launches and lost.host in avoid:
                raise RuntimeError(f"SkyPilot cannot replace the single node {lost.host}")
            return self._locate([self._await()[int(rank)]])[0]

    def _kill(self) -> None:
        if self._request:  # One that waits in the server's queue has no cluster yet, and would make one.
            with contextlib.suppress(RuntimeError), _sky() as sky:
                sky.get(sky.api_cancel(self._request, silent=True))
            self._request = None
        if self._record() is not None:
            with _sky() as sky, contextlib.suppress(sky.exceptions.ClusterDoesNotExist):
                sky.get(sky.down(self.cluster_name))

    def __str__(self) -> str:
        return f"the SkyPilot cluster {self.cluster_name}"
