"""Any model that `AutoModelForCausalLM` builds. Nothing here is written for one family."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.core_model_loading import revert_weight_conversion

from viceroy._base.usage import UsageError
from viceroy.train import hub
from viceroy.train.config import Config
from viceroy.train.models import fp8, kernels, parallel, skeleton, weights
from viceroy.train.models.model import DTYPES, Model
from viceroy.train.models.network import Network, router_weight
from viceroy.train.models.source import Source


def build_skeleton(config: Config, keep_vectors: bool = False) -> Any:
    """The run's model as `transformers` makes it, with its parameters on the meta device."""
    known = config.architecture
    remote = config.model_from_anywhere if known.remote else ""
    if (
        remote and not known.revision and not hub.is_folder(remote)
    ):  # `transformers` would ask the hub for it.
        raise FileNotFoundError(f"this host does not see the folder {remote}")
    settings = skeleton.read_config(known.config, remote, known.revision)
    return skeleton.build(settings, known.remote, known.revision, config.seed, keep_vectors)


class CausalLM(Model):
    """With `--lora`, PEFT's adapter is in it and all else is frozen."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        known, narrow = config.architecture, config.precision != "fp32"
        self.module = model = build_skeleton(config)
        self._blocks = list(skeleton.blocks_of(model).values())
        self._adapter_config = b""
        if config.lora:
            from viceroy.train.models import lora  # Late, since PEFT is slow to import.

            self._lora, self._adapter_config = lora, lora.add_adapter(model, config)
            for name, weight in model.named_parameters():
                if narrow and not weight.requires_grad and weight.dim() > 1 and not self._is_wide(name):
                    weight.data = weight.data.to(torch.bfloat16)
        if config.precision == "fp8":
            fp8.convert(self._blocks, config.fp8_recipe)
        if narrow:
            kernels.narrow_rotations(model)
        for block in self._blocks:
            if narrow:
                kernels.speed_up(block)
            # FSDP2's hooks stay outside of both, so they neither run twice nor break the graph.
            if config.compile:
                block.forward = torch.compile(block.forward)
            if config.recompute:
                block.forward = functools.partial(_recomputed, block.forward)
        self.network = Network(
            model,
            packs=known.packs,
            flash=known.flash,
            plain_head=known.plain_head,
            router_weight=router_weight(model) * config.router_loss,
            compiled=config.compile,
        ).train()

    @functools.cached_property
    def _pristine(self) -> Any:
        """The rules of `transformers` for names and layouts hold for the model as it makes it."""
        return build_skeleton(self.config)

    @functools.cached_property
    def _source(self) -> Source:
        known = self.config.architecture
        return Source(
            [hub.file(self.config.model, name, known.revision) for name in known.files], self._pristine
        )

    def _own_name(self, name: str) -> str:
        return self._lora.base_name(name) if self.config.lora else name

    def _is_wide(self, name: str) -> bool:
        return hub.in_any_layer(self._own_name(name)) in self.config.architecture.wide

    def _tensors(self) -> dict[str, Tensor]:
        """The `state_dict`, with a tied weight only under its first name."""
        names: dict[Tensor, str] = {}
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            names.setdefault(tensor, name)
        return {name: tensor for tensor, name in names.items()}

    def shard(self, device: torch.device) -> None:
        """With FSDP2, block by block."""
        if name := next((name for name, p in self.module.named_parameters() if not p.dim()), None):
            raise UsageError(
                f"FSDP2 cannot shard {name}, which is one number; leave out --procs-per-replica."
            )
        parallel.shard_blocks(self.network, skeleton.unshared(self.module, self._blocks), device)

    def load(self, device: torch.device, blank: bool) -> None:
        """Frozen weights come from the source even with `blank`, since no heal or checkpoint has them."""
        config = self.config
        weights.allocate(self.network, device)
        tensors = self._tensors()
        if config.lora:
            adapter = {name: each for name, each in tensors.items() if each.requires_grad}
            if not blank:
                weights.fill_rows(adapter, self._lora.first_rows(config.seed))
            self._read({self._own_name(name): each for name, each in tensors.items() if name not in adapter})
        elif blank:
            return
        elif config.architecture.files:
            self._read(tensors)
        else:
            for name, values in skeleton.drawn(build_skeleton(config, keep_vectors=True), config.seed):
                weights.copy_part(tensors[name], values)

    def _read(self, tensors: dict[str, Tensor]) -> None:
        source = self._source
        names = source.stored_names()
        wanted = {names[name]: tensor for name, tensor in tensors.items() if name in names}
        direct = {name: tensor for name, tensor in wanted.items() if source.has_rows(name)}
        weights.fill_rows(direct, lambda name, size, block: source.rows(name, block))
        for name, values in source.whole(name for name in wanted if name not in direct):
            weights.copy_part(wanted[name], values)

    def parts(self, adapter: bool) -> list[dict[str, Tensor]]:
        """A block is one part, since `transformers` may store several of its tensors as one."""
        tensors = {name: each for name, each in self._tensors().items() if each.requires_grad or not adapter}
        groups = skeleton.by_block(self._pristine, tensors)
        return [*({name: each} for name, each in groups.pop("", {}).items()), *groups.values()]

    def stored(self, part: dict[str, Tensor], adapter: bool, dry: bool) -> dict[str, Tensor]:
        """As `save_pretrained` would store it."""
        if adapter:
            return {hub.adapter_name(name): each for name, each in part.items()}
        if self.config.lora:
            part = self._lora.merged(self.module, part | dict(() if dry else self._originals(part)))
        dtype = DTYPES[self.config.export.dtype]
        typed = {
            name: each.to(torch.float32 if self._is_wide(name) else dtype)
            if each.is_floating_point()
            else each
            for name, each in part.items()
        }
        reverted: dict[str, Tensor] = revert_weight_conversion(self._pristine, typed)
        return reverted

    def _originals(self, part: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The frozen weights as the source has them. Those in memory may be rounded to bf16."""
        stored = self._source.stored_names()
        frozen = {stored[self._own_name(name)]: name for name, each in part.items() if each.is_meta}
        return ((frozen[name], values) for name, values in self._source.whole(frozen))

    def descriptions(self, adapter: bool) -> dict[str, bytes]:
        """The adapter's settings, or else the model's own code if it has any."""
        if adapter:
            return {hub.ADAPTER: self._adapter_config}
        if not self.config.architecture.remote:
            return {}
        folder = hub.folder(self.config.model, ["*.py"], self.config.architecture.revision)
        return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def _recomputed(forward: Any, *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(functools.partial(forward, **options), *arguments, use_reentrant=False)
