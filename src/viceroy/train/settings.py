"""From the flags and the TOML file of `viceroy train` to a `Config`."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.runlog.events import Json
from viceroy.settings.flags import flags_given
from viceroy.settings.parsing import checked, read_toml
from viceroy.settings.schema import declarations
from viceroy.train import hub, identity, resuming
from viceroy.train.config import MICRO_BATCHES, PRESETS, PRETRAINED, Config, DiLoCo, Preset, Schedule, Shape

# Only a run's log has all of these.
_LOGGED = {"resume", "out", "fault_every", "text_field", "mix", "tensor_parallel", "shape", "diloco"}


def from_flags(flags: argparse.Namespace) -> Config:
    """The settings of `viceroy train`. Flags win over the file, and the file over a resumed run."""
    settings = read_toml(flags.config, Config)
    given = settings | flags_given(flags, Config)
    settings = resuming.with_earlier_settings(start := resuming.resumed_start(given), given, Config)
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


def _check_model(name: str, start: Json, out: Path) -> None:
    before, config = start["config"]["model"], Config.as_logged(start["config"])
    if before in PRESETS or name.strip().lower() in PRESETS:
        same = name.strip().lower() == before
    elif name == before and not identity.exists(name):
        same = True  # The checkpoint has the weights, so none are fetched or looked for.
    else:
        shape = Shape(**checked(hub.shape_settings(name), Shape, f"{name}: "))
        # A run may have begun by tying two matrices that differ in the source.
        same = config.shape in (shape, dataclasses.replace(shape, tied=True))
        digest = start.get("model_digest")
        if not digest and (found := identity.places(before, start, out)):  # An older log has none.
            digest = identity.of_model(found[0], config)
        same = same and (not digest or digest == identity.of_model(name, config))
    if not same:
        raise UsageError(f"--resume cannot change the model, and {name} is not what {before} was.")


def make_config(**settings: Any) -> Config:
    """A Config from values as a TOML file holds them, with the others chosen to suit."""
    given = checked(settings, Config)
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
    return Config(**given)


def _choose_model(given: dict[str, Any]) -> Preset:
    """Fills in the model, its shape and its tokenizer."""
    from viceroy.train.data import manifests, tokenizer  # Late, since NumPy would slow down --help.

    model, shape = given.get("model", Config.model), given.get("shape", {})
    whole = shape.keys() == declarations(Shape).keys()  # As in a run's log.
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
            shape = checked(hub.shape_settings(model), Shape, f"{model}: ")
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
