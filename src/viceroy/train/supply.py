"""A run's job: the hosts that its launcher gives it, what is copied to them, and their successors."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

from viceroy._extras import install_command
from viceroy.actor import Actor, HostMesh, endpoint
from viceroy.actor._future import in_background
from viceroy.job import ProcessJob, SkyPilotJob, SlurmJob, SSHJob, _sbatch, _sync
from viceroy.job._kube_api import plain
from viceroy.job._trait import say
from viceroy.job._workers import Worker, WorkerJob
from viceroy.job.kubernetes import KubernetesJob
from viceroy.train.config import Config
from viceroy.train.data import prepare
from viceroy.train.data.shards import is_shard
from viceroy.train.fleet import Fleet
from viceroy.train.limits import UsageError

_MOST_CODE = 256 << 20
_supplies: dict[int, Supply] = {}


def job_folder(out: Path) -> Path:
    return out / "job"


def _trainers_per_node(fleet: Fleet, nodes: int) -> int:
    groups = max(1, nodes // fleet.hosts_per_replica)
    return math.ceil((fleet.replicas + fleet.spares) / groups) * fleet.procs_per_host


def _size(fleet: Fleet) -> tuple[int, int]:
    """How many nodes to ask for, and how many GPUs on each."""
    gpus = fleet.gpus_per_node
    if fleet.nodes:
        return fleet.nodes, gpus
    if fleet.launcher == "slurm" and not fleet.detach and "SLURM_JOB_NUM_NODES" in os.environ:
        nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        if nodes == 1 < fleet.replicas:
            say(
                "all replicas share this job's one node, and are lost with it; give the job --nodes 2 or more"
            )
        return nodes, gpus
    groups = math.ceil((fleet.replicas + fleet.spares) / max(1, gpus // fleet.procs_per_host))
    # A SkyPilot cluster is lost with any of its nodes, so a second one would only cost more.
    if groups > 1 or fleet.replicas == 1 or fleet.launcher == "skypilot":
        return groups * fleet.hosts_per_replica, gpus
    nodes = 2 * fleet.hosts_per_replica
    gpus = _trainers_per_node(fleet, nodes)
    say(
        f"asking for {nodes} nodes with {gpus} of their GPUs each, so that the run outlives one; "
        f"--nodes {fleet.hosts_per_replica} keeps the replicas together"
    )
    return nodes, gpus


def _slurm_arguments(fleet: Fleet, nodes: int, gpus: int) -> list[str]:
    # SLURM's default is one core for the whole node. A floor leaves a site's larger default as it is.
    cores = max(_trainers_per_node(fleet, nodes), 2 * gpus)
    arguments = [f"--mincpus={cores}"] if cores > 1 and not fleet.cpus_per_node else []
    for each in fleet.slurm_option:
        name, equals, value = each.partition("=")
        arguments.append(each if each.startswith("-") else f"--{name}{equals}{_sbatch.one_word(value)}")
    return arguments


def _yaml(text: str, what: str, launcher: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise UsageError(f"This launcher needs its package: {install_command(launcher)}") from None
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise UsageError(f"{what} is not valid YAML: {' '.join(str(error).split())}.") from None


def _pod_template(fleet: Fleet, gpus: int) -> Any:
    template: Any = {"spec": {"containers": [{}]}}
    limits: dict[str, Any] = dict(each.split("=", 1) for each in fleet.resource)
    if gpus:
        limits[fleet.gpu_type if "/" in fleet.gpu_type else f"{fleet.gpu_type}.com/gpu"] = gpus
    if fleet.cpus_per_node:
        limits["cpu"] = fleet.cpus_per_node
    if fleet.pod_template:
        template = plain(_yaml(Path(fleet.pod_template).read_text(), fleet.pod_template, "kubernetes"))
    try:
        worker = template["spec"]["containers"][0]
        worker.setdefault("resources", {}).setdefault("limits", {}).update(limits)
        worker["image"] = fleet.image or worker["image"]
    except (LookupError, TypeError, AttributeError):
        raise UsageError(f"{fleet.pod_template} needs spec.containers, and an image for the first.") from None
    return {key: template[key] for key in ("metadata", "spec") if key in template}


def make_job(fleet: Fleet) -> WorkerJob | None:
    """None if the run's hosts are this process's own agent, or workers that the user started."""
    nodes, gpus = _size(fleet)
    meshes = {"hosts": nodes}
    python = fleet.python or (sys.executable if fleet.launcher in ("ssh", "slurm") else "python")
    common: dict[str, Any] = {
        "python_exe": python,
        "setup": fleet.setup,
        "interface": fleet.interface or None,
    }
    common["wrapper"] = shlex.split(fleet.wrapper)
    job: WorkerJob
    match fleet.launcher:
        case "local" if fleet.workers or not fleet.detach:
            return None
        case "local":
            job = ProcessJob({"hosts": 1})
        case "ssh":
            job = SSHJob(
                ssh_args=[f"-o{each}" for each in fleet.ssh_option], out_of_cluster=fleet.tunnel, **common
            )
            job.add_mesh("hosts", fleet.hosts)
        case "slurm":
            job = SlurmJob(
                meshes,
                slurm_args=_slurm_arguments(fleet, nodes, gpus),
                job_name="viceroy",
                time_limit=fleet.time_limit,
                partition=fleet.partition,
                exclusive=False,
                gpus_per_node=f"{fleet.gpu_type}:{gpus}" if fleet.gpu_type else gpus,
                cpus_per_task=fleet.cpus_per_node or None,
                out_of_cluster=fleet.tunnel,
                job_per_node=fleet.job_per_node,
                warning_seconds=fleet.warning_seconds,
                **common,
            )
        case "kubernetes":
            job = KubernetesJob(fleet.namespace, **common)
            job.add_mesh("hosts", nodes, pod_template=_pod_template(fleet, gpus))
        case "skypilot":
            resources = {
                "accelerators": gpus and f"{fleet.gpu_type}:{gpus}",
                "cpus": fleet.cpus_per_node and f"{fleet.cpus_per_node}+",
                "image_id": fleet.image and f"docker:{fleet.image}",
            }
            resources = {name: value for name, value in resources.items() if value}
            resources |= {
                name: _yaml(text, "--resource", "skypilot")
                for name, text in (r.split("=", 1) for r in fleet.resource)
            }
            mounts = {
                path: {"source": url, "mode": "MOUNT"} for path, url in (m.split("=", 1) for m in fleet.mount)
            }
            job = SkyPilotJob(meshes, resources, file_mounts=mounts, out_of_cluster=True, **common)
    job.folder, job._start_in, job._transient = job_folder(fleet.out), os.getcwd(), not fleet.detach
    if job.size < fleet.hosts_per_replica:
        raise UsageError(
            f"--hosts-per-replica {fleet.hosts_per_replica} needs that many hosts, not {job.size}."
        )
    return job


class _Eye(Actor):
    @endpoint
    def sees(self, paths: list[str]) -> bool:
        return all(os.path.exists(path) or glob.glob(path, recursive=True) for path in paths)


def _is_clutter(folder: Path) -> bool:
    return folder.name.startswith(".") or any(
        (folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "events.jsonl", "job/lock")
    )


class Supply:
    def __init__(self, job: WorkerJob, fleet: Fleet, script: list[str] | None) -> None:
        self.job, self._fleet, self._script = job, fleet, script
        _supplies[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _find, (id(self),)  # The manager shares this process, and must share the allocation's record.

    def warned(self) -> bool:
        return isinstance(self.job, SlurmJob) and self.job.warned()

    async def provision(self, hosts: HostMesh) -> None:
        """Copies the code or the tokens to the hosts, unless they all see them."""
        procs = hosts.spawn_procs(name="eye", preload=[])
        eyes = procs.spawn("eye", _Eye)

        async def seen(*paths: str) -> bool:
            return all((await eyes.sees.call(list(paths))).values())

        try:
            if isinstance(config := self._fleet, Config):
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


def _find(key: int) -> Supply:
    return _supplies[key]
