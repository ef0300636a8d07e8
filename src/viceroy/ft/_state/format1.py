"""Opens the snapshot of a checkpoint in format 1.

It is a list of values with no names: the buffers, the optimizer's settings, and its state that is no tensor.
Their places follow from the state that the optimizer makes at its first step.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from viceroy._base import torch_private


@torch.no_grad()
def _make_state(optimizer: Optimizer, model: nn.Module) -> None:
    """All that this step changes is overwritten from the checkpoint."""
    fresh = [p for p in model.parameters() if p.requires_grad and not optimizer.state.get(p)]
    for parameter in fresh:
        parameter.grad = torch.zeros_like(parameter)
    if fresh:
        optimizer.step()
    for parameter in fresh:
        parameter.grad = None


@torch.no_grad()
def load(
    saved: tuple[list[Any], dict[str, Any]],
    model: nn.Module,
    optimizers: Mapping[str, Optimizer],
    others: Mapping[str, Any],
    scalars_in_place: bool,
) -> None:
    """State that the job has found by itself is not in it, and stays as it is."""
    values, states = saved
    optimizer = optimizers["optimizer"]
    _make_state(optimizer, model)
    for name, other in {**others, **optimizers}.items():
        if name in states:
            other.load_state_dict(states[name])
    places: list[tuple[Any, str]] = [
        (module._buffers, key)
        for module in model.modules()
        for key in module._buffers
        if torch_private.is_persistent(module, key)
    ]
    for group in optimizer.param_groups:
        places += [(group, key) for key in sorted(group) if key not in ("params", "param_names")]
    for parameter in model.parameters():
        state = optimizer.state.get(parameter, {})
        places += [
            (state, key)
            for key, value in state.items()
            if not isinstance(value, Tensor) or not (scalars_in_place or value.dim())
        ]
    if len(places) != len(values):
        raise ValueError("its buffers or its optimizer's settings are not the script's")
    for (holder, key), value in zip(places, values, strict=True):
        if isinstance(holder[key], Tensor):
            holder[key].copy_(value)
        else:
            holder[key] = value
