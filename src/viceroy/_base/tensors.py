"""Plain and sharded tensors, treated alike."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from viceroy._base.torch_private import local as local

PLAIN = (Tensor, nn.Parameter)
"""The types of tensor that hold their own bytes."""


def parts_of(tensor: Tensor, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The plain tensors that hold this rank's bytes. A quantised tensor has several, each with a suffix."""
    part: Any = local(tensor)
    if type(part) in PLAIN or not hasattr(part, "__tensor_flatten__"):
        yield name, part
        return
    for attribute in part.__tensor_flatten__()[0]:
        yield from parts_of(getattr(part, attribute), f"{name}/{attribute}")


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor."""
    # Nobody can hold a DTensor before its module, which is slow to import, has been loaded.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def shaped_like(parameter: Tensor, part: Tensor) -> Tensor:
    """The reverse of `local`, for a part of the shape of the parameter's own."""
    if not is_sharded(parameter):
        return part
    from torch.distributed.tensor import DTensor

    assert isinstance(parameter, DTensor)
    return DTensor.from_local(
        part, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
    )


def corner_of(parameter: Tensor) -> tuple[int, ...]:
    """Where this rank's part begins in the whole."""
    if not is_sharded(parameter):
        return (0,) * parameter.dim()
    from torch.distributed.tensor import DTensor

    assert isinstance(parameter, DTensor)
    return tuple(parameter.__create_chunk_list__()[0].offsets)


def sum_over_ranks(values: Sequence[float], ranks: int, device: torch.device) -> list[float]:
    """The sums of the values over the replica's ranks, which are the default process group."""
    if ranks == 1:
        return list(values)
    totals = torch.tensor(values, dtype=torch.float64, device=device)
    torch.distributed.all_reduce(totals)
    return totals.tolist()


def within_range(tensor: Tensor) -> bool:
    """Whether it is finite, and so far from overflow that a sum over any number of replicas is too."""
    return bool(torch.stack(torch.aminmax(tensor)).abs().max() < 1e33)


def describe(tensor: Tensor) -> str:
    """All that must match between the replicas' copies of a tensor."""
    part = local(tensor)
    sharding = getattr(tensor, "placements", "")
    return f"{tensor.shape} {part.shape} {part.stride()} {part.dtype} {part.device.type} {sharding}"


def memory_order(part: Tensor) -> list[int]:
    """Its dimensions, from the outermost to the innermost."""
    dims = list(range(part.dim()))
    return dims if part.is_contiguous() else sorted(dims, key=part.stride, reverse=True)


def in_memory_order(part: Tensor) -> Tensor:
    """A view with its dimensions in that order."""
    return part if part.is_contiguous() else part.permute(memory_order(part))


def is_dense(part: Tensor) -> bool:
    """Whether its elements fill a block of memory, in any order of the dimensions."""
    return in_memory_order(part).is_contiguous()


def export(tensor: Tensor, name: str) -> Any:
    """The tensor's memory, as a DLPack capsule."""
    part = in_memory_order(local(tensor).detach())
    if not part.is_contiguous():
        raise ValueError(f"{name} has gaps or overlaps in memory, so it cannot be healed in place")
    return torch.utils.dlpack.to_dlpack(part)


def stream_of(device: torch.device) -> int:
    """The handle of the device's current stream. Zero for a CPU."""
    return 0 if device.type == "cpu" else int(torch.cuda.current_stream(device).cuda_stream)
