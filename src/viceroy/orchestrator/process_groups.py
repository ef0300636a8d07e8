"""The ranks of one replica: their cores and their process group, of which other replicas are no part."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from viceroy import _core, ft
from viceroy._base import routes, sockets
from viceroy._base.affinity import cpu_numbers
from viceroy._base.fabric import nccl_networks
from viceroy.orchestrator.workload import RankPlacement
from viceroy.spmd import set_torchrun_variables

_PCI = Path("/sys/bus/pci/devices")
_stores: list[dist.TCPStore] = []
_relays: list[sockets.Relay] = []


def open_store(host: str = sockets.LOOPBACK) -> int:
    """On rank 0. Each incarnation has a store of its own, so it cannot see an earlier one's keys."""
    _stores.append(store := sockets.serve_store(host))
    return store.port


def _credentials(seat: ft.Seat, host: str) -> tuple[bytes, bytes] | None:
    return seat.network.credentials if seat.network and host != sockets.LOOPBACK else None


def offer_store(seat: ft.Seat, host: str) -> int:
    """On rank 0: the port at `host` that the replica's ranks give to `reach_store`."""
    if not (credentials := _credentials(seat, host)):
        return open_store(host)
    open_store()
    _relays.append(gate := sockets.Relay.gate(_stores[-1], host, credentials))
    return gate.port


def reach_store(seat: ft.Seat, placement: RankPlacement) -> RankPlacement:
    """With the address at which torch finds the store from this rank."""
    if not (credentials := _credentials(seat, placement.store_host)):
        return placement
    if seat.rank == 0:
        return replace(placement, store_host=sockets.LOOPBACK, store=_stores[0].port)
    _relays.append(relay := sockets.Relay.to_gate(placement.store_host, placement.store, credentials))
    return replace(placement, store_host=relay.host, store=relay.port)


def share_cores(procs: int) -> None:
    """Takes this trainer's share of the cores that so many use, unless the user has chosen a number."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // procs))


def stay_near(gpu: int) -> None:
    """Keeps this process on the cores of the GPU's NUMA node, and with that its new memory too."""
    card: Any = torch.cuda.get_device_properties(gpu)
    address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
    with contextlib.suppress(OSError, ValueError):  # A virtual machine may not say.
        # A scheduler may have granted none of them.
        if cores := cpu_numbers((_PCI / address / "local_cpulist").read_text()) & os.sched_getaffinity(0):
            for thread in os.listdir("/proc/self/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)


def stay_on_loopback() -> None:
    """Keeps Gloo off the network, unless an interface has been chosen."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def prepare_nccl(seat: ft.Seat, placement: RankPlacement, replicas_per_host: int) -> None:
    """NCCL refuses two ranks on one card, unless they seem to be on different hosts."""
    among_replicas = seat.reduce == "nccl"
    bulk = seat.network.bulk if seat.network else "tls"
    # With plain bulk traffic, a script may ask for NCCL itself.
    may_cross_hosts = bulk == "plain" or (bulk == "auto" and (among_replicas or nccl_networks()))
    on_one_host = routes.host_of(seat.lighthouse) == sockets.LOOPBACK or not seat.network
    if on_one_host or not (may_cross_hosts or _core.nccl_setting("NCCL_SOCKET_IFNAME")):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if 0 < torch.cuda.device_count() < placement.local_ranks * (replicas_per_host if among_replicas else 1):
        os.environ["NCCL_HOSTID"] = f"rank-{seat.replica}-{seat.rank}"


def stand_in_for_torchrun(
    seat: ft.Seat, placement: RankPlacement, replicas: int, replicas_per_host: int
) -> None:
    """The script's `init_process_group` then joins just this replica's ranks."""
    share_cores(replicas_per_host * placement.local_ranks)
    stay_on_loopback()
    prepare_nccl(seat, placement, replicas_per_host)
    gpus = torch.cuda.device_count()
    port = placement.store or open_store()
    set_torchrun_variables(placement.store_host, port, seat.rank, seat.ranks, placement.local_ranks)
    if gpus:
        stay_near(gpu := placement.gpu(seat.rank, gpus))
        os.environ["LOCAL_RANK"] = str(gpu)  # Scripts take it for the GPU.
    variables = {
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": seat.incarnation,
        "VICEROY_REPLICA": seat.replica,
        "REPLICA_GROUP_ID": seat.replica,  # TorchFT's scripts read these three.
        "NUM_REPLICA_GROUPS": max(replicas, seat.replica + 1),
        "TORCHFT_LIGHTHOUSE": seat.lighthouse,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


def join_ranks(seat: ft.Seat, device: torch.device, placement: RankPlacement) -> None:
    """Makes the default process group, of just this replica's ranks."""
    stay_on_loopback()
    store = _stores[0] if _stores else dist.TCPStore(placement.store_host, placement.store)
    backend = "gloo" if device.type == "cpu" else "nccl"
    if backend == "nccl":  # From torch 2.15 a group binds to this GPU, and not to the current one.
        os.environ["LOCAL_RANK"] = str(device.index)
    dist.init_process_group(backend, store=store, rank=seat.rank, world_size=seat.ranks)


def is_collective_error(error: Exception) -> bool:
    """Whether this may only be the effect of another rank's death."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))
