"""How a setting is declared.

A setting is one field of a frozen dataclass. Its annotation is its type, and `setting` gives the rest:

    replicas: int = setting(4, "copies of the model", range=between(1, 256))

From that come the flag `--replicas` and its help (`flags.py`), the key `replicas` of a TOML file and the
check of its type (`parsing.py`), and the check of its range (`Settings`).
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, get_type_hints

from viceroy._base.usage import positive, within

Check = Callable[[str, Any], None]
"""Takes a setting's name and its value, and raises `UsageError` if the value is out of range."""


def between(low: float, high: float) -> Check:
    """A range that includes both ends."""
    return lambda name, value: within(name, value, low, high)


def positive_up_to(high: float) -> Check:
    """A range from just above zero."""
    return lambda name, value: positive(name, value, high)


@dataclass(frozen=True)
class Setting:
    """What is declared about a setting, apart from its type and its default."""

    help: str = ""
    """Its line in `--help`. A setting that has none has no flag, and is only a key of the TOML file."""
    metavar: str = ""
    """What stands for its value in `--help`. By default that is its choices, or N."""
    default_text: str = ""
    """How `--help` describes the default, where the value itself would not explain it."""
    range: Check | None = None
    """For a list, this applies to each item."""
    commas: bool = False
    """Whether one value of a list's flag may hold several items, parted by commas."""
    spaces: bool = False
    """Whether a list's flag may be followed by several values."""
    parse: Callable[[str, Any], Any] | None = None
    """Takes the name and the value as it was given, in place of the conversion that the type implies."""
    launchers: tuple[str, ...] = ()
    """The only launchers that it applies to. Empty for all."""
    synonym: str = ""
    """Another name that users try. The error then points to this setting."""
    internal: bool = False
    """Whether Viceroy works it out and logs it. No error suggests it."""


def setting(default: Any = MISSING, help: str = "", *, factory: Any = MISSING, **declared: Any) -> Any:
    """A dataclass field that is a setting. The other keywords are the fields of `Setting`."""
    metadata = {Setting: Setting(help, **declared)}
    return dataclasses.field(default=default, default_factory=factory, metadata=metadata)


@dataclass(frozen=True)
class Declaration:
    """All that is known about one setting."""

    name: str
    type: Any
    default: Any
    setting: Setting


@functools.cache
def declarations(schema: Any) -> Mapping[str, Declaration]:
    """The settings of a dataclass, by name. A plain field counts as one with no flag and no range."""
    types = get_type_hints(schema)
    return {
        each.name: Declaration(
            each.name, types[each.name], each.default, each.metadata.get(Setting, Setting())
        )
        for each in dataclasses.fields(schema)
    }


def flag(name: str) -> str:
    """The flag of the setting with this name."""
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Settings:
    """A group of settings, whose ranges are checked whenever one is made."""

    TABLE: ClassVar[str] = ""
    """Its table in the TOML file. Empty for the top level."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            declared = field.metadata.get(Setting)
            if not declared or not declared.range:
                continue
            name = flag(field.name) if declared.help else f"{self.TABLE}.{field.name}".lstrip(".")
            if isinstance(value := getattr(self, field.name), tuple | list):
                for item in value:
                    declared.range(f"Each of {name}", item)
            else:
                declared.range(name, value)
