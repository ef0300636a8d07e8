"""Who a process is in a job, and how it reaches the others."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from viceroy._base.text import say

if TYPE_CHECKING:
    from viceroy.ft.group import Group
    from viceroy.ft.snapshot_files import SnapshotHost

CREDENTIAL_FILES = "ca.pem", "key.pem"


@dataclass(frozen=True)
class Network:
    """For a lighthouse at a `tcp://` address. The all-reduce and healing can then cross hosts too."""

    credentials: tuple[bytes, bytes] | None = field(repr=False)
    """The job's `ca` and `private_key`. None admits anyone, and encrypts nothing."""
    bulk: Literal["auto", "tls", "plain"] = "auto"
    """How gradients and healed state cross hosts. "auto" encrypts TCP, and uses RDMA cards, which encrypt
    nothing, where there are any. "tls" allows only encrypted TCP. "plain" admits TCP by a token and does not
    encrypt it."""
    host: str = ""
    """The local address for that traffic; by default the one from which the lighthouse is reached."""
    transport: str = field(default_factory=lambda: os.environ.get("VICEROY_TRANSPORT") or "auto")
    """Forces one of the transports in docs/rdma.md."""
    streams: int = field(default_factory=lambda: int(os.environ.get("VICEROY_STREAMS") or 0))
    """TCP connections to each peer. Zero goes by the number of cores."""

    def __post_init__(self) -> None:
        if self.bulk not in ("auto", "tls", "plain"):
            raise ValueError(f"bulk must be auto, tls or plain, not {self.bulk!r}")
        if self.bulk == "tls" and not self.credentials:
            raise ValueError("bulk traffic cannot be encrypted with TLS without credentials")
        if self.bulk == "tls" and self.transport.startswith("verbs"):
            raise ValueError("verbs encrypts nothing, so it cannot carry bulk traffic that is set to tls")


def read_credentials(folder: Path) -> tuple[bytes, bytes]:
    """The `ca` and `private_key` in a folder that `viceroy credentials` has made."""
    ca, private_key = ((folder / name).read_bytes() for name in CREDENTIAL_FILES)
    return ca, private_key


@dataclass(frozen=True)
class Seat:
    """A rank's identity in a job, and its lighthouse's address.

    A restarted replica needs a higher `incarnation`.
    """

    lighthouse: str
    job: str
    replica: int
    incarnation: int = 0
    rank: int = 0
    ranks: int = 1
    network: Network | None = None
    reduce: str = "auto"
    """Whose all-reduce joins the replicas: "auto", "viceroy", "nccl" or "gloo"."""

    @staticmethod
    def current() -> Seat | None:
        """The one from `viceroy run`, or else from the environment. All of a replica's ranks must call it."""
        if launcher.seat or "VICEROY_LIGHTHOUSE" not in os.environ:
            return launcher.seat
        lighthouse = os.environ["VICEROY_LIGHTHOUSE"]
        seat = from_environment(
            lighthouse, network_from_environment() if lighthouse.startswith("tcp://") else None
        )
        return _with_first_ranks_incarnation(seat)


class Stopped(SystemExit):
    """This rank will not get the final weights. Uncaught, it ends the script: with status 0 if the job was
    stopped, and with the `cause` and status 1 if the job has a result that can no longer be had."""

    def __init__(self, released: bool, cause: str = "") -> None:
        super().__init__(cause or 0)
        self.released = released
        """Whether it was told to stop. If not, it came after the job had ended."""


@dataclass
class Launcher:
    """Process-wide hooks between `viceroy run` and the jobs that its script makes."""

    seat: Seat | None = None
    on_join: Callable[[], object] = lambda: None
    on_commit: Callable[[dict[str, Any]], object] = lambda commit: None
    """For a script whose commits another library decides. Any number of its replicas may tell of each."""
    on_event: Callable[[dict[str, Any]], object] = lambda event: say(str(event))
    """For one that belongs in the run's log."""
    jobs: list[Any] = field(default_factory=list)
    """Those that are open."""
    managers: list[Any] = field(default_factory=list)
    """The same for TorchFT's Managers, which can donate only while the script runs."""
    snapshots: SnapshotHost | None = None
    """Where this process keeps snapshots for its successor, if it is to take any."""
    group: Group | None = None
    """In place of a `seat`, under `viceroy run --nproc-per-node`."""
    stop_signal: int = 0
    """The signal for which that group has been told to stop."""
    signalled: bool = False
    """Whether the script has been sent that signal, since it cannot be stopped with a checkpoint."""
    runs_script: bool = True
    """False for `viceroy train`, whose loop treats its replicas alike and names all its state."""
    last_steps: dict[tuple[str, str, int, int], tuple[int, int]] = field(default_factory=dict)
    """For each lighthouse, job, replica and rank, the incarnation and the last step of the job before."""


launcher = Launcher()


def refuse(cause: str, kind: type[Exception] = RuntimeError) -> NoReturn:
    """Raises for a script error that a restart would meet again, and ends a supervised run at once."""
    if launcher.seat or launcher.group:
        launcher.on_event({"event": "fatal", "cause": cause})
    raise kind(cause)


def from_environment(
    lighthouse: str,
    network: Network | None,
    replica: str = "",
    rank: int | None = None,
    ranks: int | None = None,
) -> Seat:
    """A seat from torchrun's and Viceroy's variables. `replica` is for when `VICEROY_REPLICA` is not set.

    Its incarnation is this process's clock, so a replica of several ranks must still agree on rank 0's. A
    launcher's count of restarts would not do, since it may differ among ranks and may start again.
    """
    if not (replica := os.environ.get("VICEROY_REPLICA") or replica).isdecimal():
        raise ValueError("VICEROY_REPLICA must be this replica's number, from 0")
    rank = int(os.environ.get("RANK", 0)) if rank is None else rank
    ranks = ranks or int(os.environ.get("WORLD_SIZE", 1))
    job, reduce = os.environ.get("VICEROY_JOB", "job"), os.environ.get("VICEROY_REDUCE", "auto")
    return Seat(lighthouse, job, int(replica), time.time_ns() // 1000, rank, ranks, network, reduce)


def network_from_environment(default_credentials: str | None = None) -> Network:
    """The `Network` that Viceroy's variables describe."""
    folder = os.environ.get("VICEROY_CREDENTIALS") or default_credentials
    if not folder:
        raise ValueError(
            "a tcp:// lighthouse needs VICEROY_CREDENTIALS: a folder from `viceroy credentials`, "
            "or trust_all_connections"
        )
    return Network(
        None if folder == "trust_all_connections" else read_credentials(Path(folder)),
        os.environ.get("VICEROY_BULK", "auto"),  # type: ignore[arg-type]
        os.environ.get("VICEROY_BULK_HOST", ""),
    )


def _with_first_ranks_incarnation(seat: Seat) -> Seat:
    if seat.ranks == 1:
        return seat
    import torch.distributed as dist

    if not dist.is_initialized():
        raise RuntimeError("a replica of several ranks must call init_process_group before it joins a job")
    dist.broadcast_object_list(shared := [seat.incarnation], 0)
    return replace(seat, incarnation=shared[0])
