"""The controller's look at a model of `transformers`, before any trainer starts."""

import contextlib
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from viceroy._base.usage import UsageError
from viceroy.train import hub
from viceroy.train.config import Architecture, Config
from viceroy.train.models import skeleton
from viceroy.train.models.causal_lm import build_skeleton
from viceroy.train.models.model import DTYPES
from viceroy.train.models.probe import probe
from viceroy.train.models.source import Source


class Examined(NamedTuple):
    """`dtype` is the type in which most of the weights are stored."""

    architecture: Architecture
    dtype: str


@contextlib.contextmanager
def _building(name: str) -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None
    except Exception as error:  # A model's constructor can raise anything.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise UsageError(f"transformers {transformers.__version__} cannot build {name}: {cause}.") from None
    finally:
        transformers.logging.set_verbosity(verbosity)


def _needs_own_code(name: str, fields: dict[str, Any], trusted: bool) -> bool:
    has_code = "AutoModelForCausalLM" in (fields.get("auto_map") or {})
    if has_code and trusted:
        return True
    kind, auto = str(fields.get("model_type")), transformers.models.auto
    if kind in auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        if fields.get("is_encoder_decoder"):  # Its class for causal modelling is the decoder alone.
            raise UsageError(f"{name} has an encoder and a decoder, so it is no causal language model.")
        return False
    if has_code:
        raise UsageError(f"{name} comes with code of its own. If you trust it, give --trust-remote-code.")
    raise UsageError(
        f"{name} has the model_type {kind!r}, which is no causal language model of"
        f" transformers {transformers.__version__}."
    )


def _has_own_head(source: Source, model: Any) -> bool:
    """Whether two weights that the settings tie are stored apart and differ. Then they are not tied."""
    for pair in model.all_tied_weights_keys.items():
        if source.found.keys() >= set(pair):
            one, other = (values for _, values in source.whole(pair))
            if not one.equal(other.to(one.dtype)):
                return True
    return False


def _multiplied(model: Any) -> int:
    """How many weights a token is multiplied with: no table that is only looked up, and only its experts."""
    text, head = model.config.get_text_config(), model.get_output_embeddings()
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    chosen, total = getattr(text, "num_experts_per_tok", None), 0.0
    for name, weight in model.named_parameters():
        if weight.dim() == 3 and "experts" in name and isinstance(chosen, int):
            total += weight.numel() * chosen / len(weight)
        elif weight not in tables or weight is getattr(head, "weight", None):
            total += weight.numel()
    return round(total)


def _attention_width(text: Any, layers: int) -> int:
    """The widths of all heads in all layers that attend."""
    if kinds := getattr(text, "layer_types", None):
        layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
    try:
        return int(layers * text.num_attention_heads * (getattr(text, "head_dim", 0) or 0)) or int(
            layers * text.hidden_size * bool(text.num_attention_heads)
        )
    except Exception:  # It has no heads, or other ones in each layer. Only the MFU depends on this.
        return 0


def examine(name: str, trust_remote_code: bool) -> Examined:
    """Raises UsageError, with the cause, for a model that cannot be trained."""
    place = hub.folder(name, hub.DESCRIPTIONS)
    fields, revision = hub.read_json(place / "config.json"), hub.revision_of(name)
    remote = _needs_own_code(name, fields, trust_remote_code)
    paths = hub.weight_paths(name)

    def settings() -> Any:
        return skeleton.read_config(json.dumps(fields), os.path.expanduser(name) * remote, revision)

    def build() -> Any:
        return skeleton.build(settings(), remote, revision)

    with _building(name):
        model = build()
        if type(model.config) is not type(settings()):  # It is the text model of one that also sees or hears.
            fields = json.loads(model.config.to_json_string())
        source = Source(paths, model) if paths else None
        if source and _has_own_head(source, model):
            fields["tie_word_embeddings"] = False
            source = Source(paths, model := build())
        stored = {name: source.found[name] for name in source.stored_names().values()} if source else {}
        findings = probe(settings(), remote, revision)
        if not findings.causal:
            raise UsageError("its tokens attend to later ones, so it is no causal language model.")
        fields["architectures"] = [type(model).__name__]
        sizes = Counter[torch.dtype]()
        for tensor in stored.values():
            sizes[tensor.dtype] += tensor.numel()
        most = max(sizes, key=sizes.__getitem__, default=torch.float32)
        wide = {
            hub.in_any_layer(name) for name, each in stored.items() if each.dtype == torch.float32 != most
        }
        text, parameters = model.config.get_text_config(), sum(p.numel() for p in model.parameters())
        layers, context = len(skeleton.blocks_of(model)), getattr(text, "max_position_embeddings", 0)
        architecture = Architecture(
            config=json.dumps(fields),
            module=type(model).__module__,
            remote=remote,
            revision=revision,
            files=tuple(os.path.relpath(path, place) for path in paths),
            wide=tuple(sorted(wide)),
            unused=len(source.unused) if source else 0,
            parameters=parameters,
            trained=parameters,
            multiplied=_multiplied(model),
            attention_width=_attention_width(text, layers),
            layers=layers,
            vocab_size=text.vocab_size,
            context=max(0, context or 0),
            extends=bool(getattr(text, "rope_parameters", None)),
            packs=findings.packs,
            flash=findings.flash,
            plain_head=findings.plain_head,
        )
    return Examined(architecture, next((name for name, each in DTYPES.items() if each == most), "fp32"))


def with_adapter(config: Config) -> Config:
    """With the layers that `--lora` adapts, and the number of weights that are then trained."""
    from viceroy.train.models import lora  # Late, since PEFT is slow to import.

    targets = config.lora_targets or lora.usual_targets(lambda: build_skeleton(config), config)
    if not targets:
        raise UsageError(f"--lora needs linear layers, and the blocks of {config.model} have none.")
    config = dataclasses.replace(config, lora_targets=targets)
    lora.add_adapter(model := build_skeleton(config), config)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return dataclasses.replace(config, architecture=dataclasses.replace(config.architecture, trained=trained))
