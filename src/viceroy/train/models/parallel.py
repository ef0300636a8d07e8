"""Spreads a model over the ranks of one replica, with FSDP2 and, for our own Llama, tensor parallelism.

Every rank has samples of its own either way. A tensor-parallel block gathers those of its group on the way
in, and hands each rank's back on the way out.
"""

import functools
from collections.abc import Iterable, Sequence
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
from viceroy.train.models.packing import Packing


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, factor: float) -> Tensor:
        context.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * context.factor, None


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, *parameters: Tensor) -> Tensor:
        context.parameters = [(each.shape, each.dtype) for each in parameters]
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in context.parameters)


def _use_all(lists: Sequence[nn.Module], block: nn.Module, inputs: object, output: Any) -> Any:
    """An expert that is a module of its own has no gradient on a rank whose tokens did not choose it.

    FSDP2 would leave it out on that rank only, and the ranks' collectives would not match.
    """
    if not torch.is_grad_enabled():
        return output
    parameters = [each for module in lists for each in module.parameters() if each.requires_grad]
    if isinstance(output, Tensor):
        return _ZeroGradients.apply(output, *parameters)
    return type(output)([_ZeroGradients.apply(output[0], *parameters), *output[1:]])


def shard_blocks(model: nn.Module, blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Shards the model over the default process group. Each block is gathered only while it runs."""
    everyone = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in blocks:
        if lists := [module for module in block.modules() if isinstance(module, nn.ModuleList)]:
            block.register_forward_hook(functools.partial(_use_all, lists))
        fully_shard(block, mesh=everyone)
    fully_shard(model, mesh=everyone)


def _of_group(mesh: DeviceMesh, packing: Packing) -> Packing:
    positions = [torch.empty_like(packing.positions) for _ in range(mesh.size())]
    dist.all_gather(positions, packing.positions.contiguous(), mesh.get_group())
    return Packing.of_positions(torch.cat(positions), packing.positions.device)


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


def split_llama(model: Any, device: torch.device, tensor_parallel: int) -> None:
    """Shards it over the default process group, with tensor parallelism inside groups of that size."""
    sizes = dist.get_world_size() // tensor_parallel, tensor_parallel
    grid = init_device_mesh(device.type, sizes, mesh_dim_names=("data", "tensor"))
    for layer in model.model.layers:
        _split(layer.self_attn, grid, other_inputs=3)
        _split(layer.mlp, grid, other_inputs=0)
    model.model.for_attention = functools.partial(_of_group, grid["tensor"])
    shard_blocks(model, [], device)


def clip(parameters: Sequence[Tensor], most: float) -> None:
    """Clips the gradients' norm.

    Torch's own cannot mix meshes. Here each value lies on just one rank, so the squares add up.
    """
    if gradients := [local(each.grad) for each in parameters if each.grad is not None]:
        square = torch.stack(torch_private.foreach_norm(gradients)).square().sum()
        if is_sharded(parameters[0]):
            dist.all_reduce(square)
        torch_private.foreach_mul_(gradients, (most / (square.sqrt() + 1e-6)).clamp(max=1))
