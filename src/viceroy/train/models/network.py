"""The forward pass of a model of `transformers`, with our own attention and loss where they are the same."""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from viceroy.train.models.loss import HeadLoss
from viceroy.train.models.packing import Packing, attend

_PACKED = "viceroy_packed"
# What models hand down to any attention function, and that has no bearing on its result.
_HARMLESS = {"position_ids", "cache_position", "use_cache", "output_router_logits", "logits_to_keep"}


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """It refuses what it cannot do, such as dropout, soft-capping and sinks, so `probe` finds that out."""
    for name, each in {**others, "mask": attention_mask, "is_causal": is_causal is False}.items():
        if name not in _HARMLESS and (isinstance(each, Tensor) or each):
            raise NotImplementedError(f"packed attention with {name}")
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    return attend(q, k, v, packing, scaling, sliding_window).contiguous(), None


transformers.AttentionInterface.register(_PACKED, _packed_attention)


def router_weight(model: Any) -> float:
    """The weight that the model's settings give the loss that balances its experts. Zero if it has none."""
    names = "router_aux_loss_coef", "aux_loss_coef"
    holders = model, model.config.get_text_config()
    return float(next((w for holder in holders for name in names if (w := getattr(holder, name, 0))), 0))


class Network(nn.Module):
    """The three flags are those of `Architecture`. The loss is inside, so FSDP2 gathers the output layer."""

    def __init__(
        self,
        model: Any,
        *,
        packs: bool,
        flash: bool,
        plain_head: bool,
        router_weight: float = 0.0,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.model = model
        self._packs, self._flash, self._compiled, self._router_weight = packs, flash, compiled, router_weight
        self._usual_attention = model.config._attn_implementation
        self._head_loss = HeadLoss(compiled) if plain_head else None
        self._hidden: list[Tensor] = []
        if plain_head:
            model.get_output_embeddings().forward = self._keep_hidden

    def _keep_hidden(self, hidden: Tensor) -> Tensor:
        """Takes the place of the output layer. Nothing reads what it returns."""
        self._hidden = [hidden]
        return hidden.new_zeros(len(hidden), 1, self.model.get_output_embeddings().out_features)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, packing: Packing | None = None
    ) -> Tensor:
        """The mean loss, or with no targets the logits. Those may be only the last position's."""
        options: dict[str, Any] = {"use_cache": False, "return_dict": True}
        length = tokens.shape[1]
        if packing and self._packs:
            options["position_ids"] = packing.positions
        elif packing and packing.width and not self._compiled:
            tokens = tokens[:, : packing.width]  # Each row has one conversation, so the rest is padding.
        if self._flash:  # It stays set afterwards, since a backward pass may compute the layers again.
            self.model.config._attn_implementation = _PACKED if packing else self._usual_attention
            options |= {"packing": packing} if packing else {}
        if self._router_weight:
            options["output_router_logits"] = self.training
        output = self.model(input_ids=tokens, **options)

        if self._head_loss:
            hidden, head = self._hidden.pop(), self.model.get_output_embeddings()
            if targets is None:
                return F.linear(hidden[:, -1:], head.weight, head.bias)
            hidden = (
                hidden if hidden.shape[1] == length else F.pad(hidden, (0, 0, 0, length - hidden.shape[1]))
            )
            loss = self._head_loss(hidden, head.weight, head.bias, targets, packing)
        else:
            logits: Tensor = output.logits
            if targets is None:
                return logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets[:, : tokens.shape[1]].flatten())
        if self._router_weight and torch.is_tensor(balance := getattr(output, "aux_loss", None)):
            # It adds to the gradient only, so the logged loss stays the cross-entropy.
            loss = loss + self._router_weight * (balance - balance.detach())
        return loss
