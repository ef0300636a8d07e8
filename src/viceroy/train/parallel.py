"""Spreads a Llama over the ranks of one replica, with FSDP2 and, if asked, tensor parallelism.

Every rank has samples of its own either way. A tensor-parallel block gathers those of its group on the way
in, and hands each rank's back on the way out.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from viceroy._base import torch_private
from viceroy._base.tensors import is_sharded, local
from viceroy.train.model import Layer, Llama


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


def _split(block: nn.Module, mesh: DeviceMesh, other_inputs: int) -> None:
    group = mesh["tensor"].size()
    # Its weights get the sum of the group's gradients, where FSDP2 gives all others the mean.
    block.register_forward_pre_hook(lambda _, inputs: (_ScaleGradient.apply(inputs[0], group), *inputs[1:]))
    block.register_forward_hook(lambda _, inputs, output: _ScaleGradient.apply(output, 1 / group))
    rest = (None,) * other_inputs
    gather = PrepareModuleInput(input_layouts=(Shard(0), *rest), desired_input_layouts=(Replicate(), *rest))
    *inner, last = (name for name, _ in block.named_children())
    plan: dict[str, ParallelStyle] = {name: ColwiseParallel() for name in inner}
    parallelize_module(block, mesh["tensor"], gather)
    parallelize_module(block, mesh["tensor"], plan | {last: RowwiseParallel(output_layouts=Shard(0))})
    fully_shard(block, mesh=mesh["data"])


def shard(model: Llama, device: torch.device, tensor_parallel: int) -> None:
    """Shards the model over the default process group, with FSDP2 and tensor parallelism."""
    ranks = dist.get_world_size()
    everyone = init_device_mesh(device.type, (ranks,))
    if tensor_parallel > 1:
        grid = init_device_mesh(
            device.type, (ranks // tensor_parallel, tensor_parallel), mesh_dim_names=("data", "tensor")
        )
    for layer in model.model.layers:
        assert isinstance(layer, Layer)
        if tensor_parallel > 1:
            _split(layer.self_attn, grid, other_inputs=2)
            _split(layer.mlp, grid, other_inputs=0)
        else:
            fully_shard(layer, mesh=everyone)
    fully_shard(model, mesh=everyone)


def clip(parameters: Sequence[Tensor], most: float) -> None:
    """Clips the gradients' norm.

    Torch's own cannot mix meshes. Here each value lies on just one rank, so the squares add up.
    """
    if gradients := [local(each.grad) for each in parameters if each.grad is not None]:
        square = torch.stack(torch_private.foreach_norm(gradients)).square().sum()
        if is_sharded(parameters[0]):
            dist.all_reduce(square)
        torch_private.foreach_mul_(gradients, (most / (square.sqrt() + 1e-6)).clamp(max=1))
