"""The file that describes a folder from `viceroy prepare`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.train import hub
from viceroy.train.config import DATA_FORMAT
from viceroy.train.data.sources import Source
from viceroy.train.data.tokenizer import Tokenizer

NAME = "viceroy-tokens.json"


def is_in(folder: Path) -> bool:
    """Whether `viceroy prepare` has made this folder."""
    return os.path.isfile(folder / NAME)


def read(folder: Path) -> dict[str, Any]:
    """The folder's manifest. Raises UsageError if it is damaged or too new."""
    manifest = hub.read_json(folder / NAME)
    counts = manifest.get("parts"), manifest.get("validation_parts", 0), manifest.get("format")
    if not all(isinstance(count, int) for count in counts):
        raise UsageError(f"{folder / NAME} is damaged.")
    if manifest["format"] > DATA_FORMAT:
        raise UsageError(f"The tokens in {folder} need a newer Viceroy.")
    return manifest


def shards_of(folder: Path, manifest: dict[str, Any]) -> list[Path]:
    """The shards that the manifest counts, those for training first."""
    counts = {"part": manifest["parts"], "validation": manifest.get("validation_parts", 0)}
    return [folder / f"{name}-{number:06}.npy" for name, count in counts.items() for number in range(count)]


def tokenizer_of(patterns: Sequence[str]) -> dict[str, str]:
    """The settings with which the first such folder was made, unless its tokens are bytes."""
    for folder in (Path(os.path.expanduser(pattern)) for pattern in patterns):
        if is_in(folder) and (manifest := read(folder)).get("tokenizer"):
            given = {"end_token": manifest["end_token"]} if manifest.get("end_token") else {}
            return {"tokenizer": str(folder), **given}
    return {}


def check(files: Sequence[Source], tokenizer: Tokenizer | None, split_special_tokens: bool) -> None:
    """Raises UsageError unless a prepared folder is complete, and was made with this tokenizer."""
    for folder in filter(is_in, {Path(file.path).parent for file in files}):
        manifest = read(folder)
        if not all(path.exists() for path in shards_of(folder, manifest)):
            raise UsageError(f"{folder} is not complete; run the same `viceroy prepare` again.")
        if manifest.get("tokenizer") != (tokenizer and tokenizer.digests[manifest["format"] > 1]):
            raise UsageError(f"{folder} was prepared with another tokenizer than this run's.")
        if split_special_tokens and tokenizer and not manifest.get("split_special_tokens", True):
            raise UsageError(f"{folder} was prepared without --split-special-tokens; prepare it again.")


def check_template(files: Sequence[Source], tokenizer: Tokenizer | None) -> None:
    """Raises UsageError unless a prepared folder's conversations have this tokenizer's template."""
    for folder in filter(is_in, {Path(file.path).parent for file in files}):
        if read(folder).get("chat_template") != (tokenizer and tokenizer.templates_digest):
            raise UsageError(f"{folder} was prepared with another chat template than this run's.")
