"""What a run's flags ask of its launcher."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from viceroy._extras import install_command
from viceroy.job import ProcessJob, SkyPilotJob, SlurmJob, SSHJob, _sbatch
from viceroy.job._kube_api import plain
from viceroy.job._trait import say
from viceroy.job._workers import WorkerJob
from viceroy.job.kubernetes import KubernetesJob
from viceroy.train.fleet import Fleet
from viceroy.train.limits import UsageError
from viceroy.train.supply import state_path


def _trainers_per_node(fleet: Fleet, nodes: int) -> int:
    groups = max(1, nodes // fleet.hosts_per_replica)
    return math.ceil((fleet.replicas + fleet.spares) / groups) * fleet.procs_per_host


def _size(fleet: Fleet) -> tuple[int, int, str]:
    """How many nodes to ask for, how many GPUs on each, and what the user should know of that."""
    gpus = fleet.gpus_per_node
    if fleet.nodes:
        return fleet.nodes, gpus, ""
    if fleet.launcher == "slurm" and not fleet.detach and "SLURM_JOB_NUM_NODES" in os.environ:
        nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        remark = "all replicas share this job's one node, and are lost with it; "
        remark += "give the job --nodes 2 or more"
        return nodes, gpus, remark if nodes == 1 < fleet.replicas else ""
    groups = math.ceil((fleet.replicas + fleet.spares) / max(1, gpus // fleet.procs_per_host))
    # A SkyPilot cluster is lost with any of its nodes, so a second one would only cost more.
    if groups > 1 or fleet.replicas == 1 or fleet.launcher == "skypilot":
        return groups * fleet.hosts_per_replica, gpus, ""
    nodes = 2 * fleet.hosts_per_replica
    gpus = _trainers_per_node(fleet, nodes)
    remark = (
        f"asking for {nodes} nodes with {gpus} of their GPUs each, so that the run outlives one; "
        f"--nodes {fleet.hosts_per_replica} keeps the replicas together"
    )
    return nodes, gpus, remark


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
    nodes, gpus, remark = _size(fleet)
    if remark:
        say(remark)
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
    job.dedicate(state_path(fleet.out), transient=not fleet.detach)
    if job.size < fleet.hosts_per_replica:
        raise UsageError(
            f"--hosts-per-replica {fleet.hosts_per_replica} needs that many hosts, not {job.size}."
        )
    return job
