"""Viceroy: a single-controller runtime for distributed PyTorch."""

import sys

from viceroy._base import extensions

TYPE_CHECKING = False  # A host agent imports this package, and should not pay for `typing`.
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

__version__ = "0.1.0"

# What the higher layers add to the actor API.
extensions.register("ProcMesh.activate", "viceroy.tensor:activate")
extensions.register("ProcMesh.rank_tensor", "viceroy.tensor:rank_tensor")
extensions.register("ProcMesh.process_group", "viceroy.tensor:RemoteProcessGroup")
extensions.register("Endpoint.rref", "viceroy.tensor:rref")
extensions.register("HostMesh.sync_workspace", "viceroy.job.sync:sync_workspace")
extensions.register("serve_inspection", "viceroy.inspection:serve")

_CONFIG = ("configure", "configured", "get_global_config", "get_runtime_config", "clear_runtime_config")
_TENSOR = """
    OpaqueRef RemoteException RemoteProcessGroup Stream Tensor call_on_shard_and_fetch coalescing fetch_shard
    get_active_mesh get_active_stream grad_function grad_generator inspect no_mesh reduce reduce_ remote
    replayed shard shard_module show slice_mesh to_mesh
"""
_HOMES = {
    **{name: ("tensor", name) for name in _TENSOR.split()},
    **{name: ("config", name) for name in _CONFIG},
    "Extent": ("actor", "Extent"),
    "Future": ("actor", "Future"),
    "Shape": ("actor", "Shape"),
    "NDSlice": ("actor", "Slice"),
}


def __getattr__(name: str) -> object:
    """Monarch's top-level names, loaded on use: a host agent imports this package and wants none of them."""
    from importlib import import_module

    if name in ("actor", "builtins", "config", "gpu", "job", "rdma", "spmd", "tensor"):
        return import_module(f"viceroy.{name}")
    if name not in _HOMES:
        raise AttributeError(f"Viceroy does not have `{name}`; docs/monarch.md lists what is left out")
    module, attribute = _HOMES[name]
    return getattr(import_module(f"viceroy.{module}"), attribute)


class _MonarchsPrivatePaths:
    """Finds `viceroy._src` and the like, for a Monarch program whose imports now say `viceroy`."""

    @staticmethod
    def find_spec(fullname: str, path: object, target: object = None) -> "ModuleSpec | None":
        if not fullname.startswith("viceroy."):
            return None
        from viceroy.compat import find_private_module

        return find_private_module(fullname)


sys.meta_path.append(_MonarchsPrivatePaths)  # Last, so it is asked only for a module that has no file.
