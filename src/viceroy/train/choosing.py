"""From `--model` to the settings that describe the model, and the defaults that suit it."""

import dataclasses
import importlib.util
import math
from typing import Any

from viceroy._base.extras import install_command
from viceroy._base.text import without_warnings
from viceroy._base.usage import UsageError
from viceroy.settings.parsing import checked
from viceroy.settings.schema import declarations
from viceroy.train import hub
from viceroy.train.config import (
    ADAPTED,
    PRESETS,
    PRETRAINED,
    UNTRAINED,
    Architecture,
    Config,
    Preset,
    Shape,
)

SHARD_GB = 5.0


def require(extra: str, what: str, *modules: str) -> None:
    """Raises UsageError, with the command that installs the extra, if one of its modules is missing."""
    for module in modules:
        try:
            found = importlib.util.find_spec(module) is not None
        except ValueError:  # It is loaded, but has no spec.
            found = True
        if not found:
            raise UsageError(f"{what} needs {module}; install it with: {install_command(extra)}")


def is_described(given: dict[str, Any]) -> bool:
    """Whether the settings say all about the model, as a run's log does. Then the source is not read."""
    return (
        "config" in given.get("architecture", {})
        or given.get("shape", {}).keys() == declarations(Shape).keys()
    )


def choose_model(given: dict[str, Any]) -> Preset:
    """Fills in the model, its shape or architecture, and its tokenizer."""
    from viceroy.train.data import manifests  # Late, since NumPy would slow down --help.

    model, shape = given.get("model", Config.model), given.setdefault("shape", {})
    if preset := PRESETS.get(model.strip().lower()):
        given["model"] = model.strip().lower()
        if "heads" in shape:
            shape.setdefault("kv_heads", math.gcd(shape["heads"], preset.shape.kv_heads))
    elif is_described(given):
        preset = PRETRAINED
        given.setdefault("tokenizer", model)
    elif hub.could_be(model):
        preset = _read_model(model, given)
    else:
        raise UsageError(
            f"--model must be {', '.join(PRESETS)}, a folder or a Hugging Face name, not {model!r}."
        )
    if "tokenizer" not in given:
        given.update(manifests.tokenizer_of(given.get("data", ())) | given)

    if table := given.pop("architecture", None):
        if given["model"] in PRESETS or "config" not in table or given["shape"]:
            raise UsageError("[architecture] is read from the model, and cannot be set. Nor can its [shape].")
        require("models", model, "transformers", *["peft"] * bool(given.get("lora")))
        given["architecture"] = Architecture(**table)
        if table.get("remote") and not given.get("trust_remote_code"):
            raise UsageError(
                f"{model} comes with code of its own. If you trust it, give --trust-remote-code."
            )
    _check_vocabulary(given, preset)
    given["shape"] = dataclasses.replace(preset.shape, **given["shape"])
    return preset


def _read_model(model: str, given: dict[str, Any]) -> Preset:
    """Our own Llama takes the models that it can, since it is faster and can be split further."""
    if given["shape"] or "architecture" in given:
        raise UsageError(f"[shape] cannot be set for {model}, whose config.json gives it a shape of its own.")
    trusted = given.get("trust_remote_code", False)
    hub.check_trainable(model)
    if not given.get("lora") and (shape := hub.shape_settings(model, trusted)):
        given["shape"] = sizes = checked(shape, Shape, f"{model}: ")
        dtype, has_weights = hub.stored_type(model), True
    else:
        require("models", model, "transformers", *["peft"] * bool(given.get("lora")))
        with without_warnings():  # It imports torchao, which logs each kernel that this torch cannot load.
            from viceroy.train.models.examine import examine  # Late, since it imports torch.

        architecture, dtype = examine(model, trusted)
        given["architecture"] = sizes = dataclasses.asdict(architecture)
        has_weights, context = bool(architecture.files), architecture.context
        if given.get("seq_len", 0) > context > 0 and not architecture.extends:
            raise UsageError(f"{model} takes {context:,} tokens at most, so --seq-len cannot be higher.")
        given.setdefault("pack", architecture.packs)
    preset = ADAPTED if given.get("lora") else PRETRAINED if has_weights else UNTRAINED
    given.setdefault("seq_len", min(preset.seq_len, sizes["context"] or preset.seq_len))
    given["export"] = {"dtype": dtype, "shard_gb": SHARD_GB} | given.get("export", {})
    if has_weights or hub.has_tokenizer(model):
        given.setdefault("tokenizer", model)
    return preset


def _check_vocabulary(given: dict[str, Any], preset: Preset) -> None:
    """A preset's vocabulary grows to hold the tokenizer's."""
    from viceroy.train.data import tokenizer

    names = "tokenizer", "end_token", "split_special_tokens", "data_format", "pins"
    words = tokenizer.load(*(given.get(name, getattr(Config, name)) for name in names))
    needed = words.size if words else 256
    if "architecture" in given:
        size = given["architecture"].vocab_size
    else:
        size = given["shape"].setdefault("vocab_size", max(preset.shape.vocab_size, -(-needed // 64) * 64))
    if size < needed and (words or "architecture" in given):
        raise UsageError(
            f"{given.get('tokenizer', 'bytes')} has {needed:,} tokens, and the model only {size:,}."
        )
