"""The settings that say where a run's machines come from."""

import dataclasses
import re
import shlex
from dataclasses import dataclass
from typing import Literal

from viceroy._base.usage import UsageError, within

_CLUSTERS = "ssh slurm kubernetes skypilot"
_SCHEDULERS = "slurm kubernetes skypilot"

# A field, what stands for its value in --help, the launchers that have it (empty for all), and its meaning.
OPTIONS = [
    ("launcher", None, "", "where the machines come from"),
    ("dry_run", None, "", "print what would be submitted, and start nothing"),
    ("detach", None, "", "leave the run going without this terminal; see `viceroy status`"),
    (
        "nodes",
        "N",
        _SCHEDULERS,
        "how many; any beyond the need are spares (default: what the replicas need, but not all on one)",
    ),
    ("gpus_per_node", "N", _SCHEDULERS, "GPUs to ask for (default: none)"),
    (
        "cpus_per_node",
        "N",
        _SCHEDULERS,
        "cores to ask for (default: the scheduler's; in SLURM at least 1 a trainer and 2 a GPU)",
    ),
    ("gpu_type", "NAME", _SCHEDULERS, "such as mi300x or H100; in Kubernetes amd or nvidia (default: none)"),
    (
        "python",
        "PATH",
        _CLUSTERS,
        "the nodes' interpreter (default: this one's path; in containers and clouds `python`)",
    ),
    ("setup", "LINE", _CLUSTERS, "bash to run before each worker; may be repeated (default: none)"),
    ("wrapper", "COMMAND", _CLUSTERS, "what the interpreter runs under, such as Apptainer (default: none)"),
    (
        "interface",
        "NAME",
        _CLUSTERS,
        "the nodes' network interface for the job's traffic (default: by route)",
    ),
    ("max_allocations", "N", _CLUSTERS, "new hosts for a replica since its last commit"),
    ("tunnel", None, "ssh slurm", "reach the nodes through the first, where they cannot be dialled"),
    ("hosts", "NAME[,NAME...]", "ssh", "as ssh knows them (default: none)"),
    ("ssh_option", "OPTION", "ssh", "for `ssh -o`; may be repeated (default: none)"),
    ("partition", "NAME", "slurm", "as in sbatch (default: the cluster's)"),
    ("time_limit", "TIME", "slurm", "of each allocation, as in sbatch --time (default: the partition's)"),
    ("warning_seconds", "N", "slurm", "how long before the time limit the run checkpoints and requeues"),
    ("job_per_node", None, "slurm", "submit a job for each node, so that none has a first node to lose"),
    (
        "slurm_option",
        "OPTION",
        "slurm",
        "one more directive, such as account=lab or exclusive (default: none)",
    ),
    ("image", "NAME", "kubernetes skypilot", "a container image that has Viceroy (default: none)"),
    ("namespace", "NAME", "kubernetes", "for the pods"),
    ("pod_template", "FILE", "kubernetes", "YAML with a pod's metadata and spec (default: none)"),
    (
        "resource",
        "NAME=VALUE",
        "kubernetes skypilot",
        "such as rdma/hca=1, or for SkyPilot use_spot=true (default: none)",
    ),
    ("mount", "PATH=URL", "skypilot", "a bucket to mount on each node; may be repeated (default: none)"),
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class LaunchConfig:
    launcher: Literal["local", "ssh", "slurm", "kubernetes", "skypilot"] = "local"
    dry_run: bool = False
    detach: bool = False
    nodes: int = 0
    gpus_per_node: int = 0
    cpus_per_node: int = 0
    gpu_type: str = ""
    python: str = ""
    setup: tuple[str, ...] = ()
    wrapper: str = ""
    interface: str = ""
    max_allocations: int = 3
    tunnel: bool = False
    hosts: tuple[str, ...] = ()
    ssh_option: tuple[str, ...] = ()
    partition: str = ""
    time_limit: str = ""
    warning_seconds: int = 120
    job_per_node: bool = False
    slurm_option: tuple[str, ...] = ()
    image: str = ""
    namespace: str = "default"
    pod_template: str = ""
    resource: tuple[str, ...] = ()
    mount: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, _, launchers, _ in OPTIONS:
            if (
                launchers
                and self.launcher not in launchers
                and getattr(self, name) != getattr(LaunchConfig, name)
            ):
                raise UsageError(f"{flag(name)} is for --launcher {' or '.join(launchers.split())}.")
        for name in ("nodes", "gpus_per_node", "cpus_per_node", "max_allocations"):
            within(flag(name), getattr(self, name), 0, 4096)
        within("--warning-seconds", self.warning_seconds, 1, 65_535)
        try:
            shlex.split(self.wrapper)
        except ValueError as error:
            raise UsageError(f"--wrapper is not a command: {error}.") from None
        if not all(re.fullmatch(r"[^=]+=.+", each) for each in self.resource):
            raise UsageError("--resource takes NAME=VALUE.")
        if not all(re.fullmatch(r"/[^=]*=\w+://.+", each) for each in self.mount):
            raise UsageError("--mount takes an absolute path and a bucket, such as /runs=gs://my-bucket.")
        if self.launcher == "ssh" and (not self.hosts or len(set(self.hosts)) < len(self.hosts)):
            raise UsageError("--launcher ssh needs --hosts, with each named once.")
        if self.launcher == "kubernetes" and not (self.image or self.pod_template):
            raise UsageError("--launcher kubernetes needs --image or --pod-template.")
        if self.gpu_type and not self.gpus_per_node:
            raise UsageError("--gpu-type needs --gpus-per-node.")
        if self.gpus_per_node and not self.gpu_type and self.launcher != "slurm":
            raise UsageError(f"--gpus-per-node needs --gpu-type with --launcher {self.launcher}.")


NAMES = {field.name for field in dataclasses.fields(LaunchConfig)}
