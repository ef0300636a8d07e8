"""Ordinary PyTorch in one program, run on every proc of a mesh. docs/tensors.md is the manual."""

from . import _borrows, _collectives, _dispatch, _endpoints, _fetch, _operations, _sharding
from ._borrows import Borrow
from ._collectives import rank_tensor, reduce, reduce_, slice_mesh, to_mesh
from ._endpoints import rref as rref  # Behind `Endpoint.rref`. Programs do not call it from here.
from ._failures import RemoteException
from ._fetch import fetch_shard, inspect, show
from ._gradients import grad_function, grad_generator
from ._remote import Remote, RemoteProcessGroup, call_on_shard_and_fetch, remote
from ._replay import replayed
from ._scope import Stream, activate, coalescing, get_active_mesh, get_active_stream, no_mesh
from ._sharding import shard, shard_module
from ._tensor import OpaqueRef, Tensor

_operations.dispatch = _dispatch.dispatch
_operations.reduce_one = _collectives.reduce_one
_operations.send = _collectives.send
_operations.slice_mesh = slice_mesh
_operations.reshard = _sharding.reshard
_operations.common_value = _fetch.common_value
_operations.send_with_call = _endpoints.send_with_call
_operations.borrow = _borrows.borrow

__all__ = [
    "Borrow",
    "OpaqueRef",
    "Remote",
    "RemoteException",
    "RemoteProcessGroup",
    "Stream",
    "Tensor",
    "activate",
    "call_on_shard_and_fetch",
    "coalescing",
    "fetch_shard",
    "get_active_mesh",
    "get_active_stream",
    "grad_function",
    "grad_generator",
    "inspect",
    "no_mesh",
    "rank_tensor",
    "reduce",
    "reduce_",
    "remote",
    "replayed",
    "shard",
    "shard_module",
    "show",
    "slice_mesh",
    "to_mesh",
]
