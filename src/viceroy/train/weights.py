"""Gives a model on the meta device its memory and values. A rank reads or draws only its own rows."""

import functools
import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from viceroy._base.tensors import is_sharded, local, shaped_like
from viceroy.train.config import Shape

INIT_STD = 0.02
_BLOCK_VALUES = 1 << 22
_THREADS = 8

Rows = Callable[[str, torch.Size, range], Tensor]
"""Gives those rows of the named parameter, which has that size. They are one whole block."""


def random_rows(shape: Shape, seed: int) -> Rows:
    """Draws blocks of the first weights.

    Each block has a generator of its own, on the CPU, so neither sharding nor the device matters.
    """

    def rows(name: str, size: torch.Size, block: range) -> Tensor:
        if len(size) == 1:
            return torch.full([len(block)], float(name.endswith("norm.weight")))
        # Every layer adds to the residual stream twice; its size should not grow with depth.
        residual = name.endswith(("o_proj.weight", "down_proj.weight"))
        std = INIT_STD / (2 * shape.layers) ** 0.5 if residual else INIT_STD
        key = hashlib.blake2b(f"{seed} {name} {block.start}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(key))
        return torch.empty(len(block), *size[1:]).normal_(0, std, generator=generator)

    return rows


def stored_rows(files: dict[str, tuple[Path, str]]) -> Rows:
    """Reads blocks of a pretrained model's parameters from its safetensors files."""

    def rows(name: str, size: torch.Size, block: range) -> Tensor:
        path, key = files[name]
        with safe_open(path, "pt") as file:
            values: Tensor = file.get_slice(key)[block.start : block.stop]
        return values

    return rows


def corner_of(parameter: Tensor) -> tuple[int, ...]:
    """Where this rank's part begins in the whole."""
    if not is_sharded(parameter):
        return (0,) * parameter.dim()
    from torch.distributed.tensor import DTensor

    assert isinstance(parameter, DTensor)
    return tuple(parameter.__create_chunk_list__()[0].offsets)


def _fill_block(
    name: str, size: torch.Size, part: Tensor, corner: tuple[int, ...], block: range, rows: Rows
) -> None:
    first, end = max(block.start, corner[0]), min(block.stop, corner[0] + len(part))
    values = rows(name, size, block)[first - block.start : end - block.start]
    if part.dim() > 1:
        values = values.narrow(1, corner[1], part.shape[1])
    part[first - corner[0] : end - corner[0]].copy_(values)


def fill(model: nn.Module, device: torch.device, rows: Rows | None) -> None:
    """Gives the model its memory and its values.

    With no `rows` they are zeros, which a healer can safely update before it has copied them.
    """
    model._apply(lambda tensor: shaped_like(tensor, torch.zeros(local(tensor).shape, device=device)))
    if rows is None:
        return
    jobs = []
    for name, parameter in model.named_parameters():
        part, corner, size = local(parameter).detach(), corner_of(parameter), parameter.shape
        height = max(1, _BLOCK_VALUES // size[1:].numel())
        for start in (
            range(corner[0] // height * height, corner[0] + len(part), height) if part.numel() else ()
        ):
            block = range(start, min(start + height, size[0]))
            jobs.append(functools.partial(_fill_block, name, size, part, corner, block, rows))
    with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
        for job in [pool.submit(job) for job in jobs]:
            job.result()
