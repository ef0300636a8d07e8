"""Whether this host has a GPU fabric, and what NCCL or RCCL calls it."""

from pathlib import Path

from viceroy import _core

_CARDS = Path("/sys/class/infiniband")
_DEVICE_FILES = Path("/dev/infiniband")
# AWS's plug-in had the second name until its version 1.13.
_EFA_NETWORKS = "Libfabric", "AWS Libfabric"


def nccl_networks(cards: Path = _CARDS, device_files: Path = _DEVICE_FILES) -> tuple[str, ...]:
    """The names of the NCCL networks to try, in order. There are none if NCCL would have only sockets.

    A communicator is bound to one of these by name, since NCCL would otherwise fall back to sockets, which
    it does not encrypt.
    """
    if chosen := _core.nccl_setting("NCCL_NET"):
        return () if chosen.lower() == "socket" else (chosen,)
    if not any(device_files.glob("uverbs*")):  # A container sees the host's cards even if it was given none.
        return ()
    # A card that is emulated in software, such as Soft-RoCE, has no driver.
    drivers = {
        driver.resolve().name
        for state in cards.glob("*/ports/*/state")
        if (driver := state.parents[2] / "device/driver").exists() and "ACTIVE" in state.read_text()
    }
    if "efa" in drivers:
        return _EFA_NETWORKS
    return ("IB",) if drivers and _core.nccl_setting("NCCL_IB_DISABLE") in ("", "0") else ()
