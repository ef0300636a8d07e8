"""Which files of `--data` are trained on, which are evaluated on, and which are passed over."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from viceroy._base.usage import UsageError
from viceroy.train.data import formats, layouts, manifests, remote, sources
from viceroy.train.data.layouts import TRAIN, VALIDATION, Kind
from viceroy.train.data.sources import Match, Source

_CURE = "Name the files or folders to train on"
_LISTED = 6

Roles = dict[PurePath, str]
"""For each path below a match's root: TRAIN, VALIDATION, or else why it is passed over."""


@dataclass
class Selection:
    """The files of `--data`, by what they are used for."""

    train: list[Source] = field(default_factory=list)
    validation: list[Source] = field(default_factory=list)
    passed_over: dict[str, list[Source]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def report(self) -> Iterator[str]:
        """The lines that tell the user what was chosen."""
        yield from self.notes
        groups = {"training on": self.train, "evaluating on": self.validation}
        for what, files in (groups | {f"passed over ({k})": v for k, v in self.passed_over.items()}).items():
            if files:
                yield f"{what}: {_listed(file.name for file in files)}"


def select(
    patterns: Sequence[str], ours: Sequence[Path], data_format: int, pins: Sequence[str] = ()
) -> Selection:
    """Sorts the files that the patterns find into training data, validation data and the rest."""
    if not patterns:
        return Selection(sources.standard_library())
    matches = [
        remote.fetch(each, pins) if remote.is_remote(each) else sources.find([each], ours)[0]
        for each in (pattern.removeprefix("file://") for pattern in patterns)
    ]
    roles: dict[tuple[int, int], str] = {}
    # The narrowest path decides, so that a user can name a file of a folder to have it read.
    for match in sorted(matches, key=lambda match: (not match.files[0].named, len(match.files))):
        rest = {_below(match, file): file for file in match.files if file.identity not in roles}
        decided = _roles(match, rest, data_format)
        if len(rest) == len(match.files) and TRAIN not in decided.values():
            if not decided:
                raise UsageError(f"{match.pattern} is empty: it holds no text.")
            found = _listed(f"{path} ({role})" for path, role in decided.items())
            raise UsageError(f"{match.pattern} has no training data, only {found}. {_CURE}.")
        for path, role in decided.items():
            # Of two names for one file, it is enough that one is meant for training.
            if roles.get(rest[path].identity) != TRAIN:
                roles[rest[path].identity] = role
    selection = Selection(notes=[note for match in matches for note in match.notes])
    lists = {TRAIN: selection.train, VALIDATION: selection.validation}
    for file in (file for match in matches for file in match.files):
        if role := roles.pop(file.identity, ""):
            (lists[role] if role in lists else selection.passed_over.setdefault(role, [])).append(file)
    if not selection.train:
        raise UsageError(f"{sources.describe(patterns)} is empty: it holds no text.")
    return selection


def _below(match: Match, file: Source) -> PurePath:
    return PurePath(file.path).relative_to(match.root)


def _listed(names: Iterable[object]) -> str:
    every = [str(name) for name in names]
    return ", ".join(every[:_LISTED]) + f" and {len(every) - _LISTED:,} more" * (len(every) > _LISTED)


def _unclear(match: Match, what: str, candidates: Iterable[object]) -> UsageError:
    return UsageError(f"{match.pattern} {what}: {_listed(candidates)}. {_CURE}.")


def _roles(match: Match, files: dict[PurePath, Source], data_format: int) -> Roles:
    if match.files[0].named:
        return dict.fromkeys(files, TRAIN)
    if match.roles:
        return {path: match.roles[path] for path in files}
    roles = _of_prepared(match, files)
    if data_format == 1:
        return dict.fromkeys(files, TRAIN) | roles
    sizes = {
        path: size for path, file in files.items() if path not in roles and (size := file.status.st_size)
    }
    if logs := sorted({path.parent for path in sizes if path.parent.name == "_delta_log"}):
        raise UsageError(
            f"{match.root / logs[0].parent} is a Delta table, whose files may hold deleted rows; write its"
            " current version out as Parquet."
        )
    accessories = {path: what for path in sizes if (what := layouts.accessory(path))}
    if match.is_glob and len(accessories) == len(sizes) and not roles:
        return dict.fromkeys(sizes, TRAIN)  # Such as '**/README.md'.
    sizes = {path: size for path, size in sizes.items() if path not in accessories}
    for card in sorted(
        (path for path in accessories if path.name == "README.md"), key=lambda p: -len(p.parts)
    ):
        roles |= _by_card(match, card, {path: size for path, size in sizes.items() if path not in roles})
    described = any(what in layouts.DESCRIPTIONS for what in accessories.values())
    rest = {path: size for path, size in sizes.items() if path not in roles}
    return roles | _by_names(match, rest, described) | accessories


def _of_prepared(match: Match, paths: Iterable[PurePath]) -> Roles:
    folders = {each for each in {path.parent for path in paths} if manifests.is_in(match.root / each)}
    roles = {path: "a prepared folder's own" for path in paths if path.parent in folders}
    shards = {path: TRAIN for path in roles if path.suffix == ".npy"}
    held = {path: VALIDATION for path in shards if path.name.startswith(VALIDATION)}
    return roles | shards | (held if len(held) < len(shards) else {})


def _by_card(match: Match, card: PurePath, sizes: dict[PurePath, int]) -> Roles:
    """Of all the files below the card, if it lists any of them."""
    if not (configs := layouts.configs_in(match.root / card)):
        return {}
    inside = [path.relative_to(card.parent) for path in sizes if path.is_relative_to(card.parent)]
    present: dict[str, dict[str, list[PurePath]]] = {}  # Often only some of a dataset is downloaded.
    for config in configs:
        splits = {
            split: [card.parent / path for path in paths]
            for split, globs in config["splits"].items()
            if (paths := layouts.matching(inside, globs))
        }
        if splits and (config["default"] or splits not in present.values()):
            present[config["name"]] = splits
    if not present:
        return {}
    names = [each["name"] for each in configs if each["default"] and each["name"] in present] or [*present]
    if len(names) > 1:
        found = (f"{name} ({_place(match, next(iter(present[name].values())))})" for name in names)
        raise _unclear(match, "has several configurations", found)
    splits = present[names[0]]
    roles = {card.parent / path: f"not in the card's configuration {names[0]}" for path in inside}
    if "" in splits:
        return roles | _by_names(match, {path: sizes[path] for path in splits[""]}, described=True)
    if len(train := layouts.training_splits([*splits])) > 1:
        found = (f"{name} ({_place(match, splits[name])})" for name in train)
        raise _unclear(match, "has several splits that could be for training", found)
    of_split = layouts.roles_of_splits([*splits], "".join(train))
    for name in sorted(splits, key=lambda name: name not in train):  # A file of two splits is not trained on.
        is_held = layouts.split_in(name) not in ("", TRAIN)
        roles |= {path: of_split[name] for path in splits[name] if roles[path] != TRAIN or is_held}
    return roles


def _place(match: Match, paths: Sequence[PurePath]) -> str:
    return f"{match.root / paths[0]}" + f" and {len(paths) - 1:,} more" * (len(paths) > 1)


def _by_names(match: Match, sizes: dict[PurePath, int], described: bool) -> Roles:
    """`described` says that a card or other metadata lies beside the files."""
    if not sizes:
        return {}
    kinds = {path: layouts.kind_of(path.name) for path in sizes}
    splits = _splits(match, kinds)
    trained = [path for path in sizes if splits[path] == TRAIN]
    plain = [path for path in sizes if not splits[path]]
    if not plain and len(set(splits.values())) == 1 and (match.is_glob or layouts.split_in(match.root.name)):
        trained, splits = [*sizes], dict.fromkeys(sizes, TRAIN)  # The user has asked for that split.
    best = max((kinds[path] for path in trained or plain), default=Kind.MEDIA)

    def size_of(paths: Iterable[PurePath]) -> int:
        return sum(sizes[path] for path in paths if kinds[path] > Kind.MEDIA)

    # In a folder that is a dataset, other formats accompany the data. In any other, text is data too.
    is_dataset = described or any(splits.values()) or any(layouts.shard_set(path.name) for path in sizes)
    lesser = [path for path in plain if kinds[path] < (best if is_dataset else min(best, Kind.TEXT))]
    data = size_of(path for path in sizes if kinds[path] == best)
    if best < Kind.RECORDS and not any(splits.values()):
        lesser = lesser if is_dataset and 10 * size_of(lesser) < data else []  # Code may be what is meant.
    elif size_of(lesser) > data and not (trained and best == Kind.TOKENS):
        raise _unclear(match, "has data of several kinds", sorted(sizes, key=lambda path: -size_of([path])))
    roles = dict.fromkeys(lesser, "not of the data's format")
    if trained and (strays := [path for path in plain if path not in roles]):
        raise _unclear(match, f"has a training split, {trained[0]}, and files of no split", strays)

    held = layouts.held_out_split(splits.values())
    for path, split in splits.items():
        role = TRAIN if split in ("", TRAIN) else VALIDATION if split == held else f"the {split} split"
        roles.setdefault(path, role if role != VALIDATION or kinds[path] >= best else f"the {split} split")
    _check_one_copy(match, [path for path, role in roles.items() if role == TRAIN])
    return roles


def _splits(match: Match, kinds: dict[PurePath, Kind]) -> dict[PurePath, str]:
    """Each file's split, or nothing where such a word in its name is likely to mean something else."""
    named = {path: layouts.split_of(path) for path in kinds}
    splits = {path: split for path, (split, _) in named.items()}
    if all(splits.values()) and TRAIN in splits.values():
        return splits
    counts = collections.Counter(kinds.values())
    is_code = max(kinds.values()) < Kind.RECORDS and counts[Kind.CODE] > counts[Kind.TEXT]
    if is_code and not any(named[path] == (TRAIN, True) and kinds[path] == Kind.TEXT for path in kinds):
        return dict.fromkeys(kinds, "")  # Its tests are a part of it.
    twins = collections.defaultdict(set)
    for path, split in splits.items():
        twins[layouts.without_split(path)].add(split)
    sure = {path for path, (_, only) in named.items() if only or len(twins[layouts.without_split(path)]) > 1}
    splits = {path: split * (path in sure or kinds[path] >= Kind.RECORDS) for path, split in splits.items()}
    if TRAIN in splits.values():
        return {path: split for path, (split, _) in named.items()}
    doubts = [
        path for path, split in splits.items() if split and (path not in sure or kinds[path] < Kind.RECORDS)
    ]
    if doubts and not all(splits.values()):
        raise UsageError(
            f"{match.pattern} has no training split, and files that may be for validation or tests:"
            f" {_listed(doubts)}. Name them too if they are to be trained on, or else name only the others."
        )
    return splits


def _check_one_copy(match: Match, paths: Sequence[PurePath]) -> None:
    forms: dict[str, PurePath] = {}
    sets: dict[PurePath, dict[tuple[str, ...], PurePath]] = collections.defaultdict(dict)
    for path in paths:
        if (other := forms.setdefault(formats.without_format(str(path)), path)) != path:
            raise _unclear(match, "may have the same data twice", [other, path])
        sets[path.parent].setdefault(layouts.shard_set(path.name), path)
    for firsts in sets.values():
        if len(firsts) > 1:
            raise _unclear(match, "has shards, and beside them files of another set", firsts.values())
