"""`--precision fp8`: torchao's 8-bit matrix products, in the large linear layers of the blocks."""

from collections.abc import Iterable

import torch
from torch import nn

from viceroy._base.usage import UsageError

_NARROWEST = 256  # Routers and adapters are narrower. They would lose accuracy and gain no time.
_AMD = ("gfx942", "gfx950")


def check_card(device: torch.device) -> None:
    """Raises UsageError, with the card's name, unless it multiplies 8-bit floats."""
    if device.type == "cpu":
        raise UsageError("--precision fp8 needs a GPU.")
    card = torch.cuda.get_device_properties(device)
    able = card.gcnArchName.startswith(_AMD) if torch.version.hip else (card.major, card.minor) >= (8, 9)
    if not able:
        raise UsageError(
            f"--precision fp8 needs NVIDIA's Ada or Hopper, AMD's MI300, or newer, and this is {card.name};"
            " use --precision bf16."
        )


def _suits(module: nn.Module, name: str) -> bool:
    if type(module).forward is not nn.Linear.forward:  # torchao would drop what a subclass adds.
        return False
    assert isinstance(module, nn.Linear)
    return all(size >= _NARROWEST and size % 16 == 0 for size in module.weight.shape) and "lora_" not in name


def convert(blocks: Iterable[nn.Module], recipe: str) -> None:
    """The weights stay as they are, under the same names, so a checkpoint suits any precision."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training  # Late, since it is an extra.

    blocks = list(blocks)
    if not any(_suits(module, name) for block in blocks for name, module in block.named_modules()):
        raise UsageError(
            f"--precision fp8 needs linear layers whose sizes are multiples of 16 and at least {_NARROWEST},"
            " and this model has none."
        )
    for block in blocks:
        convert_to_float8_training(
            block, config=Float8LinearConfig.from_recipe_name(recipe), module_filter_fn=_suits
        )
