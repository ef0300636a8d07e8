"""Faster forms, in bf16, of three kinds of module that many models of `transformers` have."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from viceroy._base import torch_private


@functools.cache
def _with_forward(kind: type, forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, "own_forward": vars(kind).get("forward")})


def _fused_norm(self: Any, x: Tensor) -> Tensor:
    """It gives bf16, or else each projection that follows would make and keep a copy of its own."""
    weight = self.weight
    if self.fused_offset:
        x, weight = x.float(), weight.float() + self.fused_offset
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), self.fused_eps).to(torch.bfloat16)


def _fuse_if_rms_norm(module: Any) -> None:
    """Each family writes its own, in several kernels. Some add 1 to the weight, and some differ further."""
    kind: Any = type(module)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    tensors = {name: each.shape for name, each in (*module.named_parameters(), *module.named_buffers())}
    if not isinstance(eps, float) or list(tensors) != ["weight"] or len(tensors["weight"]) != 1:
        return
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    generator, (size,) = torch.Generator().manual_seed(0), tensors["weight"]
    weight, x = torch.randn(size, generator=generator), torch.randn(2, 3, size, generator=generator)
    x[0] *= eps**0.5  # So that it shows where the module adds `eps`.
    try:
        theirs = torch.func.functional_call(module, {"weight": weight}, x)
    except Exception:  # It takes other inputs, or runs only on a GPU.
        return
    for offset in (0, 1):
        if theirs.shape == x.shape and torch.allclose(
            theirs, F.rms_norm(x, [size], weight + offset, eps), 1e-4
        ):
            module.fused_eps, module.fused_offset = eps, offset
            module.__class__ = _with_forward(kind, _fused_norm)


def _narrow_experts(self: Any, *arguments: Any, **options: Any) -> Any:
    """Autocast passes over grouped matrix products, which would run in the weights' fp32."""
    slots = torch_private.parameter_slots(self)
    own = dict(slots)
    slots.update({name: each.to(torch.bfloat16) for name, each in own.items() if each is not None})
    try:
        return self.own_forward(*arguments, **options)
    finally:
        slots.update(own)


def _narrow_tables(module: nn.Module, inputs: object, tables: Any) -> Any:
    if type(tables) is not tuple or not all(torch.is_tensor(t) and t.dtype == torch.float32 for t in tables):
        return tables
    return tuple(table.to(torch.bfloat16) for table in tables)


def narrow_rotations(model: nn.Module) -> None:
    """Gives the cosines and sines the type that they have when the whole model is in bf16.

    They take the embedding's type, and in fp32 they would widen every query and key.
    """
    for module in model.modules():
        if "RotaryEmbedding" in type(module).__name__:
            module.register_forward_hook(_narrow_tables)


def speed_up(block: nn.Module) -> None:
    """Call it only if the block will run under autocast."""
    for module in block.modules():
        kind: Any = type(module)
        if "RMSNorm" in kind.__name__:
            _fuse_if_rms_norm(module)
        elif hasattr(module, "_is_expert_parallel") and "forward" in vars(kind):
            module.__class__ = _with_forward(kind, _narrow_experts)
