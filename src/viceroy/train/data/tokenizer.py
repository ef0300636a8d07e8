"""The user's tokenizer, in the format of Hugging Face's `tokenizers`."""

import functools
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path

from viceroy.train import hub
from viceroy.train.limits import UsageError


class Tokenizer:
    def __init__(self, name: str, end_token: str) -> None:
        import tokenizers

        path = Path(os.path.expanduser(name))
        if not os.path.isfile(path):
            path = hub.folder(name, hub.TOKENIZER) / "tokenizer.json"
        if not os.path.isfile(path):
            raise UsageError(f"{name} has no tokenizer.json; name one with --tokenizer.")
        text = json.dumps(hub.read_json(path))
        try:
            self._native = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # It raises nothing narrower.
            raise UsageError(f"{path} is not a tokenizer: {error}.") from None
        self.files = {
            other: (path.parent / other).read_bytes()
            for other in hub.TOKENIZER
            if (path.parent / other).is_file()
        } | {"tokenizer.json": text.encode()}
        self._native.no_truncation()
        self._native.no_padding()
        self._native.encode_special_tokens = True  # A document that quotes one is still text.
        self.size: int = max(self._native.get_vocab().values(), default=0) + 1

        end_token = end_token or _end_token_in(path.parent)
        if not end_token:
            raise UsageError(f"{name} does not say which token ends a document; name it with --end-token.")
        if (end := self._native.token_to_id(end_token)) is None:
            raise UsageError(f"{name} has no token {end_token!r} to end documents with.")
        self.end: int = end
        self.files.setdefault("tokenizer_config.json", json.dumps({"eos_token": end_token}).encode())
        probe = self._native.encode("a")
        self.start: list[int] = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
        """What it puts before every document."""
        self.digest = hashlib.sha256(f"{text} {end}".encode()).hexdigest()[:20]
        self.dtype = "<u2" if self.size <= 1 << 16 else "<u4"

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """On all cores, and without the GIL."""
        return [each.ids for each in self._native.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._native.decode(tokens, skip_special_tokens=False))


@functools.lru_cache(maxsize=2)
def _load(name: str, end_token: str, _version: object) -> Tokenizer:
    return Tokenizer(name, end_token)


def load(name: str, end_token: str = "") -> Tokenizer | None:
    """None stands for bytes."""
    if name in ("", "bytes"):
        return None
    files = [path for path in (Path(name), Path(name, "tokenizer.json")) if os.path.isfile(path)]
    return _load(name, end_token, tuple((path.absolute(), path.stat().st_ctime_ns) for path in files))


def _end_token_in(folder: Path) -> str:
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        if path.is_file() and (token := hub.read_json(path).get("eos_token")):
            return str(token.get("content", "") if isinstance(token, dict) else token)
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
            {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": chr(256 + ord("\n"))}
        ).encode(),
    }
