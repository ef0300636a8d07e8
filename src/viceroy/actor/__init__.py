"""Actors in meshes of processes. Importing this starts nothing, and does not import torch."""

import sys

from viceroy._core import QueueFull, Slice
from viceroy.compat.ids import ProcId, Uid
from viceroy.compat.settings import ChannelTransport

from . import config
from ._actor import Actor, concurrent_endpoint, endpoint
from ._channel import Channel, Port, PortReceiver
from ._client import shutdown_context
from ._context import Context, context, current_actor_name, current_rank, current_size, this_host, this_proc
from ._context import Instance as Instance
from ._controllers import get_or_spawn_controller
from ._debug import debug_controller
from ._endpoint import Accumulator, Endpoint, as_endpoint, cancel, send
from ._errors import ActorError, CallCancelled, MeshFailure, SupervisionError
from ._hosts import HostMesh
from ._launch import BootstrapCommand, default_bootstrap_cmd
from ._mesh import ActorMesh, select
from ._pickling import Pickler
from ._procs import ProcMesh
from ._recovery import Restart, replace, supervise
from ._shape import Extent, Point, Shape
from ._telemetry import get_meter, span, traced
from ._values import ValueMesh
from .futures import Future, returns_future
from .workers import (
    attach,
    attach_to_workers,
    enable_transport,
    hosts_from_config,
    make_credentials,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)


def unhandled_fault_hook(failure: MeshFailure) -> None:
    """Called for each failure that reaches the client; assign to this name to replace it.

    Returning discards the fault. Raising prints it, and interrupts the main thread.
    """
    sys.exit(1)


__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "BootstrapCommand",
    "CallCancelled",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "Pickler",
    "Point",
    "Port",
    "PortReceiver",
    "ProcId",
    "ProcMesh",
    "QueueFull",
    "Restart",
    "Shape",
    "Slice",
    "SupervisionError",
    "Uid",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "cancel",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "make_credentials",
    "replace",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "select",
    "send",
    "shutdown_context",
    "span",
    "start_worker_loop_forever",
    "supervise",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]
