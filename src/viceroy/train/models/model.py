"""All that training, evaluation and export know of a model."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from viceroy.train.config import Config

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Model(ABC):
    """It is made on the meta device. Call `shard` if the replica has several ranks, and then `load`.

    Its size and its operations for a token are in `Config.sizes`, since the controller needs those too.
    """

    network: nn.Module
    """`network(tokens, targets, packing)` is the mean loss. With no targets it gives the logits, of which
    those at the last position must be there."""
    module: nn.Module
    """The network, or the part of it in which the weights have the names that checkpoints use."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @abstractmethod
    def shard(self, device: torch.device) -> None:
        """Spreads the weights over the default process group."""

    @abstractmethod
    def load(self, device: torch.device, blank: bool) -> None:
        """Gives this rank's weights their memory and values. With `blank`, the trained ones are zeros."""

    @abstractmethod
    def parts(self, adapter: bool) -> list[dict[str, Tensor]]:
        """The whole model's tensors, or only the LoRA adapter's, in groups that are exported together."""

    @abstractmethod
    def stored(self, part: dict[str, Tensor], adapter: bool, dry: bool) -> dict[str, Tensor]:
        """A part as its files hold it. It is given unsharded, with frozen weights on the meta device.

        With `dry` all of it is on the meta device, and only the names, shapes and types matter.
        """

    def descriptions(self, adapter: bool) -> dict[str, bytes]:
        """Files that belong beside the weights, and that the controller cannot make."""
        return {}

    def frozen(self) -> list[Tensor]:
        """The weights under an adapter, which each start reads from the source.

        With no adapter there are none. A weight that the model freezes itself is healed and saved.
        """
        return [
            weight for weight in self.module.parameters() if self.config.lora and not weight.requires_grad
        ]
