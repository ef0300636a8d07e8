"""Fault tolerance for a PyTorch training loop. Only loops, `Loader` and TorchFT's names import torch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from viceroy._core import Excluded
from viceroy.ft.lighthouse import Lighthouse
from viceroy.ft.options import DiLoCo, LocalSGD
from viceroy.ft.seat import Network, Seat, Stopped, launcher

if TYPE_CHECKING:
    from viceroy.ft._step.work import Batch, Step
    from viceroy.ft.data import DistributedSampler
    from viceroy.ft.ddp import DistributedDataParallel
    from viceroy.ft.job import Job
    from viceroy.ft.loader import Loader
    from viceroy.ft.loop import Loop
    from viceroy.ft.manager import Manager
    from viceroy.ft.optim import OptimizerWrapper as Optimizer
    from viceroy.ft.packing import leave_out
    from viceroy.ft.process_group import (
        ManagedProcessGroup,
        ProcessGroupBabyGloo,
        ProcessGroupBabyNCCL,
        ProcessGroupGloo,
        ProcessGroupNCCL,
    )

__all__ = [
    "Batch",
    "DiLoCo",
    "DistributedDataParallel",
    "DistributedSampler",
    "Excluded",
    "Job",
    "Lighthouse",
    "Loader",
    "LocalSGD",
    "Loop",
    "ManagedProcessGroup",
    "Manager",
    "Network",
    "Optimizer",
    "ProcessGroupBabyGloo",
    "ProcessGroupBabyNCCL",
    "ProcessGroupGloo",
    "ProcessGroupNCCL",
    "Seat",
    "Step",
    "Stopped",
    "launcher",
    "leave_out",
]

_LAZY = {
    "Job": "job",
    "Loader": "loader",
    "Loop": "loop",
    "Batch": "_step.work",
    "Step": "_step.work",
    "DistributedDataParallel": "ddp",
    "DistributedSampler": "data",
    "Manager": "manager",
    "Optimizer": "optim",
    "leave_out": "packing",
}
# Scripts reach these through the package, as TorchFT has imported them already.
_MODULES = {"checkpointing", "coordination", "data", "ddp", "local_sgd", "manager", "optim", "process_group"}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"viceroy.ft.{name}")
    if name in _LAZY or "ProcessGroup" in name:
        module = importlib.import_module(f"viceroy.ft.{_LAZY.get(name, 'process_group')}")
        return getattr(module, "OptimizerWrapper" if name == "Optimizer" else name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
