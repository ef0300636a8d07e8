"""Stops a loop whose result would be wrong after a fault, or with several replicas, as soon as that shows."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from viceroy._base import activity
from viceroy._base.tensors import local
from viceroy.ft._state import snapshot
from viceroy.ft._step.discovery import Discovery
from viceroy.ft._step.work import Batch, Step
from viceroy.ft.seat import refuse

_WATCHED_BATCHES = 8
_PAUSE_FACTOR = 500  # The pause between two searches for state, as a multiple of the time that one takes.
_ZERO_GRADS: dict[Any, Any] = {kind: kind.zero_grad for kind in (Optimizer, nn.Module)}


def _watch_zero_grad(watcher: Callable[[list[Tensor]], None] | None) -> None:
    """Has each `zero_grad` call `watcher` first, or with None stops that. Torch has no hook for it."""

    def zero_grad(owner: Any, *arguments: Any, **options: Any) -> None:
        assert watcher
        if isinstance(owner, nn.Module):
            watcher(list(owner.parameters()))
        else:
            watcher([parameter for group in owner.param_groups for parameter in group["params"]])
        _ZERO_GRADS[nn.Module if isinstance(owner, nn.Module) else Optimizer](owner, *arguments, **options)

    for kind, own in _ZERO_GRADS.items():
        kind.zero_grad = zero_grad if watcher else own


class LoopChecks:
    """Watches the loop's calls, and refuses a loop that would go wrong.

    Without `shared` the job has one process and no restart, so its loop may keep any state of its own.
    """

    def __init__(self, discovery: Discovery, shared: bool) -> None:
        self._discovery, self._shared = discovery, shared
        self._batches = self._updates = 0
        self._next_search = 0.0
        self._uses_assigned_data = not shared
        self._inputs: dict[int, int] = {}
        self._input_hook: RemovableHandle | None = None
        self._step_hook: RemovableHandle | None = None
        self._zeroed = self._keeps_gradient = self._accumulates = False
        self.has_taken: Callable[[list[Tensor]], bool] = lambda parameters: False
        self.stepped = False
        """Whether an optimizer of the job has taken a step since `begin_step`."""

    def begin_step(self) -> None:
        self.stepped = False
        self._zeroed = False
        if not self._step_hook:
            self._step_hook = register_optimizer_step_pre_hook(self._on_optimizer_step)
            _watch_zero_grad(self._on_zero_grad)

    def _on_optimizer_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._discovery.check_optimizer(optimizer, self._shared):
            return
        if activity.in_micro_batches:
            refuse(
                "The optimizer takes a step inside the loop over a step's micro-batches, where the model has "
                "no gradient yet. Move optimizer.step() after that loop."
            )
        self.stepped = True

    def _on_zero_grad(self, parameters: list[Tensor]) -> None:
        if not self._discovery.has_any(parameters):
            return
        if activity.in_micro_batches and self.has_taken(parameters):
            refuse(
                "zero_grad() comes after a backward pass of the same step, whose gradient the job has taken "
                "already. The job clears gradients itself. Get one that is not to count from autograd.grad."
            )
        if self._accumulates:
            refuse(
                "The loop keeps a step's gradient for a later step, but the job clears it. Take an optimizer "
                "step after each of the job's, and raise global_batch to accumulate more."
            )
        self._zeroed, self._keeps_gradient = not activity.in_micro_batches, False

    def after_batch(self, batch: Batch) -> None:
        if batch._losses and not self._batches:
            self._discovery.check_micro_batch(self._shared)
        self._batches += 1
        self._zeroed = False
        self._accumulates |= self._keeps_gradient
        self._uses_assigned_data |= (
            batch._looked_at or min(self._batches, 4 * self._updates) > _WATCHED_BATCHES
        )
        self._stop_watching()
        if self._uses_assigned_data:
            return
        # A loop that always trains on the same input need not ask which samples it was assigned.
        if len(set(self._inputs.values())) > 1:
            refuse(
                "The loop never reads batch.samples or batch.data, so nothing keeps replicas from training "
                "on the same samples, or a restarted one from beginning them again. Give the job "
                "`data=ft.Loader(dataset)` and use batch.data, or make each micro-batch from batch.samples "
                "or batch.number."
            )
        self._input_hook = register_module_forward_pre_hook(self._on_forward)

    def _on_forward(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        """Notes the first tensors that any module is given for a micro-batch."""
        tensors = [local(each) for each in arguments if isinstance(each, Tensor)]
        if tensors and tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            return  # Reading a tensor would break the capture.
        if tensors and activity.in_micro_batches and self._batches not in self._inputs:
            self._inputs[self._batches] = hash(snapshot.encode(tensors))

    def _stop_watching(self) -> None:
        if self._input_hook:
            self._input_hook.remove()
            self._input_hook = None

    def after_update(self, step: Step) -> None:
        self._keeps_gradient = not (self.stepped or self._zeroed or step.skipped)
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
            _watch_zero_grad(None)
