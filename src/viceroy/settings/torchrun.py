"""torchrun's flags, as `viceroy run` takes them. `--max-restarts` is among the settings of every run."""

import os
import re
import signal
from dataclasses import dataclass
from typing import Any, Literal
from urllib.parse import urlsplit

from viceroy._base.usage import UsageError
from viceroy.settings.run import MAX_PROCS, MAX_SECONDS
from viceroy.settings.schema import Settings, between, positive_up_to, setting

_STATIC_PORT, _DYNAMIC_PORT = 29500, 29400


def _parse_nodes(name: str, value: Any) -> int:
    if not (found := re.fullmatch(r"([0-9]{1,9})(?::([0-9]{1,9}))?", str(value))):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if found[2] and int(found[1]) != int(found[2]):
        raise UsageError(
            f"{name} {value} asks for a group that changes its size, and a restored group keeps its size. "
            "Give one number; a node that starts later takes the place of one that is lost."
        )
    return int(found[1])


def _check_processes(name: str, value: str) -> None:
    if value not in ("auto", "cpu", "gpu") and not (re.fullmatch("[0-9]{1,4}", value) and int(value)):
        raise UsageError(f"{name} must be a positive number, auto, cpu or gpu, not {value!r}.")


def _check_streams(name: str, value: str) -> None:
    if not re.fullmatch(r"[0-3]|[0-9]{1,4}:[0-3](,[0-9]{1,4}:[0-3])*", value):
        raise UsageError(f"{name} must be 0, 1, 2 or 3, or a list such as 0:1,1:3, not {value!r}.")


def _check_signal(name: str, value: str) -> None:
    if value not in signal.Signals.__members__ or value in ("SIGKILL", "SIGSTOP"):
        raise UsageError(f"{name} must be a signal that can be handled, such as SIGUSR1, not {value!r}.")


def streams_of(value: str, local_rank: int) -> int:
    """What `--redirects` or `--tee` gives for that rank."""
    pairs = (each.split(":") for each in value.split(","))
    return (
        {int(rank): int(streams) for rank, streams in pairs}.get(local_rank, 0)
        if ":" in value
        else int(value)
    )


@dataclass(frozen=True)
class TorchrunConfig(Settings):
    """Any of these makes `viceroy run` stand in for torchrun. Each is also read from `PET_` and its name."""

    nproc_per_node: str = setting("1", "ranks on each node", metavar="N|auto|cpu|gpu", range=_check_processes)
    nnodes: int | str = setting(
        1, "the group's nodes", metavar="N", parse=_parse_nodes, range=between(1, MAX_PROCS)
    )
    node_rank: int = setting(0, "this node's number, where each has a command", range=between(0, MAX_PROCS))
    master_addr: str = setting("127.0.0.1", "node 0's address", metavar="HOST")
    master_port: int = setting(_STATIC_PORT, "where the nodes meet", metavar="PORT", range=between(0, 65535))
    rdzv_backend: Literal["static", "c10d"] = setting("static", "with c10d, the nodes need no --node-rank")
    rdzv_endpoint: str = setting("", "where the nodes meet", metavar="HOST[:PORT]")
    rdzv_id: str = setting("none", "the same on all nodes of one run", metavar="NAME")
    rdzv_conf: tuple[str, ...] = setting(
        (), "of these, is_host, join_timeout and timeout are used", metavar="KEY=VALUE[,...]", commas=True
    )
    standalone: bool = setting(False, "one node, which meets no other")
    local_addr: str = setting(
        "", "where the other nodes reach this one", metavar="HOST", default_text="by route"
    )
    role: str = setting("default", "for ROLE_NAME and the prefix of --tee", metavar="NAME")
    no_python: bool = setting(False, "run a program that is not Python; it cannot be restored")
    log_dir: str = setting("", "for --redirects and --tee", metavar="DIR", default_text="logs/ in --out")
    redirects: str = setting("0", "send stdout (1), stderr (2) or both (3) to files", range=_check_streams)
    tee: str = setting("0", "as --redirects, and to the terminal too", range=_check_streams)
    local_ranks_filter: tuple[int, ...] = setting(
        (), "show only these ranks' output", metavar="N[,N...]", default_text="all", commas=True
    )
    signals_to_handle: tuple[str, ...] = setting(
        ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"),
        "these stop the run too",
        metavar="NAME[,NAME...]",
        default_text="SIGQUIT",
        commas=True,
        range=_check_signal,
    )
    shutdown_timeout: float = setting(
        30.0,
        "how long a script that cannot be restored has after such a signal",
        metavar="SECONDS",
        range=between(0, MAX_SECONDS),
    )
    virtual_local_rank: bool = setting(False, "show each rank only its own GPU, with LOCAL_RANK 0")
    numa_binding: str = setting("", "with any mode, keep each rank on its GPU's NUMA node", metavar="MODE")
    run_path: bool = setting(False, "has no effect")
    start_method: Literal["spawn", "fork", "forkserver"] = setting("spawn", "has no effect")
    monitor_interval: float = setting(
        0.1, "has no effect", metavar="SECONDS", range=positive_up_to(MAX_SECONDS)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.standalone and self.nodes > 1:
            raise UsageError("--standalone is for one node, so it cannot have --nnodes above 1.")
        if self.rdzv_backend == "static" and self.node_rank >= self.nodes:
            raise UsageError(f"--node-rank must be below --nnodes ({self.nodes}), not {self.node_rank}.")
        if not all("=" in each for each in self.rdzv_conf):
            raise UsageError("--rdzv-conf takes KEY=VALUE[,KEY=VALUE...].")

    @property
    def nodes(self) -> int:
        """`nnodes`, as a number."""
        return int(self.nnodes)

    @property
    def endpoint(self) -> tuple[str, int]:
        """The host and the port at which the nodes meet."""
        static = self.rdzv_backend == "static"
        if static and not self.rdzv_endpoint:
            return self.master_addr.strip("[]"), self.master_port
        try:
            parts = urlsplit(f"//{self.rdzv_endpoint}")
            return parts.hostname or "localhost", parts.port or (
                self.master_port if static else _DYNAMIC_PORT
            )
        except ValueError:
            raise UsageError(
                f"--rdzv-endpoint must be HOST or HOST:PORT, not {self.rdzv_endpoint!r}."
            ) from None

    @property
    def options(self) -> dict[str, str]:
        """Those of `--rdzv-conf`."""
        return {
            key.strip(): value.strip() for key, _, value in (each.partition("=") for each in self.rdzv_conf)
        }

    @property
    def join_seconds(self) -> float:
        """How long the nodes wait for each other."""
        text = self.options.get("join_timeout") or self.options.get("timeout") or "600"
        if not re.fullmatch(r"[0-9]{1,7}(\.[0-9]*)?", text):
            raise UsageError(f"A timeout in --rdzv-conf must be a number of seconds, not {text!r}.")
        return float(text)

    def processes(self, gpus: int) -> int:
        """`nproc_per_node`, as a number, on a node with so many GPUs."""
        if self.nproc_per_node.isdecimal():
            return int(self.nproc_per_node)
        if self.nproc_per_node == "gpu" and not gpus:
            raise UsageError("--nproc-per-node gpu needs a GPU; `viceroy doctor` says why there is none.")
        return gpus if gpus and self.nproc_per_node != "cpu" else len(os.sched_getaffinity(0))
