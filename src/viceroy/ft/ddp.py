"""TorchFT's `DistributedDataParallel`."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future

from viceroy.ft._torchft.sums import Sum
from viceroy.ft.manager import Manager
from viceroy.ft.process_group import ManagedProcessGroup


class _Group(ManagedProcessGroup):
    """Buffers stay local. Its one all-reduce tells which parameters any replica has used."""

    def size(self) -> int:
        return 1

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        return Sum().finish(tensors[0])


def _average(manager: Manager, bucket: dist.GradBucket) -> Future[Tensor]:
    return manager.allreduce(bucket.buffer()).get_future()


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """Averages gradients over the replicas, while backward goes on."""

    def __init__(self, manager: Manager, module: nn.Module, **kwargs: Any) -> None:
        if kwargs.get("static_graph"):
            raise NotImplementedError("static_graph rebuilds the buckets, which a newcomer's would not match")
        # Looking for unused parameters also keeps the buckets as they were made.
        fixed: dict[str, Any] = {"find_unused_parameters": True, "init_sync": False}
        super().__init__(module, process_group=_Group(manager), **kwargs | fixed)
        self.register_comm_hook(manager, _average)
