"""From what a user wrote, in a TOML file or after a flag, to values of the declared types."""

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from viceroy._base.text import decode
from viceroy._base.usage import UsageError
from viceroy.settings.schema import Declaration, declarations

MAX_FILE_BYTES = 1 << 20
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


def read_toml(path: str | None, schema: Any) -> dict[str, Any]:
    """The settings in a `--config` file, as `checked` gives them. Empty if no file was named."""
    if path is None:
        return {}
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, the limit for --config.")
    text = "".join(decode([content], path))
    try:
        return checked(tomllib.loads(text), schema)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def checked(table: Mapping[str, Any], schema: Any, prefix: str = "", root: Any = None) -> dict[str, Any]:
    """The table with its keys spelled, and its values typed, as the dataclass `schema` declares them.

    A table inside it stays a dictionary, since the defaults of its other keys may depend on the values given.
    """
    declared, root = declarations(schema), root or schema
    result: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in declared:
            raise UsageError(f"{prefix}{key} is not a setting{_suggestion(name, root)}")
        if name in result:
            raise UsageError(f"{prefix}{name} is set twice.")
        if not dataclasses.is_dataclass(inner := declared[name].type):
            result[name] = parse(prefix + name, value, declared[name])
        elif isinstance(value, Mapping):
            result[name] = checked(value, inner, f"{prefix}{name}.", root)
        else:
            raise UsageError(f"{prefix}{name} must be a table, [{name}], not {value!r}.")
    return result


def parse(name: str, value: Any, declared: Declaration) -> Any:
    """One setting's value, in its declared type. Errors call the setting `name`."""
    if declared.setting.parse:
        return declared.setting.parse(name, value)
    if get_origin(declared.type) is not tuple:
        return convert(name, value, declared.type)
    item, more = get_args(declared.type)
    if isinstance(value, str | Path) and more is ...:
        parts = str(value).split(",") if declared.setting.commas else [str(value)]
        value = [from_text(f"Each of {name}", part, item) for part in parts]
    if not isinstance(value, list | tuple) or (more is not ... and len(value) != 2):
        raise UsageError(f"{name} must be a list{'' if more is ... else ' of two numbers'}, not {value!r}.")
    return tuple(convert(name, each, item) for each in value)


def from_text(name: str, text: str, kind: Any) -> Any:
    """The number that the text spells, if `kind` is a number, and otherwise the text."""
    try:
        return kind(text) if kind in (int, float) else text
    except ValueError:
        raise UsageError(f"{name} must be {_KINDS[kind]}, not {text!r}.") from None


def convert(name: str, value: Any, kind: Any) -> Any:
    """A single value as the type `kind`. Choices ignore case, and paths become absolute."""
    if get_origin(kind) is Literal:
        return _choose(name, value, get_args(kind))
    if kind in (str, Path) and isinstance(value, str | Path):
        if not str(value) or "\0" in str(value):
            raise UsageError(f"{name} cannot be {value!r}.")
        return str(value) if kind is str else Path(os.path.expanduser(value)).absolute()
    import msgspec  # Late, since `--help` and the trainers convert nothing.

    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise UsageError(f"{name} must be {_KINDS.get(kind, kind)}, not {value!r}.") from None


def _choose(name: str, value: Any, choices: Iterable[str]) -> str:
    *others, last = choices
    choice = str(value).strip().lower()
    if choice not in (*others, last):
        raise UsageError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
    return choice


def _suggestion(name: str, root: Any) -> str:
    """The end of the sentence about an unknown key."""
    places = {}
    for outer in declarations(root).values():
        is_table = dataclasses.is_dataclass(outer.type)
        places[outer.name] = f"[{outer.name}]" if is_table else f"{outer.name} at the top level"
        if outer.setting.internal:
            del places[outer.name]
            continue
        for inner in declarations(outer.type).values() if is_table else ():
            places[inner.name] = f"{inner.name} under [{outer.name}]"
            places[inner.setting.synonym or inner.name] = places[inner.name]
    nearest = difflib.get_close_matches(name, places, n=1)
    return f"; did you mean {places[nearest[0]]}?" if nearest else "."
