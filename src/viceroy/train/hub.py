"""Hugging Face's folders: finding one by name, and its description of a Llama."""

import json
import os
import re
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

_ADAPTER = "adapter_config.json"
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]  # In the order that `transformers` prefers.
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


def could_be(name: str) -> bool:
    """Whether the name is a folder, or has the form of a name on Hugging Face's hub."""
    return os.path.isdir(os.path.expanduser(name)) or bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def folder(name: str, patterns: list[str]) -> Path:
    """A folder of the user's, or else the hub's, with those of its files that match."""
    if os.path.isdir(path := os.path.expanduser(name)):
        return Path(path)
    if not could_be(name):
        raise UsageError(f"{name} is neither a folder nor a name on Hugging Face's hub, such as owner/model.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # They come from several libraries.
        cause = str(error).strip().partition("\n")[0].partition(" (Request ID")[0].rstrip(".")
        raise UsageError(f"{name} is no folder here, and the hub did not give it: {cause}.") from None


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


def shape_settings(name: str) -> dict[str, Any]:
    """The model's `[shape]` table. What it leaves out has the defaults of `transformers`."""
    path = folder(name, [*DESCRIPTIONS, _ADAPTER]) / "config.json"
    if path.with_name(_ADAPTER).exists():
        raise UsageError(
            f"{name} holds a PEFT adapter; save the model after `merge_and_unload()` and give that."
        )
    theirs = {key: value for key, value in read_json(path).items() if value is not None}
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise UsageError(f"{path}: the rotary settings must be an object.")
    context, fraction = _ROPE["rope_context"], "partial_rotary_factor"
    rope = {context: theirs.get("max_position_embeddings", 2048), fraction: theirs.get(fraction, 1)} | rope
    rope[context] = theirs.get(context, rope[context])
    scaling = str(rope.get("rope_type", rope.get("type", "default")))
    checks: list[tuple[str, object, list[object]]] = [
        ("model_type", theirs.get("model_type"), ["llama"]),
        ("hidden_act", theirs.get("hidden_act", "silu"), ["silu", "swish"]),
        ("rope_type", scaling, ["default", "linear", "llama3"]),
        (fraction, rope[fraction], [None, 1]),
        ("attention_dropout", theirs.get("attention_dropout", 0), [0]),
        ("quantization_config", theirs.get("quantization_config"), [None]),
    ]
    for what, value, known in checks:
        if value not in known:
            raise UsageError(f"{name} has the {what} {value!r}; Viceroy's Llama has {known[-1]!r}.")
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
    """The `config.json` of fp32 weights of this shape."""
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
        "torch_dtype": "float32",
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


def _weight_paths(name: str) -> list[Path]:
    chosen = read_json(folder(name, DESCRIPTIONS) / "config.json").get("transformers_weights")
    names = [str(chosen)] if chosen else _WEIGHTS
    place = folder(name, names)
    path = next((place / each for each in names if (place / each).is_file()), place / names[0])
    if path.suffix != ".json":
        return [path]
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict):
        raise UsageError(f"{path} lacks 'weight_map'.")
    names = sorted(set(map(str, shards.values())))
    place = folder(name, names)
    return [place / each for each in names]


def _stored(name: str) -> dict[str, _Stored]:
    """Where each parameter is stored. Only the files' headers are read."""
    from safetensors import SafetensorError, safe_open

    stored = {}
    check_utf8("--model", name)
    for path in _weight_paths(name):
        try:
            with safe_open(path, "numpy") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict.
                    tensor = file.get_slice(key)
                    # A model that was saved without its output layer has no prefix.
                    ours = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"
                    stored[ours] = _Stored(path, key, tensor.get_shape(), tensor.get_dtype())
        except FileNotFoundError:
            raise UsageError(f"{name} has no {path.name}; only safetensors weights can be loaded.") from None
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {path}: {error}.") from None
    return stored


def weight_files(name: str, shape: Shape) -> dict[str, tuple[Path, str]]:
    """The file that holds each parameter, and its name there."""
    sizes, stored = _sizes(shape), _stored(name)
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
