"""What a run's flags ask of its launcher."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from viceroy._base.extras import install_command
from viceroy._base.text import say
from viceroy._base.usage import UsageError
from viceroy.job import ProcessJob, SkyPilotJob, SlurmJob, SSHJob, sbatch
from viceroy.job.kube_api import plain
from viceroy.job.kubernetes import KubernetesJob
from viceroy.job.worker_job import WorkerJob
from viceroy.runlog.folder import state_path
from viceroy.settings.run import RunConfig


def _trainers_per_node(config: RunConfig, nodes: int) -> int:
    groups = max(1, nodes // config.hosts_per_replica)
    return math.ceil((config.replicas + config.spares) / groups) * config.procs_per_host


def _size(config: RunConfig) -> tuple[int, int, str]:
    """How many nodes to ask for, how many GPUs on each, and what the user should know of that."""
    gpus = config.gpus_per_node
    if config.nodes:
        return config.nodes, gpus, ""
    if config.launcher == "slurm" and not config.detach and "SLURM_JOB_NUM_NODES" in os.environ:
        nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
        remark = "all replicas share this job's one node, and are lost with it; "
        remark += "give the job --nodes 2 or more"
        return nodes, gpus, remark if nodes == 1 < config.replicas else ""
    groups = math.ceil((config.replicas + config.spares) / max(1, gpus // config.procs_per_host))
    # A SkyPilot cluster is lost with any of its nodes, so a second one would only cost more.
    if groups > 1 or config.replicas == 1 or config.launcher == "skypilot":
        return groups * config.hosts_per_replica, gpus, ""
    nodes = 2 * config.hosts_per_replica
    gpus = _trainers_per_node(config, nodes)
    remark = (
        f"asking for {nodes} nodes with {gpus} of their GPUs each, so that the run outlives one; "
        f"--nodes {config.hosts_per_replica} keeps the replicas together"
    )
    return nodes, gpus, remark


def _slurm_arguments(config: RunConfig, nodes: int, gpus: int) -> list[str]:
    # SLURM's default is one core for the whole node. A floor leaves a site's larger default as it is.
    cores = max(_trainers_per_node(config, nodes), 2 * gpus)
    arguments = [f"--mincpus={cores}"] if cores > 1 and not config.cpus_per_node else []
    for each in config.slurm_option:
        name, equals, value = each.partition("=")
        arguments.append(each if each.startswith("-") else f"--{name}{equals}{sbatch.one_word(value)}")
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


def _pod_template(config: RunConfig, gpus: int) -> Any:
    template: Any = {"spec": {"containers": [{}]}}
    limits: dict[str, Any] = dict(each.split("=", 1) for each in config.resource)
    if gpus:
        limits[config.gpu_type if "/" in config.gpu_type else f"{config.gpu_type}.com/gpu"] = gpus
    if config.cpus_per_node:
        limits["cpu"] = config.cpus_per_node
    if config.pod_template:
        template = plain(_yaml(Path(config.pod_template).read_text(), config.pod_template, "kubernetes"))
    try:
        worker = template["spec"]["containers"][0]
        worker.setdefault("resources", {}).setdefault("limits", {}).update(limits)
        worker["image"] = config.image or worker["image"]
    except (LookupError, TypeError, AttributeError):
        raise UsageError(
            f"{config.pod_template} needs spec.containers, and an image for the first."
        ) from None
    return {key: template[key] for key in ("metadata", "spec") if key in template}


def make_job(config: RunConfig) -> WorkerJob | None:
    """None if the run's hosts are this process's own agent, or workers that the user started."""
    nodes, gpus, remark = _size(config)
    if remark:
        say(remark)
    meshes = {"hosts": nodes}
    python = config.python or (sys.executable if config.launcher in ("ssh", "slurm") else "python")
    common: dict[str, Any] = {
        "python_exe": python,
        "setup": config.setup,
        "interface": config.interface or None,
    }
    common["wrapper"] = shlex.split(config.wrapper)
    job: WorkerJob
    match config.launcher:
        case "local" if config.workers or not config.detach:
            return None
        case "local":
            job = ProcessJob({"hosts": 1})
        case "ssh":
            job = SSHJob(
                ssh_args=[f"-o{each}" for each in config.ssh_option], out_of_cluster=config.tunnel, **common
            )
            job.add_mesh("hosts", config.hosts)
        case "slurm":
            job = SlurmJob(
                meshes,
                slurm_args=_slurm_arguments(config, nodes, gpus),
                job_name="viceroy",
                time_limit=config.time_limit,
                partition=config.partition,
                exclusive=False,
                gpus_per_node=f"{config.gpu_type}:{gpus}" if config.gpu_type else gpus,
                cpus_per_task=config.cpus_per_node or None,
                out_of_cluster=config.tunnel,
                job_per_node=config.job_per_node,
                warning_seconds=config.warning_seconds,
                **common,
            )
        case "kubernetes":
            job = KubernetesJob(config.namespace, **common)
            job.add_mesh("hosts", nodes, pod_template=_pod_template(config, gpus))
        case "skypilot":
            resources = {
                "accelerators": gpus and f"{config.gpu_type}:{gpus}",
                "cpus": config.cpus_per_node and f"{config.cpus_per_node}+",
                "image_id": config.image and f"docker:{config.image}",
            }
            resources = {name: value for name, value in resources.items() if value}
            resources |= {
                name: _yaml(text, "--resource", "skypilot")
                for name, text in (r.split("=", 1) for r in config.resource)
            }
            mounts = {
                path: {"source": url, "mode": "MOUNT"}
                for path, url in (m.split("=", 1) for m in config.mount)
            }
            job = SkyPilotJob(meshes, resources, file_mounts=mounts, out_of_cluster=True, **common)
    job.dedicate(state_path(config.out), transient=not config.detach)
    if job.size < config.hosts_per_replica:
        raise UsageError(
            f"--hosts-per-replica {config.hosts_per_replica} needs that many hosts, not {job.size}."
        )
    return job
