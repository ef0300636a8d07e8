"""The settings that concern replicas and their faults, whatever they train."""

import dataclasses
import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from viceroy._base import urls
from viceroy._base.text import check_utf8
from viceroy._base.usage import UsageError, multiple, within
from viceroy.settings.launch import NAMES, LaunchConfig
from viceroy.settings.parsing import convert
from viceroy.settings.schema import between, positive_up_to, setting
from viceroy.storage.cadence import Interval
from viceroy.storage.locations import Location, is_url

Fault = Literal[
    "kill", "segfault", "exit", "exception", "freeze", "hang", "slow", "comm-abort", "nan", "oom",
    "gpu-error", "corrupt", "flip-gradient", "flip-activation", "flip-sum", "bad-chip", "host", "partition",
    "lighthouse",
]  # fmt: skip

Tracker = Literal["wandb", "mlflow", "tensorboard", "none"]

MAX_REPLICAS = 256
MAX_PROCS = 1024
MAX_SECONDS = 10**7


def _new_run_folder() -> Path:
    # The suffix keeps apart runs that start in the same second.
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


def _parse_folder(name: str, value: Any) -> Any:
    if isinstance(value, str) and is_url(value):
        raise UsageError(f"{name} must be a folder, not the URL {value}. Give that as --checkpoint-dir.")
    return convert(name, value, Path)


def _parse_location(name: str, value: Any) -> str:
    return str(Location.of(os.path.expanduser(convert(name, value, str))))


def _parse_interval(name: str, value: Any) -> int | str:
    text = value.strip().lower() if isinstance(value, str) else str(convert(name, value, int))
    return (int(text) or "off") if re.fullmatch("[0-9]{1,18}", text) else text


def _check_interval(name: str, value: int | str) -> None:
    try:
        within(name, Interval.parse(value).steps, 0, 10**9)
    except ValueError as error:
        raise UsageError(f"{name} {error}.") from None


@dataclass(frozen=True)
class RunConfig(LaunchConfig):
    """The settings that `viceroy train` and `viceroy run` share."""

    replicas: int = setting(
        4, "copies of the model", default_text="4 in `viceroy train`", range=between(1, MAX_REPLICAS)
    )
    min_replicas: int = setting(1, "training waits while there are fewer", range=between(1, MAX_REPLICAS))
    spares: int = setting(
        0,
        "more replicas, which keep up with the state and step in when one fails",
        range=between(0, MAX_REPLICAS),
    )
    procs_per_replica: int = setting(1, "the ranks of each replica", range=between(1, MAX_PROCS))
    hosts_per_replica: int = setting(
        1, "the hosts over which each replica's ranks are spread", range=between(1, MAX_PROCS)
    )
    workers: tuple[str, ...] = setting(
        (),
        "hosts for the replicas, from `viceroy worker`",
        metavar="ADDRESS[,ADDRESS...]",
        default_text="this one",
        commas=True,
    )
    credentials: str = setting("", "those of the workers, or trust_all_connections", metavar="DIR")
    bulk: Literal["auto", "tls", "plain"] = setting(
        "auto",
        "how gradients and healed state cross hosts: auto encrypts TCP and uses RDMA cards, tls allows only "
        "encrypted TCP, and plain encrypts nothing",
    )
    reduce: Literal["auto", "viceroy", "nccl", "gloo"] = setting(
        "auto", "whose all-reduce joins the replicas: auto takes NCCL or RCCL where there is a GPU fabric"
    )
    fault: tuple[Fault, ...] = setting(
        (), f"faults to inject: {', '.join(get_args(Fault))}", metavar="KIND[,KIND...]", commas=True
    )
    fault_every: float = setting(
        5.0,
        "mean time between injected faults; without --fault they are kills",
        metavar="SECONDS",
        range=positive_up_to(MAX_SECONDS),
    )
    max_restarts: int = setting(
        5, "tries since a replica's last commit before it is retired", range=between(0, 10**6)
    )
    absence_timeout: float = setting(
        1.0,
        "the others go on without a replica that is silent for this long",
        metavar="SECONDS",
        range=between(0.5, MAX_SECONDS),
    )
    silence_timeout: float = setting(
        10.0,
        "a trainer that is silent for this long has failed",
        metavar="SECONDS",
        range=between(1, MAX_SECONDS),
    )
    step_timeout: float = setting(
        600.0,
        "a trainer that makes no progress for this long has failed",
        metavar="SECONDS",
        range=positive_up_to(MAX_SECONDS),
    )
    out: Path = setting(
        help="where the events, checkpoints and model go",
        metavar="DIR",
        factory=_new_run_folder,
        default_text="a new folder in runs/",
        parse=_parse_folder,
        range=check_utf8,
    )
    checkpoint_dir: str = setting(
        "",
        "a folder or an fsspec URL for the checkpoints and model",
        metavar="DIR|URL",
        default_text="in --out",
        parse=_parse_location,
        range=check_utf8,
    )
    checkpoint_every: int | str = setting(
        "auto",
        "such as 500, 10m or off",
        metavar="STEPS|TIME",
        default_text="auto, at most 10 minutes apart",
        parse=_parse_interval,
        range=_check_interval,
    )
    snapshots: Literal["on", "off"] = setting(
        "on", "whether each rank's state is kept in its host's memory, to go on from after a restart"
    )
    keep_checkpoints: int = setting(3, "older ones are removed", range=between(1, 10**6))
    report_to: tuple[Tracker, ...] = setting(
        (), "send the metrics to wandb, mlflow or tensorboard", metavar="NAME[,NAME...]", commas=True
    )
    resume: bool = setting(
        False, "go on from the newest checkpoint, if there is one, with that run's settings as defaults"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if is_url(self.checkpoint_dir) and urls.has_secrets(self.checkpoint_dir):
            raise UsageError(
                "--checkpoint-dir is written to the run's log, so its URL may have no password or query."
                " Give those in fsspec's configuration, such as the variable FSSPEC_SFTP_PASSWORD."
            )
        if self.min_replicas > self.replicas:
            raise UsageError(
                f"--min-replicas ({self.min_replicas}) cannot exceed --replicas ({self.replicas})."
            )
        multiple("--procs-per-replica", self.procs_per_replica, "--hosts-per-replica", self.hosts_per_replica)
        on_loopback = not self.workers and "host" in self.fault  # The run then starts its own workers.
        if (
            self.launcher == "local"
            and self.hosts_per_replica > max(1, len(self.workers))
            and not on_loopback
        ):
            raise UsageError("--hosts-per-replica needs that many --workers, or a --launcher.")
        if self.launcher != "local" and (self.workers or self.credentials):
            raise UsageError("A --launcher starts the workers and makes the credentials itself.")
        if self.detach and not self.remote and {"host", "partition"} & set(self.fault):
            raise UsageError("With --detach, --fault host and partition need --workers or a --launcher.")
        procs = (self.replicas + self.spares) * self.procs_per_replica
        within("--replicas times --procs-per-replica", procs, 1, MAX_PROCS)
        if self.workers and not self.credentials:
            raise UsageError("--workers needs --credentials: the workers' folder, or trust_all_connections.")
        encrypted = self.remote and self.credentials != "trust_all_connections" and self.bulk != "plain"
        if self.bulk == "tls" and self.credentials == "trust_all_connections":
            raise UsageError("--bulk tls needs --credentials to be a folder, since TLS needs keys.")
        if self.bulk == "tls" and self.hosts_per_replica > 1:
            raise UsageError(
                "--bulk tls cannot be honoured with --hosts-per-replica, since a replica's own ranks talk "
                "through NCCL or Gloo, which encrypt nothing. Leave it out."
            )
        if encrypted and self.reduce in ("nccl", "gloo"):
            raise UsageError(f"--reduce {self.reduce} encrypts nothing, so it needs --bulk plain.")
        if len(set(self.workers)) < len(self.workers):
            raise UsageError("--workers names an address twice.")
        if set(self.fault) - {"lighthouse"} and self.replicas == 1 and self.snapshots == "off":
            raise UsageError("--fault needs at least 2 replicas, or snapshots to go on from.")
        if "host" in self.fault and self.replicas == self.hosts_per_replica == 1:
            raise UsageError("--fault host needs at least 2 replicas, or --hosts-per-replica 2 or more.")
        if "bad-chip" in self.fault and self.replicas < 3:
            raise UsageError("--fault bad-chip needs at least 3 replicas, for a majority.")
        for kind in ("flip-gradient", "flip-activation"):
            if kind in self.fault and self.replicas + self.spares < 3:
                raise UsageError(f"--fault {kind} needs at least 3 replicas, since it may retire one.")
        if "comm-abort" in self.fault and self.procs_per_replica == 1:
            raise UsageError(
                "--fault comm-abort needs --procs-per-replica 2 or more, for a collective to fail."
            )
        if "host" in self.fault and len(self.workers) == 1:
            raise UsageError("--fault host needs at least 2 workers.")

    @property
    def remote(self) -> bool:
        """Whether the replicas run on other hosts than the controller's."""
        return bool(self.workers) or self.launcher != "local"

    @property
    def procs_per_host(self) -> int:
        """How many of one replica's ranks share a host."""
        return self.procs_per_replica // self.hosts_per_replica

    @property
    def checkpoints(self) -> Location:
        """The folder or URL that holds the checkpoints."""
        return Location.of(self.checkpoint_dir or self.out / "checkpoints")

    @property
    def succession_seconds(self) -> float:
        """For how long training goes on after the controller has gone. Then it stops, with a checkpoint."""
        return 300.0 if self.detach else 0.0

    @property
    def proc_lease_seconds(self) -> float:
        """For how long the hosts keep the run's leased procs after the controller has gone."""
        return self.succession_seconds + 2 * self.patience

    @property
    def patience(self) -> float:
        """Seconds for starting a trainer or saving the model, which can take far longer than a step."""
        return max(self.step_timeout, 600.0)

    def as_dict(self) -> dict[str, Any]:
        """The settings as JSON values, which `make_config` accepts back. A launcher's are left out:
        they suit one launch, and its set-up lines may hold secrets.
        """
        values = dataclasses.asdict(self) | {"out": str(self.out)}
        return {name: value for name, value in values.items() if value != "" and name not in NAMES}
