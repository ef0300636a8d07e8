"""The settings that say where a run's machines come from."""

import re
import shlex
from dataclasses import dataclass
from typing import Literal, get_args

from viceroy._base.usage import UsageError
from viceroy.settings.schema import Settings, between, declarations, flag, setting

Launcher = Literal["local", "ssh", "slurm", "kubernetes", "skypilot"]
CLUSTERS: tuple[str, ...] = tuple(name for name in get_args(Launcher) if name != "local")
"""The launchers that start workers on other machines."""
SCHEDULERS = tuple(name for name in CLUSTERS if name != "ssh")
"""Those that also choose the machines."""
_COUNT = between(0, 4096)


@dataclass(frozen=True)
class LaunchConfig(Settings):
    """Which launcher provides the machines, and what it is asked for."""

    launcher: Launcher = setting("local", "where the machines come from")
    dry_run: bool = setting(False, "print what would be submitted, and start nothing")
    detach: bool = setting(False, "leave the run going without this terminal; see `viceroy status`")
    nodes: int = setting(
        0,
        "how many; any beyond the need are spares",
        default_text="what the replicas need, but not all on one",
        range=_COUNT,
        launchers=SCHEDULERS,
    )
    gpus_per_node: int = setting(
        0, "GPUs to ask for", default_text="none", range=_COUNT, launchers=SCHEDULERS
    )
    cpus_per_node: int = setting(
        0,
        "cores to ask for",
        default_text="the scheduler's; in SLURM at least 1 a trainer and 2 a GPU",
        range=_COUNT,
        launchers=SCHEDULERS,
    )
    gpu_type: str = setting(
        "", "such as mi300x or H100; in Kubernetes amd or nvidia", metavar="NAME", launchers=SCHEDULERS
    )
    python: str = setting(
        "",
        "the nodes' interpreter",
        metavar="PATH",
        default_text="this one's path; in containers and clouds `python`",
        launchers=CLUSTERS,
    )
    setup: tuple[str, ...] = setting(
        (), "bash to run before each worker; may be repeated", metavar="LINE", launchers=CLUSTERS
    )
    wrapper: str = setting(
        "", "what the interpreter runs under, such as Apptainer", metavar="COMMAND", launchers=CLUSTERS
    )
    interface: str = setting(
        "",
        "the nodes' network interface for the job's traffic",
        metavar="NAME",
        default_text="by route",
        launchers=CLUSTERS,
    )
    max_allocations: int = setting(
        3, "new hosts for each of a replica's own, since its last commit", range=_COUNT, launchers=CLUSTERS
    )
    tunnel: bool = setting(
        False, "reach the nodes through the first, where they cannot be dialled", launchers=("ssh", "slurm")
    )
    hosts: tuple[str, ...] = setting(
        (), "as ssh knows them", metavar="NAME[,NAME...]", commas=True, launchers=("ssh",)
    )
    ssh_option: tuple[str, ...] = setting(
        (), "for `ssh -o`; may be repeated", metavar="OPTION", launchers=("ssh",)
    )
    partition: str = setting(
        "", "as in sbatch", metavar="NAME", default_text="the cluster's", launchers=("slurm",)
    )
    time_limit: str = setting(
        "",
        "of each allocation, as in sbatch --time",
        metavar="TIME",
        default_text="the partition's",
        launchers=("slurm",),
    )
    warning_seconds: int = setting(
        120,
        "how long before the time limit the run checkpoints and requeues",
        range=between(1, 65_535),
        launchers=("slurm",),
    )
    job_per_node: bool = setting(
        False, "submit a job for each node, so that none has a first node to lose", launchers=("slurm",)
    )
    slurm_option: tuple[str, ...] = setting(
        (), "one more directive, such as account=lab or exclusive", metavar="OPTION", launchers=("slurm",)
    )
    image: str = setting(
        "", "a container image that has Viceroy", metavar="NAME", launchers=("kubernetes", "skypilot")
    )
    namespace: str = setting("default", "for the pods", metavar="NAME", launchers=("kubernetes",))
    pod_template: str = setting(
        "", "YAML with a pod's metadata and spec", metavar="FILE", launchers=("kubernetes",)
    )
    resource: tuple[str, ...] = setting(
        (),
        "such as rdma/hca=1, or for SkyPilot use_spot=true",
        metavar="NAME=VALUE",
        launchers=("kubernetes", "skypilot"),
    )
    mount: tuple[str, ...] = setting(
        (), "a bucket to mount on each node; may be repeated", metavar="PATH=URL", launchers=("skypilot",)
    )

    def __post_init__(self) -> None:
        for name, declared in declarations(LaunchConfig).items():
            launchers = declared.setting.launchers
            if launchers and self.launcher not in launchers and getattr(self, name) != declared.default:
                raise UsageError(f"{flag(name)} is for --launcher {' or '.join(launchers)}.")
        super().__post_init__()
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


NAMES = frozenset(declarations(LaunchConfig))
