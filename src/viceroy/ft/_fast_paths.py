"""Keeps a rank off the fast paths that do not work on its host."""

import os
import socket

import torch

from viceroy._base import fast_paths
from viceroy.ft.seat import Seat, launcher

# A new run tries a path again that failed this long ago. A restarted replica never spends that time.
_RETRY_SECONDS = 600


def check_fast_paths(seat: Seat, device: torch.device, solo: bool = False) -> bool:
    """Call it before the rank makes its transport. It puts each path that is turned off in the run's log.

    Returns whether none was.
    """
    transport = seat.network.transport if seat.network else os.environ.get("VICEROY_TRANSPORT") or "auto"
    gpu = None
    if device.type != "cpu" and not solo:
        gpu = torch.cuda.current_device() if device.index is None else device.index
    failed = fast_paths.check(
        gpu,
        ipc=transport in ("auto", "shared"),
        verbs=seat.lighthouse.startswith("tcp://") and transport.startswith(("auto", "verbs")),
        retry_after=None if seat.incarnation else _RETRY_SECONDS,
    )
    for path, cause in failed.items():
        place = {"replica": seat.replica, "rank": seat.rank, "host": socket.gethostname()}
        launcher.on_event({"event": "fast_path_off", **place, "path": path, "cause": cause})
    return not failed
