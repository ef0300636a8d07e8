"""A model of `transformers` whose parameters are on the meta device, and its first weights if it has none."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from viceroy.train.models.weights import INIT_STD


def read_config(text: str, remote: str = "", revision: str = "") -> Any:
    """From the text of a `config.json`. `remote` names the model whose own code is to be run, if any."""
    if remote:
        tying = {key: value for key, value in json.loads(text).items() if key == "tie_word_embeddings"}
        return transformers.AutoConfig.from_pretrained(
            remote, revision=revision or None, trust_remote_code=True, **tying
        )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text)
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def build(
    settings: Any, remote: bool, revision: str, seed: int = 0, keep_vectors: bool = False, experts: Any = None
) -> Any:
    """In fp32. Its buffers are real, since no file of weights has those such as the rotary frequencies."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if parameter.is_meta or (
            keep_vectors and parameter.dim() < 2
        ):  # A tied one must stay the same object.
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # Code from another repository, which two dashes name, has commits of its own.
    is_pinned = remote and revision and "--" not in settings.auto_map["AutoModelForCausalLM"]
    hook: Any = to_meta  # Torch uses what it returns, whatever its annotation says.
    with torch.random.fork_rng([]), register_module_parameter_registration_hook(hook):
        torch.default_generator.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(
            settings,
            dtype=torch.float32,
            trust_remote_code=remote,
            attn_implementation=None,  # A config could name a kernel on the hub, which is code too.
            experts_implementation=experts,
            **({"code_revision": revision} if is_pinned else {}),
        )


def blocks_of(model: Any) -> dict[str, nn.Module]:
    """Its repeated layers, by name."""

    def listed(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward:
                yield prefix + name, child
            else:
                yield from listed(child, f"{prefix}{name}.")

    found = dict(listed(model, ""))
    declared = model._no_split_modules or ()
    return {name: block for name, block in found.items() if type(block).__name__ in declared} or found


def unshared(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with another part of the model."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    return [block for block in blocks if all(everywhere[p] == count for p, count in uses(block).items())]


def by_block(model: Any, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """The named tensors under the names of their blocks. Those of no block come under the empty name."""
    blocks, groups = blocks_of(model), dict[str, dict[str, Tensor]]()
    for name, tensor in tensors.items():
        words = name.split(".")
        prefixes = (".".join(words[:count]) for count in range(1, len(words)))
        groups.setdefault(next((each for each in prefixes if each in blocks), ""), {})[name] = tensor
    return groups


def drawn(model: Any, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The first weights, by the model's own rules. Give it a skeleton that has kept its vectors.

    Only one block has memory at a time, and each has a seed of its own, so sharding changes no value.
    """
    for block, parameters in by_block(model, dict(model.named_parameters())).items():
        for parameter in parameters.values():
            if parameter.is_meta:
                _swap(parameter, torch.full(parameter.shape, torch.nan))
        mine = set(parameters.values())
        # A module may have rules for those inside it, so all that contain the block's parameters run again.
        for module in model.modules():
            module._is_hf_initialized = mine.isdisjoint(module.parameters())
        with torch.random.fork_rng([]), torch.no_grad():
            key = hashlib.blake2b(f"{seed} {block}".encode(), digest_size=7).digest()
            torch.default_generator.manual_seed(int.from_bytes(key))
            model.initialize_weights()
            for parameter in parameters.values():
                if parameter.isnan().any():  # The model has no rule for it.
                    parameter.normal_(0, INIT_STD)
        for name, parameter in parameters.items():
            yield name, parameter.detach()
            if parameter.dim() >= 2:
                _swap(parameter, torch.empty_like(parameter, device="meta"))


def _swap(parameter: Tensor, values: Tensor) -> None:
    torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
