"""The user's tokenizer, in the format of Hugging Face's `tokenizers`."""

import contextlib
import functools
import hashlib
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from viceroy._base.extras import install_command
from viceroy._base.usage import UsageError
from viceroy.train import hub
from viceroy.train.config import DATA_FORMAT, Config, pin_of
from viceroy.train.data import cache, chat

_MODEL_SETTINGS = "config.json"
_OLDER_FORMS = ["vocab.json", "vocab.txt", "*.model", "tekken.json"]
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# What these classes of `transformers` assume where their settings say nothing.
_ASSUMED = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
}


class Tokenizer:
    """A Hugging Face tokenizer, with the start and end tokens and the chat template of its other files."""

    def __init__(
        self, name: str, end_token: str, split_special_tokens: bool, data_format: int, revision: str
    ) -> None:
        path = Path(os.path.expanduser(name))
        if not os.path.isfile(path):
            path = hub.folder(name, hub.TOKENIZER, revision) / "tokenizer.json"
        if not os.path.isfile(path):
            path = _converted(name, revision) / "tokenizer.json"
        self.native, text = read(path)
        self._name, self._revision = name, revision
        self.native.no_truncation()
        self.native.no_padding()

        beside = {each.relative_to(path.parent).as_posix(): each for each in _files_in(path.parent)}
        if (other := beside.pop("tokenizer.json", path)) != path and json.dumps(hub.read_json(other)) != text:
            beside = {}  # They describe that one.
        self.files = {key: each.read_bytes() for key, each in beside.items()}
        self.files["tokenizer.json"] = text.encode()
        self.settings = self._settings(beside)
        """Its `tokenizer_config.json`, with what `transformers` would take from elsewhere."""
        self.named = {key: word for key, v in self.settings.items() if (word := _named(key, v))}
        """Such as `eos_token`."""

        first_end = end_token or _end_token_in(path.parent)  # As data format 1 chooses it.
        if not (first_end or self.named.get("eos_token")) and not os.path.isfile(os.path.expanduser(name)):
            self._name_tokens_as_the_model_does()
            first_end = self.named.get("eos_token", "")
        self.end_token = (
            first_end if data_format == 1 else end_token or self.named.get("eos_token", first_end)
        )
        if not self.end_token:
            raise UsageError(f"{name} does not say which token ends a document; name it with --end-token.")
        if data_format > 1:
            self._add_tokens(beside)
        if (end := self.native.token_to_id(self.end_token)) is None:
            raise UsageError(f"{name} has no token {self.end_token!r} to end documents with.")
        self.end: int = end
        self.files.setdefault("tokenizer_config.json", json.dumps({"eos_token": self.end_token}).encode())
        self.size: int = max(self.native.get_vocab().values(), default=0) + 1
        self.splits = (
            split_special_tokens or data_format == 1 or bool(self.settings.get("split_special_tokens"))
        )
        self.native.encode_special_tokens = self.splits
        probe = self.native.encode("a")
        self.start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        """What it puts before every document."""
        self.digests = [_hash(f"{text} {each}") for each in (self.native.token_to_id(first_end), end)]
        """In data format 1, and in this one."""
        self.digest = self.digests[-1]
        self.templates_digest = _hash(repr(sorted(self.templates.items())))
        added = sorted(self.native.get_added_tokens_decoder().items())
        self.added_digest = _hash(
            repr([(n, each.content, *(getattr(each, key) for key in _OPTIONS)) for n, each in added])
        )
        """Of its added tokens, whichever file declares them."""
        decisive = [self.digest, self.splits, self.settings, self.files.get(hub.CHAT_TEMPLATE)]
        self.recipe = _hash(repr(decisive + [self.templates_digest, self.added_digest] * (data_format > 2)))
        """Of all that decides a document's tokens. Before format 3, it lacks `added_tokens.json`."""
        self.dtype = "<u2" if self.size <= 1 << 16 else "<u4"

    def _settings(self, beside: dict[str, Path]) -> dict[str, Any]:
        settings, named = (
            hub.read_json(beside[name]) if name in beside else {}
            for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        assumed = _ASSUMED.get(str(settings.get("tokenizer_class")).removesuffix("Fast"), {})
        assumed = {key: word for key, word in assumed.items() if self.token_id(word) is not None}
        return assumed | (named | settings if "added_tokens_decoder" in settings else settings | named)

    def _name_tokens_as_the_model_does(self) -> None:
        """GPT-2's tokenizer, for one, names no token, and only the model's settings have their numbers."""
        if not (path := hub.folder(self._name, [_MODEL_SETTINGS], self._revision) / _MODEL_SETTINGS).exists():
            return
        theirs = hub.read_json(path)
        for key in ("bos_token", "eos_token"):
            number = value[0] if isinstance(value := theirs.get(f"{key}_id"), list) and value else value
            if isinstance(number, int) and 0 <= number < 1 << 32 and (word := self.token(number)):
                self.settings[key] = self.named.setdefault(key, word)
        # A copy of its files, as in a prepared folder, must serve without the model's.
        self.files["tokenizer_config.json"] = json.dumps(self.settings).encode()

    def _add_tokens(self, beside: dict[str, Path]) -> None:
        """Those that only its other files declare."""
        from tokenizers import AddedToken

        try:
            listed = (self.settings.get(key) or [] for key in _LISTS)
            extra = [word for each in listed for word in (each.values() if isinstance(each, dict) else each)]
            special = [*self.named.values(), *map(_content, extra)]
            declared = {int(n): each for n, each in self.settings.get("added_tokens_decoder", {}).items()}
            if not declared and "added_tokens.json" in beside:
                for word, n in hub.read_json(beside["added_tokens.json"]).items():
                    if self.token_id(word) is None:
                        declared[n] = {"content": word, "special": word in special}
            tokens = [
                AddedToken(each["content"], **{key: each[key] for key in _OPTIONS if key in each})
                for _, each in sorted(declared.items())
            ]
            self.native.add_tokens(tokens)
            known = {each.content for each in self.native.get_added_tokens_decoder().values()}
            self.native.add_special_tokens([word for word in special if word not in known])
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise UsageError(
                f"The added tokens in the settings of {self._name} are damaged: {error}."
            ) from None

    def token_id(self, token: str) -> int | None:
        """The token's number. None if it is not in the vocabulary."""
        found: int | None = self.native.token_to_id(token)
        return found

    def token(self, number: int) -> str | None:
        """The token with that number. None if there is none."""
        found: str | None = self.native.id_to_token(number)
        return found

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text. It uses all cores, and releases the GIL."""
        return [each.ids for each in self.native.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of these tokens, special ones included."""
        return str(self.native.decode(tokens, skip_special_tokens=False))

    @functools.cached_property
    def special(self) -> dict[int, Any]:
        """Its special tokens, as the library's objects, by number."""
        return {n: each for n, each in sorted(self.native.get_added_tokens_decoder().items()) if each.special}

    @functools.cached_property
    def templates(self) -> dict[str, str]:
        """The sources of its chat templates, by name. Empty unless one is the default."""
        try:
            sources = {
                "default" if name == hub.CHAT_TEMPLATE else Path(name).stem: content.decode("utf-8-sig")
                for name, content in self.files.items()
                if name.endswith(".jinja")
            }
            given = self.settings.get("chat_template") or []
            listed = (
                {"default": given} if isinstance(given, str) else {t["name"]: t["template"] for t in given}
            )
        except (UnicodeError, TypeError, KeyError) as error:
            raise UsageError(f"The chat template of {self._name} is damaged: {error}.") from None
        return found if "default" in (found := sources or listed) else {}


def plain_template_of(words: Tokenizer | None) -> str:
    """The chat template that serves if it has none. None stands for bytes."""
    if not words:
        return chat.plain_template("", "")
    return chat.plain_template("".join(words.token(number) or "" for number in words.start), words.end_token)


def chat_template_of(words: Tokenizer | None) -> chat.ChatTemplate:
    """Its own template, or else the plain one."""
    plain = {"default": plain_template_of(words)}
    if not words:
        return chat.ChatTemplate(plain, {}, [], "")
    special = [token.content for token in words.special.values()]
    return chat.ChatTemplate(words.templates or plain, words.named, special, words.end_token)


def stops_of(words: Tokenizer | None, has_conversations: bool) -> list[int]:
    """The tokens that end a document and, with conversations, an answer."""
    if not words:
        return []
    of_turn = words.token_id(chat_template_of(words).end_of_turn()) if has_conversations else None
    return [words.end] if of_turn in (None, words.end) else [words.end, of_turn]


def _converted(name: str, revision: str) -> Path:
    """A folder with the `tokenizer.json` that `transformers` makes from a tokenizer in an older form."""
    source = hub.folder(name, patterns := [*hub.TOKENIZER, *_OLDER_FORMS, _MODEL_SETTINGS], revision)
    if not any(path for pattern in _OLDER_FORMS for path in source.glob(pattern)):
        raise UsageError(f"{name} has no tokenizer.json; name a tokenizer with --tokenizer.")
    paths = sorted({path for pattern in patterns for path in source.glob(pattern) if path.is_file()})
    contents = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in paths]
    target = cache.folder() / f"tokenizer-{cache.hash_of(contents)}"
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch, "draft")
            try:
                from transformers import AutoTokenizer

                AutoTokenizer.from_pretrained(source, trust_remote_code=False).save_pretrained(draft)
                if not (draft / "tokenizer.json").exists():
                    raise ValueError("it is written in Python, and `tokenizers` cannot run it")
            except Exception as error:  # They come from several libraries.
                cause = " ".join(str(error).split())[:300].rstrip(".")
                if isinstance(error, ModuleNotFoundError) and error.name == "transformers":
                    cause = f"install it with {install_command('models')}"
                raise UsageError(
                    f"{name} has no tokenizer.json, and `transformers` made none: {cause}."
                ) from None
            with contextlib.suppress(OSError):  # Another process was quicker.
                draft.rename(target)
    return target


def read(path: Path) -> tuple[Any, str]:
    """A `tokenizer.json` as the library's object, and as text."""
    import tokenizers

    text = json.dumps(hub.read_json(path))
    try:
        return tokenizers.Tokenizer.from_str(text), text
    except Exception as error:  # It raises nothing narrower.
        raise UsageError(f"{path} is not a tokenizer: {error}.") from None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def _files_in(folder: Path) -> list[Path]:
    return [path for pattern in hub.TOKENIZER for path in folder.glob(pattern) if path.is_file()]


def _content(token: object) -> str:
    return str(token.get("content", "") if isinstance(token, dict) else token)


def _named(key: str, value: object) -> str:
    return _content(value) if key.endswith("_token") and isinstance(value, str | dict) else ""


@functools.lru_cache(maxsize=2)
def _load(
    name: str, end_token: str, split: bool, data_format: int, revision: str, _version: object
) -> Tokenizer:
    return Tokenizer(name, end_token, split, data_format, revision)


def load(
    name: str,
    end_token: str = "",
    split_special_tokens: bool = False,
    data_format: int = DATA_FORMAT,
    pins: Sequence[str] = (),
) -> Tokenizer | None:
    """The tokenizer with that name or path. None stands for bytes."""
    if name in ("", "bytes"):
        if end_token:
            raise UsageError("--end-token needs --tokenizer; documents of bytes end in a newline.")
        return None
    path = Path(os.path.expanduser(name))
    files = [path, *_files_in(path.parent)] if os.path.isfile(path) else []
    files = _files_in(path) if os.path.isdir(path) else files
    version = tuple((each.absolute(), each.stat().st_ctime_ns) for each in files)
    return _load(
        name, end_token, split_special_tokens, data_format, pin_of(pins, f"tokenizer {name}"), version
    )


def new_pins(config: Config) -> list[str]:
    """For a new run: the tokenizer's commit, if it is from the hub."""
    name = config.tokenizer
    if os.path.exists(os.path.expanduser(name)) or not hub.could_be(name):
        return []
    of_model = config.revision if name == config.model else ""
    return [f"tokenizer {name}={of_model or hub.folder(name, hub.TOKENIZER).name}"]


def of(config: Config) -> Tokenizer | None:
    """The run's tokenizer. None stands for bytes."""
    return load(
        config.tokenizer, config.end_token, config.split_special_tokens, config.data_format, config.pins
    )


def _end_token_in(folder: Path) -> str:
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if path.is_file() and (token := hub.read_json(path).get("eos_token")):
            return _content(token)
    return ""


def files_for_bytes() -> dict[str, bytes]:
    """A tokenizer of bytes, for `transformers`. Its format writes the unprintable ones as other letters."""
    import tokenizers

    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = iter(range(256, 512))
    letters = {chr(byte if byte in printable else next(others)): byte for byte in range(256)}
    native = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    native.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    native.decoder = tokenizers.decoders.ByteLevel()
    return {
        "tokenizer.json": native.to_str().encode(),
        "tokenizer_config.json": json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "eos_token": chr(256 + ord("\n")),
                "split_special_tokens": True,  # In a text, that letter is itself and no newline.
                "model_input_names": ["input_ids", "attention_mask"],
            }
        ).encode(),
    }
