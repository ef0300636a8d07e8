"""The flags that stand for other settings, and the order in which several sources of settings apply."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from viceroy._base.usage import UsageError, within
from viceroy.settings.parsing import checked, convert, from_text
from viceroy.settings.schema import Settings, between, positive_up_to, setting
from viceroy.train.config import Config

_OF_OPTIMIZER = "lr", "weight_decay"


def _parse_warmup(name: str, value: Any) -> float:
    """A whole number of steps, or a share of them that is below 1."""
    is_percentage = isinstance(value, str) and value.endswith("%")
    number = from_text(name, value.removesuffix("%"), float) if isinstance(value, str) else value
    number = convert(name, number, float)
    within(name, number, 0, 99 if is_percentage else 10**9)
    if not is_percentage and number >= 1 and not number.is_integer():
        raise UsageError(
            f"{name} must be a whole number of steps, or a share such as 0.03 or 3%, not {value}."
        )
    return float(number / 100 if is_percentage else number)


@dataclass(frozen=True)
class Shorthands(Settings):
    """No `Config` has these. `expanded` and `make_config` turn them into the settings that it has."""

    lr: float = setting(
        1e-3,
        "the peak learning rate",
        metavar="RATE",
        default_text="the preset's; 2e-5 if pretrained; 2e-4 with --lora",
        range=positive_up_to(10),
    )
    warmup: Any = setting(
        0,
        "steps in which the rate rises, or their share, such as 3%",
        metavar="STEPS|SHARE",
        default_text="a tenth, at most 100",
        parse=_parse_warmup,
    )
    weight_decay: float = setting(
        0.1,
        "AdamW's, on matrices only",
        metavar="RATE",
        default_text="0.1; 0 with --lora",
        range=between(0, 10),
    )
    set: tuple[str, ...] = setting(
        (), "any key of the settings file, such as schedule.decay=linear", metavar="KEY=VALUE"
    )


@dataclass(frozen=True)
class Given(Shorthands, Config):
    """The schema of all that a user may give. It is never instantiated."""


def _assignment(text: str) -> dict[str, Any]:
    key, equals, written = (each.strip() for each in text.partition("="))
    if not equals or not key:
        raise UsageError(f"--set takes KEY=VALUE, such as optimizer.eps=1e-6, not {text!r}.")
    try:
        (value,) = tomllib.loads(f"value = {written}").values()
    except (ValueError, RecursionError):  # Text needs no quotes.
        value = written
    for name in reversed(key.split(".")):
        value = {name: value}
    try:
        return checked(value, Given)
    except UsageError as error:
        raise UsageError(f"--set {text}: {error}") from None


def overridden(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Both sets of settings, key by key inside a table too. The later one wins."""
    earlier = dict(earlier)
    if later.keys() & {"steps", "epochs"}:  # Either decides the run's length.
        earlier = {name: value for name, value in earlier.items() if name not in ("steps", "epochs")}
    if "warmup_steps" in later.get("schedule", {}):
        earlier.pop("warmup", None)
    tables = {name: earlier.get(name, {}) | table for name, table in later.items() if isinstance(table, dict)}
    return earlier | dict(later) | tables


def expanded(given: Mapping[str, Any]) -> dict[str, Any]:
    """Checked settings from one source, with no shorthand left but `warmup`, which needs the steps."""
    settings: dict[str, Any] = {}
    for text in given.get("set", ()):
        settings = overridden(settings, expanded(_assignment(text)))
    rates = {name: given[name] for name in _OF_OPTIMIZER if name in given}
    Shorthands(**rates)  # So that an error names the flag.
    rest = {name: value for name, value in given.items() if name not in (*_OF_OPTIMIZER, "set")}
    return overridden(overridden(settings, rest), {"optimizer": rates} if rates else {})
