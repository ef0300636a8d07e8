"""TorchFT's `LocalSGD` and `DiLoCo`, which hook into an optimizer. Those for `Job` are in `options`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from viceroy._base import torch_private
from viceroy._base.tensors import local, shaped_like
from viceroy.ft.manager import Manager


def _packed(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Copies them into one flat tensor for each type and device. Returns those, and a view of each copy."""
    flats = []
    views: dict[int, Tensor] = {}
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = {i: tensor for i, tensor in enumerate(tensors) if (tensor.dtype, tensor.device) == kind}
        flats.append(torch.cat([tensor.reshape(-1) for tensor in alike.values()]))
        parts = flats[-1].split([tensor.numel() for tensor in alike.values()])
        views |= {i: part.view(tensors[i].shape) for i, part in zip(alike, parts, strict=True)}
    return flats, [views[index] for index in range(len(tensors))]


def _weights(module: nn.Module) -> list[Tensor]:
    return [local(parameter).detach() for parameter in module.parameters()]


class _Hooked:
    def __init__(self, manager: Manager, optimizer: Optimizer) -> None:
        self._manager, self._optimizer = manager, optimizer
        self._local_step = 0
        self._hook: RemovableHandle | None = None

    def __enter__(self) -> Self:
        self._hook = self._optimizer.register_step_post_hook(self._on_step)
        return self

    def __exit__(self, *error: object) -> None:
        if self._hook:
            self._hook.remove()

    def _on_step(self, *_: object) -> None:
        self._manager.allow_state_dict_read()
        self._local_step += 1
        self._stepped()

    def _stepped(self) -> None:
        raise NotImplementedError


class LocalSGD(_Hooked):
    """Averages the parameters every `sync_every` steps. A sync that fails leaves the local ones."""

    def __init__(self, manager: Manager, model: nn.Module, optimizer: Optimizer, sync_every: int) -> None:
        if sync_every < 1:
            raise ValueError("sync_every must be at least 1")
        super().__init__(manager, optimizer)
        self._model, self._sync_every = model, sync_every

    def _stepped(self) -> None:
        if self._local_step >= self._sync_every:
            self.sync()

    def sync(self) -> None:
        """Averages the parameters now."""
        self._local_step = 0
        self._manager.start_quorum()
        flats, means = _packed(_weights(self._model))
        for flat in flats:
            self._manager.allreduce(flat)
        if self._manager.should_commit():
            torch_private.foreach_copy_(_weights(self._model), means)


class _Fragment:
    def __init__(self, module: nn.Module, outer: Optimizer, device: torch.device | None, pin: bool) -> None:
        self._module, self._outer = module, outer
        self.original_parameters: dict[str, Tensor] = {}
        """The global weights."""
        for name, parameter in module.named_parameters():
            copy = local(parameter).detach().to(device or "cpu", copy=True)
            self.original_parameters[name] = (
                copy.pin_memory() if pin and parameter.is_cuda and copy.is_cpu else copy
            )
        self._changes: list[Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        return {"original_parameters": self.original_parameters, "outer_optimizer": self._outer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, weights in self.original_parameters.items():
            weights.copy_(state["original_parameters"][name])
        self._outer.load_state_dict(state["outer_optimizer"])

    def changes(self) -> list[Tensor]:
        """Flat tensors, to be averaged in place."""
        flats, self._changes = _packed(_weights(self._module))
        for change, start in zip(self._changes, self.original_parameters.values(), strict=True):
            torch.sub(start.to(change.device), change, out=change)
        return flats

    def finish(self, committed: bool, alpha: float) -> None:
        weights, shared = _weights(self._module), list(self.original_parameters.values())
        own = [tensor.clone() for tensor in weights] if committed and alpha else []
        torch_private.foreach_copy_(weights, shared)
        if committed:
            for parameter, change in zip(self._module.parameters(), self._changes, strict=True):
                parameter.grad = shaped_like(parameter, change)
            self._outer.step()
            torch_private.foreach_copy_(shared, weights)
        if own:
            torch_private.foreach_lerp_(weights, own, alpha)
        self._outer.zero_grad()
        self._changes = []


class DiLoCo(_Hooked):
    """Fragments take turns to sync. One whose sync fails returns to its global weights, and goes again.

    Changes always travel in large buckets, whatever `use_bucketization` and `bucket_cap_mb` say.
    """

    def __init__(
        self,
        manager: Manager,
        model_fragments: Sequence[nn.Module],
        inner_optimizer: Optimizer,
        outer_optimizer: Optimizer | list[Optimizer],
        sync_every: int,
        backup_device: torch.device | None = None,
        pin_memory: bool = True,
        use_bucketization: bool = False,
        bucket_cap_mb: int | None = None,
        should_quantize: bool = False,
        fragment_sync_delay: int = 0,
        fragment_update_alpha: float = 0.0,
    ) -> None:
        count = len(model_fragments)
        outers = outer_optimizer if isinstance(outer_optimizer, list) else [outer_optimizer] * count
        if manager._use_async_quorum:
            raise ValueError("DiLoCo needs a Manager with use_async_quorum=False")
        if len(outers) != count:
            raise ValueError("a list of outer optimizers needs one for each fragment")
        if min(count, sync_every) < 1 or sync_every % count:
            raise ValueError("sync_every must be a positive multiple of the number of fragments")
        if not 0 <= fragment_sync_delay < sync_every // count:
            raise ValueError("fragment_sync_delay must be at least 0 and below sync_every / fragments")
        if not 0 <= fragment_update_alpha <= 1:
            raise ValueError("fragment_update_alpha must be from 0 to 1")
        super().__init__(manager, inner_optimizer)
        self._period, self._delay = sync_every // count, fragment_sync_delay
        self._alpha, self._quantise = fragment_update_alpha, should_quantize
        self._fragments = [
            _Fragment(module, outer, backup_device, pin_memory)
            for module, outer in zip(model_fragments, outers, strict=True)
        ]
        for index, fragment in enumerate(self._fragments):
            manager.register_state_dict_fn(f"fragment {index}", fragment.load_state_dict, fragment.state_dict)

    def _due(self) -> _Fragment:
        return self._fragments[self._manager.current_step() % len(self._fragments)]

    def _stepped(self) -> None:
        if self._local_step == self._period - self._delay:
            self._manager.start_quorum()
            for flat in self._due().changes():
                self._manager.allreduce(flat, should_quantize=self._quantise)
        if self._local_step == self._period:
            self._local_step = 0
            fragment = self._due()
            fragment.finish(self._manager.should_commit(), self._alpha)
