"""What TorchTitan needs in order to run on a CPU, or on a torch that is older than it expects."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed.fsdp as fsdp
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask

from viceroy._base import gpu_driver, torch_private
from viceroy._base.extras import install_command

_RELEASE = "0.3."
_TRITON_KERNELS = "torchtitan.distributed.minimal_async_ep.kernels"


def _nothing(*_: object) -> None:
    pass


# TorchTitan's questions for `torch.cuda`, answered for the host.
_HOST = SimpleNamespace(
    set_device=_nothing,
    synchronize=_nothing,
    empty_cache=_nothing,
    reset_peak_memory_stats=_nothing,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "CPU",
    memory_stats=lambda _: {},
    get_device_properties=lambda _: SimpleNamespace(
        total_memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ),
)


def _old_mask(
    create: Callable[..., Any], *args: Any, separate_full_blocks: bool = True, **options: Any
) -> Any:
    if not separate_full_blocks:
        raise ValueError("TorchTitan's batch-invariant mode needs torch 2.13")
    return create(*args, **options)


def import_torchtitan() -> None:
    """Imports TorchTitan, and supplies what it expects and this machine or this torch lacks."""
    try:
        release = importlib.metadata.version("torchtitan")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"viceroy.titan needs TorchTitan: {install_command('titan')}") from None
    if not release.startswith(_RELEASE):
        raise ImportError(f"viceroy.titan needs TorchTitan {_RELEASE}x, and {release} is installed")
    on_gpu = gpu_driver.has_gpu()
    if not on_gpu and "torchtitan.tools.utils" in sys.modules:
        raise ImportError("import viceroy.titan before TorchTitan, which has taken this machine for a GPU's")

    torch_private.supply_set_timeout()
    if not hasattr(fsdp, "DataParallelMeshDims"):  # Only the backends that `adapt` then avoids use it.
        vars(fsdp)["DataParallelMeshDims"] = type("DataParallelMeshDims", (), {})
    if not importlib.util.find_spec("triton"):  # Only expert parallelism calls them.
        sys.modules[_TRITON_KERNELS] = mock.NonCallableMock()
    with torch_private.assuming_device("cuda" if on_gpu else "cpu"):
        utils = importlib.import_module("torchtitan.tools.utils")
    if not on_gpu:
        vars(utils)["device_module"] = _HOST

    if "separate_full_blocks" not in inspect.signature(create_block_mask).parameters:
        attention = vars(importlib.import_module("torchtitan.models.common.attention"))
        attention["_compiled_create_block_mask"] = partial(
            _old_mask, attention["_compiled_create_block_mask"]
        )

    # Otherwise `datasets` reports each load to its makers, even that of a local file.
    vars(importlib.import_module("datasets.config"))["HF_UPDATE_DOWNLOAD_COUNTS"] = False
    importlib.import_module("torchtitan.models.llama3.config_registry")  # For the fork server.


def adapt(config: Any) -> None:
    """Changes those of a trainer's settings that cannot work here."""
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.models.common.attention import FlexAttention, ScaledDotProductAttention
    from torchtitan.tools import utils

    several_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    # FSDP2 cannot yet shard the default backend's plain tensors over a mesh of several dimensions.
    too_old = torch.__version__ < "2.14" if several_ranks else torch.__version__ < "2.13"
    if too_old and config.parallelism.spmd_backend == "spmd_types":
        config.parallelism.spmd_backend = "partial_dtensor"
    if torch.__version__ < "2.13" and isinstance(config.loss, ChunkedLossWrapper.Config):
        config.loss = config.loss.loss_fn  # That FSDP2 frees the output layer between the chunks.
    spec = config.model_spec
    attentions = [layer.attention for layer in spec.model.layers if layer.attention]  # Hybrids lack some.
    flex = any(isinstance(each.inner_attention, FlexAttention.Config) for each in attentions)
    if torch.__version__ < "2.13" and flex:
        # With that torch, TorchTitan takes any two attention masks for different.
        config.training.disable_cuda_graphs = True
    if utils.device_type != "cpu":
        return
    for attention in attentions:  # FlexAttention has no backward pass on a CPU.
        attention.inner_attention = ScaledDotProductAttention.Config()
    if getattr(spec.parallelize_fn, "func", None) is not _parallelize_for_gloo:
        spec.parallelize_fn = partial(_parallelize_for_gloo, spec.parallelize_fn)


def unrecorded(train: Any) -> Any:
    """A trainer's `train` without torchrun's `record`, which would swallow `ft.Stopped`."""
    return train.__wrapped__


def unshuffle(loader: Any) -> None:
    """Call it before loading a state. Otherwise a state from the first pass gets a later pass's order."""
    dataset: Any = getattr(loader, "dataset", None)
    if hasattr(dataset, "_original_data"):
        dataset._data = dataset._original_data


def _parallelize_for_gloo(
    parallelize: Callable[..., nn.Module], model: nn.Module, **options: Any
) -> nn.Module:
    model = parallelize(model, **options)
    for module in model.modules():
        if isinstance(module, fsdp.FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no premultiplied sum.
    return model
