"""TorchFT's process groups. Only `ManagedProcessGroup` moves data; a Manager takes the others as names."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from viceroy._base import torch_private

if TYPE_CHECKING:
    from viceroy.ft.manager import Manager

# Under the names of each torch that we run on, and TorchFT's own.
_COLLECTIVES = (
    "all_gather_single", "all_gather_single_coalesced", "allgather", "allgather_coalesced", "_allgather_base",
    "allgather_into_tensor_coalesced", "allreduce", "allreduce_coalesced", "all_to_all_single", "alltoall",
    "alltoall_base", "barrier", "broadcast", "broadcast_one", "configure", "gather", "gather_single", "recv",
    "recv_anysource", "reduce", "reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced",
    "reduce_scatter_tensor_coalesced", "_reduce_scatter_base", "scatter", "send",
)  # fmt: skip


class ProcessGroup(dist.ProcessGroup):
    """The base of TorchFT's groups. Its collectives raise NotImplementedError."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = ""

    def getBackendName(self) -> str:
        """The name that torch shows for the backend."""
        return "viceroy"

    def register(self, name: str) -> ProcessGroup:
        """Gives the group a name by which PyTorch's functional collectives find it."""
        self._name = f"viceroy:{name}"
        torch_private.register_process_group(self.group_name, self)
        return self

    def unregister(self) -> None:
        """The reverse of `register`."""
        torch_private.unregister_process_group(self.group_name)

    @property
    def group_name(self) -> Any:
        """The name that `register` gave it."""
        if not self._name:
            raise ValueError("this process group has no name until it is registered")
        return self._name

    def errored(self) -> Exception | None:
        """None, since it moves no data."""
        return None

    def set_timeout(self, timeout: timedelta) -> None:
        """Does nothing, since the Manager's timeouts are those that count."""

    def abort(self) -> None:
        """Does nothing, since it holds no connections."""

    shutdown = abort

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


def _absent(method: str) -> Any:
    def refuse(self: ProcessGroup, *arguments: object, **options: object) -> NoReturn:
        raise NotImplementedError(
            f"Viceroy's {type(self).__name__} has no {method}; between replicas there is Manager.allreduce"
        )

    return refuse


for _method in _COLLECTIVES:
    setattr(ProcessGroup, _method, _absent(_method))


class _Named(ProcessGroup):
    def __init__(self, timeout: timedelta | float = timedelta(seconds=60)) -> None:
        super().__init__()


class ProcessGroupGloo(_Named):
    """Accepted by a Manager where TorchFT's is. It moves no data."""


class ProcessGroupNCCL(_Named):
    """Accepted by a Manager where TorchFT's is. It moves no data."""


class ProcessGroupBabyGloo(_Named):
    """The same as `ProcessGroupGloo`."""


class ProcessGroupBabyNCCL(_Named):
    """The same as `ProcessGroupNCCL`."""


class ManagedProcessGroup(ProcessGroup):
    """The Manager's all-reduce, for code that wants a process group."""

    def __init__(self, manager: Manager) -> None:
        super().__init__()
        self._manager = manager

    def allreduce(self, tensors: list[Tensor], opts: Any = dist.ReduceOp.SUM) -> dist.Work:  # type: ignore[override]
        """`Manager.allreduce` of the one tensor in the list."""
        (tensor,) = tensors
        return self._manager.allreduce(tensor, reduce_op=getattr(opts, "reduceOp", opts))

    def size(self) -> int:
        """How many replicas contribute to this step."""
        return self._manager.num_participants()

    def errored(self) -> Exception | None:
        """The error that the Manager has seen in this step, if any."""
        return self._manager.errored()


def __getattr__(name: str) -> NoReturn:
    if "ProcessGroup" in name:
        raise NotImplementedError(f"Viceroy does not have TorchFT's {name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
