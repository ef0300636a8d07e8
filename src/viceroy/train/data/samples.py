"""Rows of tokens, as a model takes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

IGNORED = -100
"""The target of a position that is not trained. It is what `cross_entropy` ignores by default."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Rows of tokens. Each tensor is int64, with the shape [rows, seq_len]."""

    inputs: Tensor
    targets: Tensor
    """The token that follows each input, or `IGNORED` where that is not trained."""
    positions: Tensor | None
    """Each input's place in its own conversation, which may attend to no other. Padding counts as one more
    conversation. It is None for plain text, where a row is one sequence."""
    trained_in_row: tuple[int, ...]
    """How many targets of each row are trained. It stays on the host, so reading it waits for no GPU."""

    @staticmethod
    def of_tokens(rows: Tensor | NDArray[np.int64]) -> Samples:
        """Plain text, from tokens with the shape [rows, seq_len + 1]."""
        import torch  # Late, since the controller reads data and never loads torch.

        tokens = torch.as_tensor(rows)
        return Samples(tokens[:, :-1], tokens[:, 1:], None, (tokens.shape[1] - 1,) * len(tokens))

    @property
    def trained(self) -> int:
        """How many targets are trained."""
        return sum(self.trained_in_row)

    def __len__(self) -> int:
        return len(self.trained_in_row)

    def __getitem__(self, rows: slice) -> Samples:
        positions = None if self.positions is None else self.positions[rows]
        return Samples(self.inputs[rows], self.targets[rows], positions, self.trained_in_row[rows])

    def to(self, device: torch.device | str) -> Samples:
        """The same rows on that device."""
        import torch

        def move(tensor: Tensor) -> Tensor:
            if tensor.is_cpu and torch.device(device).type != "cpu":
                # A copy from ordinary memory would wait for the GPU.
                return tensor.contiguous().pin_memory().to(device, non_blocking=True)
            return tensor.to(device)

        positions = None if self.positions is None else move(self.positions)
        return Samples(move(self.inputs), move(self.targets), positions, self.trained_in_row)
