"""The settings that concern replicas and their faults, whatever they train."""

import dataclasses
import secrets
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from viceroy._base.usage import UsageError, multiple, positive, within
from viceroy.settings.launch import NAMES, LaunchConfig
from viceroy.storage.cadence import Interval
from viceroy.storage.locations import Location

Fault = Literal[
    "kill", "segfault", "exit", "exception", "freeze", "hang", "slow", "comm-abort", "nan", "oom",
    "gpu-error", "corrupt", "flip-gradient", "flip-activation", "flip-sum", "bad-chip", "host", "partition",
    "lighthouse",
]  # fmt: skip

MAX_REPLICAS = 256
MAX_PROCS = 1024
MAX_SECONDS = 10**7


def _new_run_folder() -> Path:
    # The suffix keeps apart runs that start in the same second.
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}").absolute()


@dataclass(frozen=True)
class RunConfig(LaunchConfig):
    replicas: int = 4
    min_replicas: int = 1
    spares: int = 0
    procs_per_replica: int = 1
    hosts_per_replica: int = 1
    workers: tuple[str, ...] = ()
    credentials: str = ""
    bulk: Literal["tls", "plain"] = "tls"
    reduce: Literal["viceroy", "nccl", "gloo"] = "viceroy"
    fault: tuple[Fault, ...] = ()
    fault_every: float = 5.0
    max_restarts: int = 5
    absence_timeout: float = 1.0
    silence_timeout: float = 10.0
    step_timeout: float = 600.0
    out: Path = field(default_factory=_new_run_folder)
    checkpoint_dir: str = ""
    checkpoint_every: int | str = "auto"
    keep_checkpoints: int = 3
    resume: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        within("--replicas", self.replicas, 1, MAX_REPLICAS)
        within("--min-replicas", self.min_replicas, 1, MAX_REPLICAS)
        if self.min_replicas > self.replicas:
            raise UsageError(
                f"--min-replicas ({self.min_replicas}) cannot exceed --replicas ({self.replicas})."
            )
        within("--spares", self.spares, 0, MAX_REPLICAS)
        within("--procs-per-replica", self.procs_per_replica, 1, 64)
        within("--hosts-per-replica", self.hosts_per_replica, 1, 64)
        multiple("--procs-per-replica", self.procs_per_replica, "--hosts-per-replica", self.hosts_per_replica)
        if self.launcher == "local" and self.hosts_per_replica > max(1, len(self.workers)):
            raise UsageError("--hosts-per-replica needs that many --workers, or a --launcher.")
        if self.launcher != "local" and (self.workers or self.credentials):
            raise UsageError("A --launcher starts the workers and makes the credentials itself.")
        if self.detach and not self.remote and {"host", "partition"} & set(self.fault):
            raise UsageError("With --detach, --fault host and partition need --workers or a --launcher.")
        procs = (self.replicas + self.spares) * self.procs_per_replica
        within("--replicas times --procs-per-replica", procs, 1, MAX_PROCS)
        positive("--fault-every", self.fault_every, MAX_SECONDS)
        within("--max-restarts", self.max_restarts, 0, 10**6)
        within("--absence-timeout", self.absence_timeout, 0.5, MAX_SECONDS)
        within("--silence-timeout", self.silence_timeout, 1, MAX_SECONDS)
        positive("--step-timeout", self.step_timeout, MAX_SECONDS)
        try:
            within("--checkpoint-every", Interval.parse(self.checkpoint_every).steps, 0, 10**9)
        except ValueError as error:
            raise UsageError(f"--checkpoint-every {error}.") from None
        within("--keep-checkpoints", self.keep_checkpoints, 1, 10**6)
        if self.workers and not self.credentials:
            raise UsageError("--workers needs --credentials: the workers' folder, or trust_all_connections.")
        encrypted = self.remote and self.credentials != "trust_all_connections" and self.bulk == "tls"
        if encrypted and self.reduce != "viceroy":
            raise UsageError(f"--reduce {self.reduce} encrypts nothing, so it needs --bulk plain.")
        if len(set(self.workers)) < len(self.workers):
            raise UsageError("--workers names an address twice.")
        if set(self.fault) - {"lighthouse"} and self.replicas == 1:
            raise UsageError("--fault needs at least 2 replicas, since a failed one heals from the others.")
        if "bad-chip" in self.fault and self.replicas < 3:
            raise UsageError("--fault bad-chip needs at least 3 replicas, for a majority.")
        if "comm-abort" in self.fault and self.procs_per_replica == 1:
            raise UsageError(
                "--fault comm-abort needs --procs-per-replica 2 or more, for a collective to fail."
            )
        if "host" in self.fault and len(self.workers) == 1:
            raise UsageError("--fault host needs at least 2 workers.")

    @property
    def remote(self) -> bool:
        return bool(self.workers) or self.launcher != "local"

    @property
    def procs_per_host(self) -> int:
        """Of one replica."""
        return self.procs_per_replica // self.hosts_per_replica

    @property
    def checkpoints(self) -> Location:
        return Location.of(self.checkpoint_dir or self.out / "checkpoints")

    @property
    def succession_seconds(self) -> float:
        """For how long training goes on after the controller has gone. Then it stops, with a checkpoint."""
        return 300.0 if self.detach else 0.0

    @property
    def lease(self) -> float:
        """Seconds after the controller has gone at which the hosts end all that is left of the run."""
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
