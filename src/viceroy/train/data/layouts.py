"""What a file in a dataset's folder is, going by its name and by the dataset's card."""

import enum
import fnmatch
import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

from viceroy._base.text import decode
from viceroy._base.usage import UsageError
from viceroy.train import hub
from viceroy.train.data import formats, shards

TRAIN, VALIDATION = "train", "validation"


class Kind(enum.IntEnum):
    """The higher it is, the surer it is that the file was made to be trained on."""

    MEDIA = 0
    CODE = 1
    TEXT = 2
    RECORDS = 3
    TOKENS = 4


_SPLITS = {
    "train": "train training",
    "validation": "validation valid val dev",
    "evaluation": "eval evaluation holdout heldout",
    "test": "test testing",
}
_SPLIT_OF = {word: split for split, words in _SPLITS.items() for word in words.split()}
_FILLERS = {"of", "part", "shard", "split", "set", "data"}

_CODE = re.compile(
    r"\.(py[ix]?|ipynb|(ba|z)?sh|sbatch|slurm|[ch](c|h|pp|xx)?|cuh?|rs|go|java|kt|scala|[jt]sx?|rb|php|cs|swift"
    r"|lua|jl|r|sql|css|ya?ml|toml|ini|cfg|log)"
)
_MEDIA = re.compile(r"\.(png|jpe?g|gif|svg|webp|pkl|pickle)")
_PROSE = r"(\.(md|txt|rst|cff|bib))?"
_ACCESSORIES = {
    "documentation": rf"(?i:(readme([._-]\w\w)?|licen[cs]e|copying|citation|changelog|datasheet"
    rf"|data(set)?[_-]?card){_PROSE})|(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS)([_-][\w-]+)?{_PROSE}",
    "metadata": r"(dataset_infos?|dataset_dict|state|config|meta|metadata|manifest|stats|statistics|index"
    r"|croissant)\.json|meta\.pkl|_(common_)?metadata|_(committed|started)_.*|_FAILED|.*\.(lock|dsc)"
    r"|[0-9a-f]{32}-.*description\.txt",
    "checksums": r"(?i:(md5|sha\d+|check)sums?(\.\w+)?|.*\.(md5|sha\d+|crc)(sums?)?(\.txt)?)",
    "a cache": r"cache-[0-9a-f]{16}.*\.arrow",
    "unfinished or a backup": r".*\.(incomplete|partial|crdownload|aria2|tmp|bak|orig)|.*\.\w+\.part",
    "a tokenizer's": "|".join(map(fnmatch.translate, [*hub.TOKENIZER, "*-vocab.json", "*-merges.txt"])),
}
DESCRIPTIONS = ("documentation", "metadata", "checksums")
_WORK_FOLDERS = {"_temporary", "_spark_metadata"}
_NOT_TOKENS = re.compile(
    r"(.* )?(masks?|labels?|idx|index|indices|offsets|lengths|lens|positions?)"
    rf"( (ids|document|sentence|{'|'.join([*_FILLERS, *_SPLIT_OF])}))*"
)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})")


def kind_of(path: str) -> Kind:
    """What the file's name says that it holds."""
    if shards.is_shard(path):
        return Kind.TOKENS
    if formats.holds_records(path):
        return Kind.RECORDS
    suffix = PurePath(path).suffix.lower()
    return Kind.CODE if _CODE.fullmatch(suffix) else Kind.MEDIA if _MEDIA.fullmatch(suffix) else Kind.TEXT


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def accessory(path: PurePath) -> str:
    """What the file is, if it only accompanies data."""
    if _WORK_FOLDERS & set(path.parts):
        return "Spark's own"
    if shards.is_shard(path.name) and _NOT_TOKENS.fullmatch(" ".join(_words(path.stem))):
        return "a mask or an index"
    return next((what for what, names in _ACCESSORIES.items() if re.fullmatch(names, path.name)), "")


def split_in(name: str) -> str:
    """The split that the name mentions. Empty unless it mentions just one."""
    splits = {_SPLIT_OF[word] for word in _words(name) if word in _SPLIT_OF}
    return splits.pop() if len(splits) == 1 else ""


def training_splits(names: Sequence[str]) -> list[str]:
    """Those of a dataset's splits that are the likeliest to be for training."""
    worded = [name for name in names if split_in(name) == TRAIN]
    return [name for name in names if name == TRAIN] or worded or [n for n in names if not split_in(n)]


def held_out_split(splits: Iterable[str]) -> str:
    """Which of these kinds of split a run is evaluated on."""
    return VALIDATION if VALIDATION in splits else "evaluation"


def roles_of_splits(names: Sequence[str], train: str, evaluates: bool = True) -> dict[str, str]:
    """For each of a dataset's splits: TRAIN, VALIDATION, or else why it is passed over."""
    held = held_out_split([split_in(name) for name in names]) if evaluates else None
    roles = {name: VALIDATION if split_in(name) == held else f"the {name} split" for name in names}
    return roles | {train: TRAIN} if train else roles


def split_of(path: PurePath) -> tuple[str, bool]:
    """The file's split, and whether a name says only that, as test/ does and test-results.txt does not."""
    names = [*path.parent.parts, *[path.name] * (kind_of(path.name) > Kind.CODE)]
    found = [
        (split, bool(words := set(_words(name.partition(".")[0])) - _FILLERS) and words <= _SPLIT_OF.keys())
        for name in reversed(names)
        if (split := split_in(name))
    ]
    return max(found, key=lambda each: each[1], default=("", False))


def without_split(path: PurePath) -> tuple[str, ...]:
    """The same for wiki.train.txt and wiki.valid.txt."""
    return tuple(word for word in _words(str(path)) if word not in _SPLIT_OF)


def shard_set(name: str) -> tuple[str, ...]:
    """The same for train-00000-of-00042 and its siblings, or for Spark's parts. Empty for other names."""
    if found := _SHARD.match(name):
        return found.groups()
    return ("part",) if re.match(r"part-(r-)?\d{5}", name) else ()


def configs_in(card: Path) -> list[dict[str, Any]]:
    """The `configs` in the header of a README.md, as the Hub has them. Each has been checked."""
    import yaml

    try:
        with card.open("rb") as file:
            head = file.read(16 << 20)
    except OSError as error:
        raise UsageError(f"Cannot read {card}: {error.strerror}.") from None
    try:
        text = "".join(decode([head], str(card)))
    except UsageError:
        text = head.decode(errors="replace")
    header = re.match(r"\s*---[ \t]*\n(.*?\n)---", text, re.DOTALL)
    if not header or not re.search(r"^configs:", header[1], re.MULTILINE):
        return []
    try:
        return [
            {
                "name": str(config.get("config_name", "default")),
                "default": config.get("default") is True or config.get("config_name") == "default",
                "splits": _splits_of(config),
            }
            for config in yaml.safe_load(header[1])["configs"]
        ]
    except (yaml.YAMLError, TypeError, KeyError, AttributeError):
        raise UsageError(f"The `configs` in {card} cannot be read; name the files to train on.") from None


def _splits_of(config: dict[str, Any]) -> dict[str, list[str]]:
    """Each split's globs. Under the empty name, the files' own names tell their splits."""
    folder, files = config.get("data_dir") or "", config.get("data_files") or [{"split": "", "path": "**"}]
    splits: dict[str, list[str]] = {}
    for entry in [files] if isinstance(files, str) else files:
        split, paths = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        globs = [paths] if isinstance(paths, str) else paths
        splits.setdefault(str(split), []).extend(PurePath(folder, each).as_posix() for each in globs)
    return splits


def matching(paths: Iterable[PurePath], globs: Sequence[str]) -> list[PurePath]:
    """The paths that any of a dataset card's globs match."""
    from fsspec.utils import glob_translate

    pattern = re.compile("|".join(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", each)) for each in globs))
    return [path for path in paths if pattern.match(path.as_posix())]
