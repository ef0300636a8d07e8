"""From flags and a TOML file to a `Config`."""

import argparse
import contextlib
import dataclasses
import difflib
import math
import os
import re
import tomllib
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from viceroy._base.text import check_utf8, decode
from viceroy._base.usage import UsageError
from viceroy.runlog.events import Event
from viceroy.settings import launch
from viceroy.settings.launch import flag as _flag
from viceroy.settings.run import Fault, RunConfig
from viceroy.storage.locations import Location, is_url
from viceroy.train import hub, identity, resuming
from viceroy.train.config import MICRO_BATCHES, PRESETS, PRETRAINED, Config, DiLoCo, Preset, Schedule, Shape

MAX_CONFIG_BYTES = 1 << 20
_Settings = TypeVar("_Settings", bound=RunConfig)

# A field of Config, what stands for its value in --help (None lists the choices), and its meaning.
_FLAGS = [
    ("data", "PATH", "files, folders or globs of text, JSON, Parquet or tokens (default: Python's source)"),
    ("text_field", "NAME", "the JSON key or Parquet column that holds the text"),
    ("mix", "WEIGHT[,WEIGHT...]", "each --data path's share of the samples (default: by size)"),
    ("tokenizer", "NAME|PATH", "a Hugging Face tokenizer, or bytes (default: the model's, or else bytes)"),
    ("end_token", "TOKEN", "it ends each document (default: the tokenizer's own)"),
    ("split_special_tokens", None, "a special token's name in a document is only text"),
    ("model", "NAME|DIR", f"{', '.join(PRESETS)}, or a Hugging Face Llama to go on training"),
    ("replicas", "N", "copies of the model"),
    ("min_replicas", "N", "training waits while there are fewer"),
    ("spares", "N", "more replicas, which keep up with the state and step in when one fails"),
    ("procs_per_replica", "N", "the ranks of each replica"),
    ("hosts_per_replica", "N", "the hosts over which each replica's ranks are spread"),
    ("tensor_parallel", "N", "split attention and the MLP over this many of a replica's ranks"),
    ("recompute", None, "keep only each layer's input, and compute the rest again in the backward pass"),
    ("compile", None, "run the layers and the loss through torch.compile"),
    ("steps", "N", "optimizer steps"),
    ("eval_every", "STEPS", "steps between evaluations on held-out data (default: only at the end)"),
    ("sync", None, "average gradients at every step, or weights every few steps"),
    ("sync_every", "N", "steps between DiLoCo's syncs"),
    ("global_batch", "N", f"samples in a step (default: {MICRO_BATCHES} micro-batches)"),
    ("micro_batch", "N", "samples in one forward pass of a replica (default: the model's)"),
    ("seq_len", "N", "tokens in a sample (default: the model's)"),
    ("seed", "N", "decides the first weights and the order of samples"),
    ("exact", None, "end with the same bits, whatever the faults and the number of replicas"),
    ("device", None, "auto takes a GPU if there is one"),
    ("precision", None, "of the forward and backward passes; weights stay fp32 (default: the model's)"),
    ("reduce_dtype", None, "of the gradients that replicas exchange"),
    ("workers", "ADDRESS[,ADDRESS...]", "hosts for the replicas, from `viceroy worker` (default: this one)"),
    ("credentials", "DIR", "those of the workers, or trust_all_connections (default: none)"),
    ("bulk", None, "whether gradients and healed state are encrypted between hosts"),
    ("reduce", None, "whose all-reduce joins the replicas; nccl also means RCCL"),
    ("fault", "KIND[,KIND...]", f"faults to inject: {', '.join(get_args(Fault))} (default: none)"),
    ("fault_every", "SECONDS", "mean time between injected faults; without --fault they are kills"),
    ("max_restarts", "N", "tries since a replica's last commit before it is retired"),
    ("absence_timeout", "SECONDS", "the others go on without a replica that is silent for this long"),
    ("silence_timeout", "SECONDS", "a trainer that is silent for this long has failed"),
    ("step_timeout", "SECONDS", "a trainer that makes no progress for this long has failed"),
    ("out", "DIR", "where the events, checkpoints and model go (default: a new folder in runs/)"),
    (
        "checkpoint_dir",
        "DIR|URL",
        "a folder or an fsspec URL for the checkpoints and model (default: in --out)",
    ),
    ("checkpoint_every", "STEPS|TIME", "such as 500, 10m or off (default: auto, at most 10 minutes apart)"),
    ("keep_checkpoints", "N", "older ones are removed"),
    (
        "resume",
        None,
        "go on from the newest checkpoint, if there is one, with that run's settings as defaults",
    ),
]
# Only a run's log has all of these.
_LOGGED = {"resume", "out", "fault_every", "text_field", "mix", "tensor_parallel", "shape", "diloco"}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


def add_flags(parser: Any, schema: type[RunConfig]) -> None:
    _add_flags(parser, schema, _FLAGS)


def add_launch_flags(parser: argparse.ArgumentParser, without: Container[str] = ()) -> None:
    parser.add_argument("--config", metavar="FILE", help="a TOML file of these settings and more; flags win")
    rows = [
        (name, metavar, f"{', '.join(launchers.split())}: " * (0 < len(launchers.split()) < 4) + meaning)
        for name, metavar, launchers, meaning in launch.OPTIONS
        if name not in without
    ]
    _add_flags(parser.add_argument_group("launchers"), RunConfig, rows)


def _add_flags(parser: Any, schema: type[RunConfig], rows: Iterable[tuple[str, str | None, str]]) -> None:
    types = get_type_hints(schema)
    for name, metavar, meaning in rows:
        if types.get(name) is bool:
            parser.add_argument(_flag(name), action="store_const", const=True, help=meaning)
        elif name in types:
            if "(default" not in meaning and (schema is Config or name != "replicas"):
                meaning += f" (default: {getattr(schema, name)})"
            options: dict[str, Any] = {"nargs": "+"} if name == "data" else {}
            options["action"] = (
                "extend" if name == "data" else "append" if get_origin(types[name]) is tuple else "store"
            )
            metavar = metavar or "|".join(get_args(types[name]))
            parser.add_argument(_flag(name), metavar=metavar, help=meaning, **options)


def flags_given(flags: argparse.Namespace, schema: type[RunConfig]) -> dict[str, Any]:
    settings = {}
    for name, kind in get_type_hints(schema).items():
        if (value := getattr(flags, name, None)) is None:
            continue
        try:
            value = kind(value) if kind in (int, float) else value
        except ValueError:
            raise UsageError(f"{_flag(name)} must be {_KINDS[kind]}, not {value!r}.") from None
        value = ",".join(value) if name in ("fault", "mix") else value
        value = ",".join(value).split(",") if name in ("workers", "hosts") else value
        settings[name] = _convert(_flag(name), value, kind)
    return settings


def _earlier_start(settings: dict[str, Any]) -> Event | None:
    if not settings.get("resume"):
        return None
    if "out" not in settings:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    return resuming.last_start(settings["out"], settings.get("checkpoint_dir", ""))


def _after(start: Event | None, settings: dict[str, Any], schema: type[RunConfig]) -> dict[str, Any]:
    if not start:
        return settings
    earlier = resuming.earlier_settings(start, settings["out"])
    if ("model" in earlier) != (schema is Config):
        raise UsageError(
            f"The run in {settings['out']} was made by `viceroy {'train' if 'model' in earlier else 'run'}`."
        )
    if "procs_per_replica" in settings and earlier.get("micro_batch", 0) % max(
        1, settings["procs_per_replica"]
    ):
        del earlier["micro_batch"]
    earlier["min_replicas"] = min(
        earlier["min_replicas"], max(1, settings.get("replicas", earlier["replicas"]))
    )
    tables = {name: earlier[name] | table for name, table in settings.items() if isinstance(table, dict)}
    return earlier | settings | tables


def from_flags(flags: argparse.Namespace) -> Config:
    settings = _read_toml(flags.config, Config) if flags.config is not None else {}
    given = settings | flags_given(flags, Config)
    settings = _after(start := _earlier_start(given), given, Config)
    if not start:
        return make_config(**settings)
    if "model" in given:
        _check_model(given["model"], start, settings["out"])
    first, *others = (settings | each for each in identity.whereabouts(start, given))
    if others:  # Only their contents tell which of the files are the run's.
        from viceroy.train.data import prepare  # Late, since NumPy would slow down --help.

        for each in (first, *others):
            with contextlib.suppress(UsageError):
                config = make_config(**each)
                if not identity.difference(start, identity.of_data(config, prepare(config))):
                    return config
    return make_config(**first)


def _check_model(name: str, start: Event, out: Path) -> None:
    before, config = start["config"]["model"], Config.as_logged(start["config"])
    if before in PRESETS or name.strip().lower() in PRESETS:
        same = name.strip().lower() == before
    elif name == before and not identity.exists(name):
        same = True  # The checkpoint has the weights, so none are fetched or looked for.
    else:
        shape = Shape(**_checked(hub.shape_settings(name), Shape, f"{name}: "))
        # A run may have begun by tying two matrices that differ in the source.
        same = config.shape in (shape, dataclasses.replace(shape, tied=True))
        digest = start.get("model_digest")
        if not digest and (found := identity.places(before, start, out)):  # An older log has none.
            digest = identity.of_model(found[0], config)
        same = same and (not digest or digest == identity.of_model(name, config))
    if not same:
        raise UsageError(f"--resume cannot change the model, and {name} is not what {before} was.")


def run_config_from_flags(flags: argparse.Namespace) -> tuple[RunConfig, bool]:
    """And whether it is for replicas of the script, not just for hosts."""
    settings = _read_toml(flags.config, RunConfig) if flags.config is not None else {}
    settings |= flags_given(flags, RunConfig)
    settings = _checked(_after(_earlier_start(settings), settings, RunConfig), RunConfig)
    if "replicas" not in settings:
        plain = (launch.NAMES | {"out"}) - {"detach", "max_allocations", "warning_seconds"}
        if settings.get("launcher", "local") == "local" or settings.keys() - plain or flags.preload:
            raise UsageError("those options need --replicas.")
        return RunConfig(replicas=1, **settings), False
    if "fault_every" in settings:
        settings.setdefault("fault", ("kill",))
    return _usable(RunConfig(**settings)), True


def _usable(config: _Settings) -> _Settings:
    for name, place in [("--out", config.out), ("--checkpoint-dir", config.checkpoint_dir)]:
        check_utf8(name, place)
    return config


def launch_from_flags(flags: argparse.Namespace) -> dict[str, Any]:
    """Only a launcher's settings, checked. The file may be one of `viceroy train`."""
    settings = _read_toml(flags.config, Config) if flags.config is not None else {}
    chosen = {
        name: value
        for name, value in (settings | flags_given(flags, RunConfig)).items()
        if name in launch.NAMES
    }
    launch.LaunchConfig(**chosen)
    return chosen


def make_config(**settings: Any) -> Config:
    """A Config from values as a TOML file holds them, with the others chosen to suit."""
    given = _checked(settings, Config)
    if given.keys() >= _LOGGED:
        given.setdefault("data_format", 1)
    preset = _choose_model(given)
    given.setdefault("precision", preset.precision)
    given["optimizer"] = dataclasses.replace(preset.optimizer, **given.get("optimizer", {}))
    warmup = min(max(0, given.get("steps", Config.steps) // 10), 100)
    given["schedule"] = Schedule(**{"warmup_steps": warmup} | given.get("schedule", {}))
    given["diloco"] = DiLoCo(**given.get("diloco", {}))

    replicas = given.get("replicas", Config.replicas)
    procs = max(1, given.get("procs_per_replica", 1))  # Config refuses the impossible values, by name.
    micro = given.setdefault("micro_batch", _micro_batch(preset.micro_batch, procs, replicas, given))
    given.setdefault("global_batch", micro * max(MICRO_BATCHES, replicas))
    given.setdefault("seq_len", preset.seq_len)
    if "fault_every" in given:
        given.setdefault("fault", ("kill",))
    return _usable(Config(**given))


def _choose_model(given: dict[str, Any]) -> Preset:
    """Fills in the model, its shape and its tokenizer."""
    from viceroy.train.data import manifests, tokenizer  # Late, since NumPy would slow down --help.

    model, shape = given.get("model", Config.model), given.get("shape", {})
    whole = shape.keys() == get_type_hints(Shape).keys()  # As in a run's log.
    if preset := PRESETS.get(model.strip().lower()):
        given["model"] = model.strip().lower()
        if "tokenizer" not in given:
            given.update(manifests.tokenizer_of(given.get("data", ())) | given)
        if "heads" in shape:
            shape.setdefault("kv_heads", math.gcd(shape["heads"], preset.shape.kv_heads))
    elif whole or hub.could_be(model):
        preset = PRETRAINED
        given.setdefault("tokenizer", model)
        if shape and not whole:
            raise UsageError(f"[shape] cannot be set for {model}, whose weights have a shape of their own.")
        if not whole:
            shape = _checked(hub.shape_settings(model), Shape, f"{model}: ")
            given.setdefault("seq_len", min(preset.seq_len, max(1, shape["context"])))
    else:
        raise UsageError(
            f"--model must be {', '.join(PRESETS)}, a folder or a Hugging Face name, not {model!r}."
        )
    names = "tokenizer", "end_token", "split_special_tokens", "data_format"
    if words := tokenizer.load(*(given.get(name, getattr(Config, name)) for name in names)):
        shape.setdefault("vocab_size", max(preset.shape.vocab_size, -(-words.size // 64) * 64))
        if shape["vocab_size"] < words.size:
            raise UsageError(
                f"{given['tokenizer']} has {words.size:,} tokens, and the model only {shape['vocab_size']:,}."
            )
    given["shape"] = dataclasses.replace(preset.shape, **shape)
    return preset


def _micro_batch(usual: int, procs: int, replicas: int, given: Mapping[str, Any]) -> int:
    """The largest size up to the usual one that splits over the procs and leaves work for every replica."""
    sizes = range(procs, usual + procs, procs)
    if (total := given.get("global_batch")) is None:
        return sizes[-1]
    return max((size for size in sizes if total % size == 0 and total // size >= replicas), default=procs)


def _read_toml(path: str, schema: type[RunConfig]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read --config {path}: {error.strerror}.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError(f"{path} is larger than 1 MiB, the limit for --config.")
    text = "".join(decode([content], path))
    try:
        return _checked(tomllib.loads(text), schema)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _checked(table: Mapping[str, Any], schema: Any, prefix: str = "") -> dict[str, Any]:
    """The table with its keys spelled, and its values typed, as the dataclass `schema` has them."""
    types = get_type_hints(schema)
    result: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in types:
            raise UsageError(f"{prefix}{key} is not a setting{_nearest_setting(name)}")
        if name in result:
            raise UsageError(f"{prefix}{name} is set twice.")
        result[name] = _convert(prefix + name, value, types[name])
    return result


def _nearest_setting(name: str) -> str:
    places = {}
    for outer, kind in get_type_hints(Config).items():
        places[outer] = f"{outer} at the top level"
        if dataclasses.is_dataclass(kind):
            places[outer] = f"[{outer}]"
            places |= {inner: f"{inner} under [{outer}]" for inner in get_type_hints(kind)}
    places["learning_rate"] = places["lr"]
    nearest = difflib.get_close_matches(name, places, n=1)
    return f"; did you mean {places[nearest[0]]}?" if nearest else "."


def _convert(name: str, value: Any, kind: Any) -> Any:
    if dataclasses.is_dataclass(kind):
        if not isinstance(value, Mapping):
            raise UsageError(f"{name} must be a table, [{name}], not {value!r}.")
        return _checked(value, kind, f"{name}.")
    if get_origin(kind) is Literal:
        return _choose(name, value, get_args(kind))
    if get_origin(kind) is tuple:
        item, more = get_args(kind)
        if isinstance(value, str | Path) and more is ...:
            value = [value] if item is str else str(value).split(",")  # A path may hold a comma.
            try:
                value = [float(each) for each in value] if item is float else value
            except ValueError:
                raise UsageError(
                    f"{name} must be numbers parted by commas, not {','.join(value)!r}."
                ) from None
        if not isinstance(value, list | tuple) or (more is not ... and len(value) != 2):
            raise UsageError(
                f"{name} must be a list{'' if more is ... else ' of two numbers'}, not {value!r}."
            )
        return tuple(_convert(name, each, item) for each in value)
    if kind == int | str:
        text = value.strip().lower() if isinstance(value, str) else str(_convert(name, value, int))
        return (int(text) or "off") if re.fullmatch("[0-9]{1,18}", text) else text
    if name.endswith(("checkpoint-dir", "checkpoint_dir")) and isinstance(value, str | Path):
        return str(Location.of(os.path.expanduser(_convert("The checkpoints' folder", value, str))))
    if kind is Path and isinstance(value, str) and is_url(value):
        raise UsageError(f"{name} must be a folder, not the URL {value}. Give that as --checkpoint-dir.")
    if kind in (str, Path) and isinstance(value, str | Path):
        if not str(value) or "\0" in str(value):
            raise UsageError(f"{name} cannot be {value!r}.")
        return str(value) if kind is str else Path(os.path.expanduser(value)).absolute()
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if type(value) is not kind:  # Not isinstance: true is no number.
        raise UsageError(f"{name} must be {_KINDS[kind]}, not {value!r}.")
    return value


def _choose(name: str, value: Any, choices: Iterable[str]) -> str:
    *others, last = choices
    choice = str(value).strip().lower()
    if choice not in (*others, last):
        raise UsageError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
    return choice
