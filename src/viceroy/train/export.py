"""What `transformers` needs beside the final weights: the model's settings and its tokenizer."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.runlog.events import Json
from viceroy.train import hub
from viceroy.train.config import Config
from viceroy.train.data import Corpus, tokenizer
from viceroy.train.data.tokenizer import Tokenizer

_CONFIG, _GENERATION = hub.DESCRIPTIONS
_SPECIAL = "bos_token_id", "eos_token_id", "pad_token_id"
# These describe the source's own files, or would contradict `hub.description`.
_STALE = {
    "_name_or_path", "auto_map", "dtype", "original_max_position_embeddings", "rope_parameters",
    "tokenizer_class", "transformers_version", "transformers_weights",
}  # fmt: skip
_STALE_IN_ANY = {"_name_or_path", "transformers_weights"}
_TYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_STALE_IN_TOKENIZER = {
    "auto_map",
    "backend",
    "is_local",
    "local_files_only",
    "name_or_path",
    "tokenizer_file",
}


def plan(config: Config, corpus: Corpus, start: Json) -> Json:
    """What `describe` needs of the data and the source, which may be gone when the run ends. It is logged.

    `start` is the start that this one resumes, if there is one.
    """
    fields: Json = {"byte_tokens": all(stream.of_bytes for stream in corpus.streams)}
    if corpus.has_conversations:
        fields["conversations"] = True
    if "model_settings" in start:
        fields["model_settings"] = start["model_settings"]
    elif config.pretrained:
        # A log from before this field may have outlived its source.
        with contextlib.suppress(*[UsageError] * bool(start)):
            fields["model_settings"] = _source_settings(config)
    return fields


def _source_settings(config: Config) -> dict[str, dict[str, Any]]:
    folder = hub.folder(config.model, hub.DESCRIPTIONS + hub.TOKENIZER, config.revision)
    words = tokenizer.of(config)
    files = {name: hub.read_json(folder / name) for name in hub.DESCRIPTIONS if (folder / name).exists()}
    if config.uses_transformers:
        files[_CONFIG] = json.loads(config.architecture.config)
    if config.tokenizer == config.model or not (folder / "tokenizer.json").exists():
        return files
    theirs = tokenizer.read(folder / "tokenizer.json")[0]

    def still_holds(key: str, value: object) -> bool:
        """Another tokenizer may mean something else by a token's number."""
        if not key.endswith(("_token_id", "_tokens", "_ids")) or key.endswith("_new_tokens"):
            return True
        return bool(words and all(words.token(n) == theirs.id_to_token(n) for n in _numbers(value)))

    return {name: {k: v for k, v in each.items() if still_holds(k, v)} for name, each in files.items()}


def _numbers(value: object) -> list[int]:
    if isinstance(value, list):
        return [number for each in value for number in _numbers(each)]
    return [value] if isinstance(value, int) and value >= 0 else []


def _with_type(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Version 5 of `transformers` reads `dtype` and version 4 `torch_dtype`, in a model's parts too."""
    parts = {key: _with_type(each, name) for key, each in settings.items() if isinstance(each, dict)}
    return settings | parts | dict.fromkeys(settings.keys() & {"dtype", "torch_dtype"}, name)


def _model_settings(config: Config, source: Json, words: Tokenizer | None) -> dict[str, dict[str, Any]]:
    stale = _STALE_IN_ANY if config.uses_transformers else _STALE
    if config.uses_transformers and not config.architecture.remote:
        stale = stale | {"auto_map"}  # The export has no code.
    known = {_CONFIG: json.loads(config.architecture.config)} if config.uses_transformers else {}
    settings = {
        name: {k: v for k, v in each.items() if k not in stale} for name, each in (known | source).items()
    }
    if not config.uses_transformers:
        ours = {"bos_token_id": words.start[0] if words and words.start else None, "eos_token_id": None}
        if words and (padding := words.named.get("pad_token")) and not source:
            ours["pad_token_id"] = words.token_id(padding)
        settings[_CONFIG] = ours | settings.get(_CONFIG, {}) | hub.description(config.shape, config.seq_len)
    name = _TYPE_NAMES[config.export.dtype]
    settings[_CONFIG] = _with_type(settings[_CONFIG] | {"torch_dtype": name}, name)
    return settings


def describe(
    config: Config, planned: Json, folder: Path, from_trainer: Mapping[str, bytes] | None = None
) -> Callable[[list[int]], str]:
    """Writes the files, with those that `Model.descriptions` gave. Returns how to read the model's tokens."""
    words = tokenizer.of(config)
    settings = _model_settings(config, planned.get("model_settings", {}), words)
    stopping = list(settings.values())
    if config.uses_transformers:  # Some models' settings take only one stop token.
        special = {key: value for key, value in settings[_CONFIG].items() if key in _SPECIAL}
        stopping = [settings.setdefault(_GENERATION, special)]
    if hub.ADAPTER in (from_trainer or ()):  # With a `config.json`, the folder would pass for the base model.
        del settings[_CONFIG]
    has_conversations = planned.get("conversations", False)
    for each in stopping:
        for end in tokenizer.stops_of(words, has_conversations):  # The model has learnt to stop with these.
            if end not in (stops := _numbers(each.get("eos_token_id"))):
                each["eos_token_id"] = [*stops, end] if stops else end

    files = {name: json.dumps(each, indent=2).encode() for name, each in settings.items()}
    files |= from_trainer or {}
    if words:
        files |= words.files | {"tokenizer_config.json": json.dumps(_portable(words), indent=2).encode()}
    elif planned["byte_tokens"]:
        files |= tokenizer.files_for_bytes()
    if has_conversations and not (words and words.templates):
        files[hub.CHAT_TEMPLATE] = tokenizer.plain_template_of(words).encode()
    for pattern in hub.DESCRIPTIONS + hub.TOKENIZER:  # An earlier end of this run may have left them.
        for path in folder.glob(pattern):
            if path.relative_to(folder).as_posix() not in files:
                path.unlink()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    if words:
        return words.decode
    if not planned["byte_tokens"]:
        return str
    return lambda tokens: bytes(tokens).decode(errors="replace") if max(tokens) < 256 else str(tokens)


def _portable(words: Tokenizer) -> dict[str, Any]:
    """Settings with which `transformers` 4 and 5 both use `tokenizer.json` as it is, as training did."""
    settings = {key: value for key, value in words.settings.items() if key not in _STALE_IN_TOKENIZER}
    if str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
        settings.setdefault("padding_side", "left")
    # Version 4 lacks 5's own class, and each version rebuilds a model's class in its own way.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings |= {"eos_token": words.end_token} | words.named
    if isinstance(settings.get("extra_special_tokens"), list):  # Version 4 fails on a list there.
        extra = [*(settings.get("additional_special_tokens") or []), *settings.pop("extra_special_tokens")]
        settings["additional_special_tokens"] = extra
    # Version 4 would overwrite the pre-tokenizer's own value, and give `generate` token types.
    splitter = json.loads(words.files["tokenizer.json"]).get("pre_tokenizer") or {}
    settings["add_prefix_space"] = splitter.get("add_prefix_space", False)
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    return settings
