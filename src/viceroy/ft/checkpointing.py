"""The names of TorchFT's checkpoint transports. A Manager that is given one heals through Viceroy's own."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Generic, NoReturn, TypeVar

T = TypeVar("T")


class CheckpointTransport(Generic[T]):
    """The base of TorchFT's transports. Here they move nothing, since a Manager heals by itself."""

    def _absent(self, method: str) -> NoReturn:
        raise NotImplementedError(
            f"Viceroy's {type(self).__name__} has no {method}: only a Manager moves state"
        )

    def metadata(self) -> str:
        """Raises NotImplementedError."""
        self._absent("metadata")

    def send_checkpoint(self, dst_ranks: list[int], step: int, state_dict: T, timeout: timedelta) -> None:
        """Raises NotImplementedError."""
        self._absent("send_checkpoint")

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> T:
        """Raises NotImplementedError."""
        self._absent("recv_checkpoint")

    def disallow_checkpoint(self) -> None:
        """Does nothing, since no state is on offer outside a Manager's own calls."""

    def shutdown(self, wait: bool = True) -> None:
        """Does nothing, since it holds nothing."""


class HTTPTransport(CheckpointTransport[T]):
    """Accepted where TorchFT's is, with no effect."""

    def __init__(self, timeout: timedelta, num_chunks: int) -> None:
        pass


class PGTransport(CheckpointTransport[T]):
    """`state_dict` gives tensors to receive into, under the keys that they have in the Manager's own."""

    def __init__(
        self, pg: object, timeout: timedelta, device: object, state_dict: Callable[[], object] | None = None
    ) -> None:
        self.state_dict = state_dict


# TorchFT has a module for each.
transport = http_transport = pg_transport = sys.modules[__name__]
sys.modules.update(
    {f"{__name__}.{name}": transport for name in ("transport", "http_transport", "pg_transport")}
)
