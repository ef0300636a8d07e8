"""`--lora`: PEFT's adapters on the linear layers of a model's blocks."""

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import peft
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from viceroy._base.usage import UsageError
from viceroy.train.config import Config
from viceroy.train.models import skeleton
from viceroy.train.models.weights import Rows

_BASE, _DOWN, _UP = ".base_layer.", ".lora_A.default.weight", ".lora_B.default.weight"


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    return {
        f"{prefix}.{name}": module
        for prefix, block in skeleton.blocks_of(model).items()
        for name, module in block.named_modules()
        if type(module) is nn.Linear or isinstance(module, Conv1D) or type(module).__name__.endswith("Linear")
        if isinstance(module, nn.Linear | Conv1D)
    }


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _inject(model: Any, config: Config, targets: Sequence[str]) -> Any:
    layers = _linear_layers(model)
    for target in targets:
        if not any(_matches(name, target) for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ValueError(f"{target} is no linear layer of its blocks, which have {known}")
    chosen = [name for name in layers if any(_matches(name, target) for target in targets)]
    # A short name could also mean the stacked experts, or a layer outside the blocks.
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    is_plain = {name for name in names if any(_matches(name, target) for target in targets)} == set(chosen)
    has_stacks = any(parameter.dim() > 2 for parameter in model.parameters())
    listed = list(targets) if is_plain and not has_stacks else chosen
    settings = peft.LoraConfig(
        r=config.lora,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules=listed,
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")  # It says that it has noticed a transposed weight.
        peft.inject_adapter_in_model(settings, model)
    if settings.target_parameters:
        raise ValueError(f"PEFT takes {min(settings.target_parameters)} for a parameter, and not for a layer")
    settings.target_modules = listed  # PEFT has shortened them, to names that it would read otherwise.
    return settings


def usual_targets(build: Callable[[], Any], config: Config) -> tuple[str, ...]:
    """The names of all linear layers in the blocks, but for those that PEFT refuses."""

    def is_accepted(targets: Sequence[str]) -> bool:
        try:
            return bool(_inject(build(), config, targets))
        except ValueError:
            return False

    leaves = sorted({name.rpartition(".")[2] for name in _linear_layers(build())})
    names = [leaf for leaf in leaves if not leaf.isdigit()]
    return tuple(names if is_accepted(names) else [name for name in names if is_accepted([name])])


def add_adapter(model: Any, config: Config) -> bytes:
    """Freezes all else. Returns the adapter's `adapter_config.json`."""
    try:
        settings = _inject(model, config, config.lora_targets)
    except ValueError as error:
        raise UsageError(f"--lora does not suit {config.model}: {str(error).rstrip('.')}.") from None
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast would only undo its copy in fp32.
    fields = settings.to_dict() | {
        "base_model_name_or_path": config.model_from_anywhere,
        "revision": config.architecture.revision or None,
        "inference_mode": True,
    }
    return json.dumps(fields, indent=2, sort_keys=True, default=sorted).encode()


def base_name(name: str) -> str:
    """The name that one of the model's own tensors had before the adapter was added."""
    return name.replace(_BASE, ".")


def first_rows(seed: int) -> Rows:
    """As in PEFT, the first matrix is uniform and the second is zero, so the adapter adds nothing yet."""

    def rows(name: str, size: torch.Size, block: range) -> Tensor:
        values = torch.zeros(len(block), size[1])
        if name.endswith(_UP):
            return values
        key = hashlib.blake2b(f"{seed} {name} {block.start}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(key))
        return values.uniform_(-(size[1] ** -0.5), size[1] ** -0.5, generator=generator)

    return rows


def merged(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Whole tensors with their adapters added in, in fp32, under the model's own names."""
    result = {base_name(name): each for name, each in tensors.items() if not name.endswith((_DOWN, _UP))}
    for name in (name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)):
        layer = model.get_submodule(name)
        change = (tensors[name + _UP] @ tensors[name + _DOWN]).mul_(layer.scaling["default"])
        result[f"{name}.weight"] = (change.T if layer.fan_in_fan_out else change).add_(
            result[f"{name}.weight"]
        )
    return result
