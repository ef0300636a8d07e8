"""Stops a loop whose result would be wrong after a fault, or with several replicas, as soon as that shows."""

from __future__ import annotations

import time
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from viceroy import _activity
from viceroy.ft import snapshot
from viceroy.ft.discovery import Discovery
from viceroy.ft.seat import refuse
from viceroy.ft.tensors import local
from viceroy.ft.work import Batch

_WATCHED_BATCHES = 8
_PAUSE_FACTOR = 500  # Between two searches, against the time that one takes.


class LoopChecks:
    """Without `shared` the job has one process and no restart, so its loop may keep any state of its own."""

    def __init__(self, discovery: Discovery, shared: bool) -> None:
        self._discovery, self._shared = discovery, shared
        self._batches = self._updates = 0
        self._next_search = 0.0
        self._deals_data = not shared
        self._inputs: dict[int, int] = {}
        self._input_hook: RemovableHandle | None = None
        self._step_hook: RemovableHandle | None = None
        self.stepped = False
        """Whether an optimizer of the job has taken a step since `begin_step`."""

    def begin_step(self) -> None:
        self.stepped = False
        if self._shared and not self._step_hook:
            self._step_hook = register_optimizer_step_pre_hook(self._on_optimizer_step)

    def _on_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        self.stepped |= self._discovery.check_optimizer(optimizer)

    def after_batch(self, batch: Batch) -> None:
        if batch._losses and not self._batches:
            self._discovery.check_micro_batch(self._shared)
        self._batches += 1
        self._deals_data |= batch._looked_at or self._batches > _WATCHED_BATCHES
        self._stop_watching()
        if self._deals_data:
            return
        # A loop that always trains on the same input needs no dealing.
        if len(set(self._inputs.values())) > 1:
            refuse(
                "The loop never reads batch.samples or batch.data, so every replica would train on the same "
                "samples, and a restarted one would begin them again. Give the job `data=ft.Loader(dataset)` "
                "and use batch.data, or make each micro-batch from the positions in batch.samples."
            )
        self._input_hook = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Notes the first tensors that any module is given for a micro-batch."""
        tensors = [local(each) for each in arguments if isinstance(each, Tensor)]
        if tensors and _activity.in_micro_batches and self._batches not in self._inputs:
            self._inputs[self._batches] = hash(snapshot.encode(tensors))

    def _stop_watching(self) -> None:
        if self._input_hook:
            self._input_hook.remove()
            self._input_hook = None

    def after_update(self) -> None:
        self._updates += 1
        if not self._shared or self._updates.bit_count() > 1:
            return
        self._discovery.check_copies()
        if (began := time.monotonic()) >= self._next_search:
            self._discovery.search_again()
            self._next_search = began + _PAUSE_FACTOR * (time.monotonic() - began)

    def unhook(self) -> None:
        self._stop_watching()
        if self._step_hook:
            self._step_hook.remove()
            self._step_hook = None
