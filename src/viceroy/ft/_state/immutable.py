"""Parameters that each rank reads for itself and that never change, such as those under a LoRA adapter."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from viceroy._base.tensors import corner_of, is_sharded, local, parts_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_AT_ONCE = 1 << 22  # Values.


def _weighted_sum(name: str, part: Tensor, first_row: int) -> Tensor:
    """Of its bits, modulo 2**64. Each row has its own factor, and shards' sums add up to the whole's."""
    rows = part.detach().reshape(len(part) if part.dim() else 1, -1).view(_INTEGERS[part.itemsize])
    sums = torch.cat([each.sum(1) for each in rows.split(max(1, _AT_ONCE // rows.shape[1]))])
    numbers = torch.arange(first_row, first_row + len(rows), device=part.device)
    return (sums * (2 * (numbers + zlib.crc32(name.encode())) + 1)).sum()


def _holds_first_copy(parameter: Tensor) -> bool:
    """Of the ranks that have the same part of a sharded parameter, only one counts it."""
    mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
    return not any(
        at and each.is_replicate() for at, each in zip(mesh.get_coordinate(), placements, strict=True)
    )


class Immutable:
    """They are no part of the job's state. A checksum shows that replicas and checkpoints agree on them.

    All of a replica's ranks must make it together.
    """

    def __init__(self, model: nn.Module, parameters: Iterable[Tensor], device: torch.device) -> None:
        self._parameters = set(parameters)
        named = {name: each for name, each in model.named_parameters() if each in self._parameters}
        if len(named) < len(self._parameters) or any(each.requires_grad for each in named.values()):
            raise ValueError("immutable parameters must be the model's own, with requires_grad off")
        self.checksums: dict[str, int] = {}
        """By type. A job that keeps them in another type has other bits, and cannot be compared."""
        if not named:
            return
        whole, sharded = torch.zeros(2, 1, dtype=torch.int64, device=device)
        for name, parameter in named.items():
            if local(parameter).numel() and (not is_sharded(parameter) or _holds_first_copy(parameter)):
                total, first_row = sharded if is_sharded(parameter) else whole, [*corner_of(parameter), 0][0]
                for each, part in parts_of(parameter, name):
                    total += _weighted_sum(each, part, first_row).to(device)
        if any(map(is_sharded, named.values())):
            torch.distributed.all_reduce(sharded)
        self.checksums[" ".join(sorted({str(each.dtype) for each in named.values()}))] = int(whole + sharded)

    def __contains__(self, parameter: Tensor) -> bool:
        return parameter in self._parameters

    def check(self, saved: dict[str, int]) -> None:
        """Raises ValueError if a checkpoint with those checksums was made on other values."""
        if any(saved.get(types, checksum) != checksum for types, checksum in self.checksums.items()):
            raise ValueError("its immutable parameters, such as a model's frozen weights, had other values")
