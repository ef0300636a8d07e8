"""Gives a model on the meta device its memory and values. A rank reads or draws only its own rows."""

import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from viceroy._base.tensors import corner_of, is_sharded, local, shaped_like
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


def _fill_block(
    name: str, size: torch.Size, part: Tensor, corner: tuple[int, ...], block: range, rows: Rows
) -> None:
    first, end = max(block.start, corner[0]), min(block.stop, corner[0] + len(part))
    values = rows(name, size, block)[first - block.start : end - block.start]
    if part.dim() > 1:
        values = values.narrow(1, corner[1], part.shape[1])
    part[first - corner[0] : end - corner[0]].copy_(values)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Its parameters become zeros, which a healer can safely update before it has copied them."""

    def on_device(tensor: Tensor) -> Tensor:
        if not tensor.is_meta and not is_sharded(tensor):
            return tensor.to(device)
        return shaped_like(tensor, torch.zeros(local(tensor).shape, dtype=tensor.dtype, device=device))

    for parameter in model.parameters():
        if not is_sharded(parameter):  # In place, since torch would give each user of a tied weight its own.
            torch.utils.swap_tensors(parameter, nn.Parameter(on_device(parameter), parameter.requires_grad))
    model._apply(on_device)


def fill_rows(tensors: Mapping[str, Tensor], rows: Rows) -> None:
    """Gives this rank's part of each tensor its values."""
    jobs = []
    for name, tensor in tensors.items():
        part, corner, size = local(tensor).detach(), corner_of(tensor), tensor.shape
        height = max(1, _BLOCK_VALUES // max(1, size[1:].numel()))
        for start in (
            range(corner[0] // height * height, corner[0] + len(part), height) if part.numel() else ()
        ):
            block = range(start, min(start + height, size[0]))
            jobs.append(functools.partial(_fill_block, name, size, part, corner, block, rows))
    with ThreadPoolExecutor(min(_THREADS, len(os.sched_getaffinity(0)))) as pool:
        for job in [pool.submit(job) for job in jobs]:
            job.result()


def copy_part(tensor: Tensor, whole: Tensor) -> None:
    """Gives this rank's part of the tensor its values, from all of them."""
    part = local(tensor).detach()
    if part.numel():
        part.copy_(
            whole[tuple(slice(at, at + n) for at, n in zip(corner_of(tensor), part.shape, strict=True))]
        )


def fill(model: nn.Module, device: torch.device, rows: Rows | None) -> None:
    """Gives the model its memory and its values. With no `rows` they are zeros."""
    allocate(model, device)
    if rows:
        fill_rows(dict(model.named_parameters()), rows)
