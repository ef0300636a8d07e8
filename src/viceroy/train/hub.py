"""Hugging Face's folders: finding one by name, its files of weights, and its description of a Llama."""

import functools
import json
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from viceroy._base.text import check_utf8
from viceroy._base.usage import UsageError
from viceroy.train.config import Shape

DESCRIPTIONS = ["config.json", "generation_config.json"]
CHAT_TEMPLATE = "chat_template.jinja"
TOKENIZER = [
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", CHAT_TEMPLATE,
    "additional_chat_templates/*.jinja", "tokenizer.model", "vocab.json", "merges.txt",
]  # fmt: skip

ADAPTER = "adapter_config.json"
# In the order that `transformers` prefers.
_WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
]
# A folder with such a file has weights, so it must not be taken for a config that wants random ones.
_OTHER_WEIGHTS = r".*\.(safetensors|bin|pth?|ckpt|gguf|h5|msgpack|onnx|npz|distcp|index\.json)"
_TYPES = {"BF16": "bf16", "F16": "fp16"}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

_SAME = {
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "vocab_size": "vocab_size",
}
_OPTIONAL = {
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "norm_eps": "rms_norm_eps",
    "context": "max_position_embeddings",
    "tied": "tie_word_embeddings",
    "attention_bias": "attention_bias",
    "mlp_bias": "mlp_bias",
}
_ROPE = {
    "rope_factor": "factor",
    "rope_context": "original_max_position_embeddings",
    "rope_low": "low_freq_factor",
    "rope_high": "high_freq_factor",
}


def is_folder(name: str) -> bool:
    """Whether it names a folder of the user's."""
    return os.path.isdir(os.path.expanduser(name))


def could_be(name: str) -> bool:
    """Whether the name is a folder, or has the form of a name on Hugging Face's hub."""
    return is_folder(name) or bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def _from_hub(name: str, function: str, *arguments: str, **options: Any) -> Path:
    if not could_be(name):
        raise UsageError(f"{name} is neither a folder nor a name on Hugging Face's hub, such as owner/model.")
    import huggingface_hub

    try:
        return Path(getattr(huggingface_hub, function)(name, *arguments, **options))
    except Exception as error:  # They come from several libraries.
        cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        raise UsageError(f"{name} is no folder here, and the hub did not give it: {cause}.") from None


def _unseen_progress_bar() -> type:
    from tqdm.auto import tqdm

    return type("Unseen", (tqdm,), {"__init__": functools.partialmethod(tqdm.__init__, disable=True)})


def folder(name: str, patterns: list[str], revision: str = "") -> Path:
    """A folder of the user's, or else the hub's, with those of its files that match."""
    if is_folder(name):
        return Path(os.path.expanduser(name))
    options: dict[str, Any] = {"allow_patterns": patterns, "revision": revision or None}
    if not any(each.endswith((".safetensors", ".bin")) for each in patterns):  # Only those take long.
        options["tqdm_class"] = _unseen_progress_bar()
    return _from_hub(name, "snapshot_download", **options)


def file(name: str, path: str, revision: str) -> Path:
    """One file of a model. If the cache has it for that commit, the hub is not asked.

    With no `revision` the name is a folder's, even on a host that lacks it, and never one on the hub.
    """
    if not revision:
        return Path(os.path.expanduser(name), path)
    return _from_hub(name, "hf_hub_download", path, revision=revision)


def revision_of(name: str) -> str:
    """The model's newest commit on the hub. It is empty for a folder."""
    return "" if is_folder(name) else folder(name, DESCRIPTIONS).name


def has_tokenizer(name: str) -> bool:
    """Whether the folder has any of a tokenizer's files."""
    place = folder(name, TOKENIZER)
    return any(any(place.glob(pattern)) for pattern in TOKENIZER)


def in_any_layer(name: str) -> str:
    """A tensor's name, with a star for each number in it."""
    return re.sub(r"\b\d+\b", "*", name)


def adapter_name(name: str) -> str:
    """The name under which PEFT stores one of an adapter's weights."""
    return f"base_model.model.{name.removeprefix('base_model.model.').replace('.default.', '.')}"


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Raises UsageError, with the cause, if there is none."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object.")
    return content


def check_trainable(name: str) -> None:
    """Raises UsageError if the folder holds an adapter, or quantised weights."""
    check_utf8("--model", name)
    path = folder(name, [*DESCRIPTIONS, ADAPTER]) / "config.json"
    if path.with_name(ADAPTER).exists():
        raise UsageError(
            f"{name} holds a PEFT adapter; give the model that --merge or `merge_and_unload()` makes of it."
        )
    if read_json(path).get("quantization_config"):
        raise UsageError(f"{name} is quantised, so it cannot be trained; give the original model.")


def shape_settings(name: str, trust_remote_code: bool = False) -> dict[str, Any]:
    """The model's `[shape]` table, or nothing if our own Llama cannot be that model.

    What `config.json` leaves out has the defaults of `transformers`.
    """
    path = folder(name, DESCRIPTIONS) / "config.json"
    theirs = {key: value for key, value in read_json(path).items() if value is not None}
    if theirs.get("model_type") != "llama" or (trust_remote_code and "auto_map" in theirs):
        return {}
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UsageError(f"{path}: the rotary settings must be an object.")
    context, fraction = _ROPE["rope_context"], "partial_rotary_factor"
    rope = {context: theirs.get("max_position_embeddings", 2048), fraction: theirs.get(fraction, 1)} | rope
    rope[context] = theirs.get(context, rope[context])
    scaling = str(rope.get("rope_type", rope.get("type", "default")))
    if (
        theirs.get("hidden_act", "silu") not in ("silu", "swish")
        or scaling not in ("default", "linear", "llama3")
        or rope[fraction] not in (None, 1)
        or theirs.get("attention_dropout")
        or not theirs.get("is_causal", True)
        or {each.suffix for each in weight_paths(name)} != {".safetensors"}
    ):
        return {}
    wanted = list(_ROPE.items())[: {"default": 0, "linear": 1, "llama3": 4}[scaling]]
    try:
        settings = {ours: theirs[key] for ours, key in _SAME.items()}
        settings |= {ours: rope[key] for ours, key in wanted}
    except KeyError as error:
        raise UsageError(f"{path} lacks {error}.") from None
    settings |= {"kv_heads": settings["heads"], "norm_eps": 1e-6, "context": 2048}
    settings["rope_theta"] = rope.get("rope_theta", theirs.get("rope_theta", 10_000.0))
    settings |= {ours: theirs[key] for ours, key in _OPTIONAL.items() if key in theirs}
    return settings | ({"tied": False} if settings.get("tied") is True and _has_own_head(name) else {})


def _has_own_head(name: str) -> bool:
    """Whether the stored output layer differs from the embedding.

    Then `transformers` does not tie them, whatever `config.json` says.
    """
    from safetensors import safe_open

    stored = _stored(name)
    if not stored.keys() >= {_EMBEDDING, _HEAD}:
        return False
    matrices = []
    for each in (stored[_EMBEDDING], stored[_HEAD]):
        with safe_open(each.path, "pt") as file:
            matrices.append(file.get_tensor(each.key))
    return not matrices[0].equal(matrices[1].to(matrices[0].dtype))


def description(shape: Shape, seq_len: int) -> dict[str, Any]:
    """The `config.json` of a Llama of this shape, but for the type of its weights."""
    theirs = {key: getattr(shape, ours) for ours, key in (_SAME | _OPTIONAL).items()}
    scaling = {"rope_type": "llama3"} | {key: getattr(shape, ours) for ours, key in _ROPE.items()}
    if not shape.rope_context:
        scaling = {"rope_type": "linear", "factor": shape.rope_factor}
    return theirs | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "head_dim": shape.head_dim,
        "max_position_embeddings": max(shape.context, seq_len),
        "rope_theta": shape.rope_theta,
        "rope_scaling": scaling if shape.rope_factor != 1 else None,
    }


def _sizes(shape: Shape) -> dict[str, list[int]]:
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    linears = {
        "self_attn.q_proj": [queries, shape.dim],
        "self_attn.k_proj": [keys, shape.dim],
        "self_attn.v_proj": [keys, shape.dim],
        "self_attn.o_proj": [shape.dim, queries],
        "mlp.gate_proj": [shape.hidden_dim, shape.dim],
        "mlp.up_proj": [shape.hidden_dim, shape.dim],
        "mlp.down_proj": [shape.dim, shape.hidden_dim],
    }
    layer = {"input_layernorm.weight": [shape.dim], "post_attention_layernorm.weight": [shape.dim]}
    for name, size in linears.items():
        layer[f"{name}.weight"] = size
        if shape.mlp_bias if name.startswith("mlp") else shape.attention_bias:
            layer[f"{name}.bias"] = size[:1]
    sizes = {f"model.layers.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()}
    sizes |= {"model.embed_tokens.weight": [shape.vocab_size, shape.dim], "model.norm.weight": [shape.dim]}
    return sizes if shape.tied else sizes | {"lm_head.weight": [shape.vocab_size, shape.dim]}


class _Stored(NamedTuple):
    path: Path
    key: str
    size: list[int]
    dtype: str


def weight_paths(name: str, revision: str = "") -> list[Path]:
    """The files that hold the model's weights. There are none in a folder that has only settings."""
    check_utf8("--model", name)
    place = folder(name, DESCRIPTIONS, revision)
    chosen = read_json(place / "config.json").get("transformers_weights")
    names = [str(chosen)] if chosen else _WEIGHTS
    # One at a time, since the hub may have the same weights in both formats.
    candidates = (folder(name, [each], revision) / each for each in names)
    if not (path := next(filter(os.path.lexists, candidates), None)):
        others = [each for each in place.rglob("*") if re.fullmatch(_OTHER_WEIGHTS, each.name)]
        if is_folder(name) and not chosen and not others:
            return []
        found = f", only {min(others).relative_to(place)}" if others else ""
        raise UsageError(f"{name} has no {' or '.join(names[::2])}{found}.")
    if path.suffix != ".json":
        return [path]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise UsageError(f"{path} lacks 'weight_map'.")
    names = sorted(set(map(str, shards.values())))
    place = folder(name, names, revision)
    return [place / each for each in names]


def _stored(name: str, revision: str = "") -> dict[str, _Stored]:
    """Where each parameter is stored. Only the files' headers are read."""
    from safetensors import SafetensorError, safe_open

    stored = {}
    for path in weight_paths(name, revision):
        try:
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict.
                    tensor = file.get_slice(key)
                    # A model that was saved without its output layer has no prefix.
                    ours = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                    stored[ours] = _Stored(path, key, tensor.get_shape(), tensor.get_dtype())
        except FileNotFoundError:
            raise UsageError(f"{name} has no {path.name}.") from None
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {path}: {error}.") from None
    return stored


def stored_type(name: str) -> str:
    """The type in which most of a Llama's weights are stored."""
    sizes = Counter[str]()
    for each in _stored(name).values():
        sizes[each.dtype] += math.prod(each.size)
    return _TYPES.get(max(sizes, key=sizes.__getitem__, default=""), "fp32")


def weight_files(name: str, shape: Shape, revision: str = "") -> dict[str, tuple[Path, str]]:
    """The file that holds each parameter, and its name there."""
    sizes, stored = _sizes(shape), _stored(name, revision)
    if shape.tied and _HEAD in stored:
        stored.setdefault(_EMBEDDING, stored[_HEAD])
    if missing := sorted(sizes.keys() - stored.keys()):
        raise UsageError(f"The weights of {name} lack {missing[0]}.")
    for key, size in sizes.items():
        if (each := stored[key]).size != size:
            raise UsageError(f"{each.path}: {key} is {each.size}, and config.json makes it {size}.")
        if each.dtype not in ("F64", "F32", "F16", "BF16"):
            raise UsageError(f"{each.path}: {key} is quantised to {each.dtype}; give the original model.")
    return {key: (stored[key].path, stored[key].key) for key in sizes}
