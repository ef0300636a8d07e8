"""The output layer and the cross-entropy in one, which never holds all of a micro-batch's logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from viceroy._base import torch_private
from viceroy.train.data import IGNORED
from viceroy.train.models.packing import Packing

# At once. Each takes ten bytes, or four when compiled. Every piece costs a pass over the weight's gradient.
_LOGITS_ON_CPU, _LOGITS_ON_GPU = 1 << 25, 1 << 28
_ROWS = 64

_Softmax = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and that loss's gradient, which takes the place of the logits."""
    logs = logits.log_softmax(1, dtype=torch.float32)
    chosen = logs.gather(1, targets[:, None])
    # In 16 bits a probability near 1 is 1, so the target's own gradient is taken from its logarithm.
    gradient = torch.exp(logs, out=logits).scatter_(1, targets[:, None], chosen.expm1().to(logits.dtype))
    return -chosen[:, 0], gradient


def _softmax_to_fuse(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same, in operations of which the compiler makes one kernel."""
    total = logits.float().logsumexp(1, keepdim=True)
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    gradient = ((logits - total).exp() - is_target.float()).to(logits.dtype)
    return (total - logits.gather(1, targets[:, None]))[:, 0], gradient


class _MeanLoss(torch.autograd.Function):
    """It makes the gradients in the forward pass, so no logit is kept or computed twice."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        softmax: _Softmax,
        training: bool,
    ) -> Tensor:
        wanted = [training and each for each in context.needs_input_grad[:3]]
        for_hidden = torch.empty_like(hidden) if wanted[0] else None
        for_weight = torch.empty_like(weight) if wanted[1] else None
        for_bias = torch.zeros_like(bias) if wanted[2] and bias is not None else None
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        counted = targets != IGNORED
        total = hidden.new_zeros((), dtype=torch.float32)
        most = _LOGITS_ON_CPU if hidden.is_cpu else _LOGITS_ON_GPU
        most *= 1 if softmax is _softmax else 3
        height = max(1, most // len(weight) // _ROWS) * _ROWS
        for first in range(0, len(hidden), height):
            rows = slice(first, first + height)
            mask = counted[rows, None]
            logits, wanted_tokens = (
                nn.functional.linear(hidden[rows], weight, bias),
                targets[rows].clamp(min=0),
            )
            for each in (logits, wanted_tokens):
                torch_private.may_vary(each, 0)
            losses, gradient = softmax(logits, wanted_tokens)
            total += losses.where(mask[:, 0], 0).sum()
            if for_hidden is not None:
                torch.mul(gradient @ weight, mask, out=for_hidden[rows])
            if for_weight is not None:
                piece = gradient.T @ (hidden[rows] * mask)
                for_weight.add_(piece) if first else for_weight.copy_(piece)
            if for_bias is not None:
                for_bias += mask[:, 0].to(gradient.dtype) @ gradient
        context.gradients, context.count = (for_hidden, for_weight, for_bias), counted.sum()
        mean: Tensor = total / context.count
        return mean

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        factor = upstream / context.count
        # On a GPU the factor would be rounded to the gradient's type if it were multiplied in place.
        scaled = [None if each is None else each.float().mul_(factor).to(each.dtype) for each in gradients]
        return *scaled, None, None, None


class HeadLoss:
    """The mean loss over the trained targets, from the last hidden states. Other positions cost nothing."""

    def __init__(self, compiled: bool = False) -> None:
        self._softmax: _Softmax = torch.compile(_softmax_to_fuse) if compiled else _softmax

    def __call__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, packing: Packing | None
    ) -> Tensor:
        """`hidden` is [rows, length, dim], and `weight` and `bias` are the output layer's."""
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        hidden, targets = hidden.flatten(0, 1), targets.flatten()
        if packing and packing.trained is not None:
            places = packing.trained.clamp(min=0)
            hidden = hidden.index_select(0, places)
            targets = targets[places].where(packing.trained >= 0, IGNORED)
        with torch.autocast(kind, enabled=False):
            loss: Tensor = _MeanLoss.apply(
                hidden.to(dtype), weight, bias, targets, self._softmax, torch.is_grad_enabled()
            )
        return loss
