"""The flags that follow from the declarations of settings."""

import argparse
import inspect
from collections.abc import Container, Iterable
from typing import Any, get_args, get_origin

from viceroy.settings.launch import CLUSTERS, LaunchConfig
from viceroy.settings.parsing import from_text, parse
from viceroy.settings.schema import Declaration, declarations, flag


def add_flags(parser: Any, schema: type, names: Iterable[str] | None = None) -> None:
    """Adds the flags of the named settings, or else of those that `schema` does not inherit.

    A flag that is not given is None in the parsed arguments, so that a file or a resumed run can supply it.
    """
    declared = declarations(schema)
    for name in inspect.get_annotations(schema) if names is None else names:
        if name in declared and declared[name].setting.help:
            parser.add_argument(flag(name), **_options(declared[name]))


def add_launch_flags(parser: argparse.ArgumentParser, without: Container[str] = ()) -> None:
    """Adds `--config`, and a group with the launchers' flags."""
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these settings and more; flags win")
    names = [name for name in declarations(LaunchConfig) if name not in without]
    add_flags(parser.add_argument_group("launchers"), LaunchConfig, names)


def flags_given(
    flags: argparse.Namespace, schema: type, names: Iterable[str] | None = None
) -> dict[str, Any]:
    """The settings of `schema`, or just the named ones, whose flags were given, in their declared types."""
    settings, declared = {}, declarations(schema)
    for name in declared if names is None else names:
        if (value := getattr(flags, name, None)) is None:
            continue
        if declared[name].setting.commas:
            value = ",".join(value)
        settings[name] = parse(flag(name), from_text(flag(name), value, declared[name].type), declared[name])
    return settings


def flags_or_defaults(flags: argparse.Namespace, schema: type, names: Iterable[str]) -> dict[str, Any]:
    """The named settings, for a command that shares a few of them and reads no file."""
    defaults = {name: declarations(schema)[name].default for name in names}
    return defaults | flags_given(flags, schema, defaults)


def _options(declared: Declaration) -> dict[str, Any]:
    """What `add_argument` takes besides the flag."""
    setting = declared.setting
    some_launchers = setting.launchers and setting.launchers != CLUSTERS
    help = f"{', '.join(setting.launchers)}: {setting.help}" if some_launchers else setting.help
    if declared.type is bool:
        return {"action": "store_const", "const": True, "help": help}
    default = setting.default_text or ("none" if declared.default in ("", ()) else declared.default)
    options = {
        "metavar": setting.metavar or "|".join(get_args(declared.type)) or "N",
        "help": f"{help} (default: {default})".replace("%", "%%"),
    }
    if get_origin(declared.type) is not tuple:
        return options
    return options | ({"action": "extend", "nargs": "+"} if setting.spaces else {"action": "append"})
