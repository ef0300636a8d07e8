"""From the flags and the TOML file of `viceroy train` to a `Config`."""

import argparse
import contextlib
import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from viceroy._base.usage import UsageError, within
from viceroy.runlog.events import Json
from viceroy.settings.flags import flags_given
from viceroy.settings.parsing import checked, read_toml
from viceroy.train import choosing, hub, identity, resuming
from viceroy.train.config import MICRO_BATCHES, PRESETS, Config, DiLoCo, Export, Schedule, Shape
from viceroy.train.shorthands import Given, expanded, overridden

if TYPE_CHECKING:
    from viceroy.train.data import Corpus

# Only a run's log has all of these.
_LOGGED = {"resume", "out", "fault_every", "text_field", "mix", "tensor_parallel", "shape", "diloco"}


def from_flags(flags: argparse.Namespace) -> Config:
    """The settings of `viceroy train`. Flags win over the file, and the file over a resumed run."""
    given = overridden(expanded(read_toml(flags.config, Given)), expanded(flags_given(flags, Given)))
    if given.keys() >= {"steps", "epochs"} and given["epochs"]:
        raise UsageError("--steps and --epochs both say how long to train; give one of them.")
    settings = resuming.with_earlier_settings(start := resuming.resumed_start(given), given, Config)
    if not start:
        config = _pinned(settings)
        is_open = config.is_fine_tuning and config.data and not given.keys() & {"steps", "epochs"}
        # A fixed number of steps would pass over a small set of conversations dozens of times.
        return _for_epochs(config, 1.0, given) if is_open and _corpus(config).has_conversations else config
    resuming.check_same_adapter(start, given)
    if "model" in given:
        _check_model(given["model"], start, settings["out"])
        if "architecture" in settings and given["model"] != start["config"]["model"]:
            settings["architecture"] = settings["architecture"] | {
                "revision": hub.revision_of(given["model"])
            }
    if given.get("precision") == "fp8" != start["config"]["precision"] and "compile" not in given:
        settings["compile"] = True
    if "steps" in given:
        settings["epochs"] = 0
    config = _with_the_runs_files(settings, start, given)
    before = Config.as_logged(start["config"])
    if not config.epochs or (config.epochs, config.step_samples) == (before.epochs, before.step_samples):
        return config
    return _for_epochs(config, config.epochs, settings, *resuming.progress(config))


def _pinned(settings: dict[str, Any]) -> Config:
    """For a new run. Each of its later starts, and each host, reads what it reads now."""
    from viceroy.train.data import remote, tokenizer  # Late, since NumPy would slow down --help.

    config = make_config(**settings | {"pins": tuple(remote.new_pins(settings.get("data", ())))})
    if config.pretrained and not config.uses_transformers and (revision := hub.revision_of(config.model)):
        config = dataclasses.replace(config, pins=(*config.pins, f"model {config.model}={revision}"))
    return dataclasses.replace(config, pins=(*config.pins, *tokenizer.new_pins(config)))


def _corpus(config: Config) -> "Corpus":
    from viceroy.train.data import prepare  # Late, since NumPy would slow down --help.

    return prepare(config)


def _with_the_runs_files(settings: dict[str, Any], start: Json, given: dict[str, Any]) -> Config:
    first, *others = (settings | each for each in identity.whereabouts(start, given))
    for each in (
        (first, *others) if others else ()
    ):  # Only their contents tell which of the files are the run's.
        with contextlib.suppress(UsageError):
            config = make_config(**each)
            if not identity.difference(start, identity.of_data(config, _corpus(config))):
                return config
    return make_config(**first)


def _check_model(name: str, start: Json, out: Path) -> None:
    before, config = start["config"]["model"], Config.as_logged(start["config"])
    if before in PRESETS or name.strip().lower() in PRESETS:
        same = name.strip().lower() == before
    elif name == before and not identity.exists(name):
        same = True  # The checkpoint has the trained weights, so none are fetched or looked for.
    elif config.uses_transformers:
        same = start.get("model_digest") == identity.of_model(name, config)
    elif same := bool(table := hub.shape_settings(name, trust_remote_code=False)):
        shape = Shape(**checked(table, Shape, f"{name}: "))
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
    given = expanded(checked(settings, Given))
    if given.keys() >= _LOGGED:
        given.setdefault("data_format", 1)
    is_new, values = not choosing.is_described(given), dict(given)
    preset = choosing.choose_model(values)
    if values.setdefault("precision", preset.precision) == "fp8":
        choosing.require("fp8", "--precision fp8", "torchao")
        values.setdefault("compile", True)  # Uncompiled, its scaling costs more than its products save.
    if values.get("lora"):
        values.setdefault("lora_alpha", 2.0 * values["lora"])
    values["optimizer"] = dataclasses.replace(preset.optimizer, **given.get("optimizer", {}))
    values["schedule"] = _schedule(given, given.get("steps", Config.steps))
    values["diloco"] = DiLoCo(**given.get("diloco", {}))
    values["export"] = Export(**values.get("export", {}))
    values.pop("warmup", None)

    replicas = given.get("replicas", Config.replicas)
    procs = max(1, given.get("procs_per_replica", 1))  # Config refuses the impossible values, by name.
    micro = values.setdefault("micro_batch", _micro_batch(preset.micro_batch, procs, replicas, given))
    values.setdefault("global_batch", micro * max(MICRO_BATCHES, replicas))
    values.setdefault("seq_len", preset.seq_len)
    if "fault_every" in given:
        values.setdefault("fault", ("kill",))
    config = Config(**values)
    if config.lora and is_new:
        from viceroy.train.models.examine import with_adapter  # Late, since it imports torch.

        config = with_adapter(config)
    return _for_epochs(config, config.epochs, given) if config.epochs and "steps" not in given else config


def _schedule(given: Mapping[str, Any], steps: int) -> Schedule:
    table = {"warmup_steps": min(max(0, steps // 10), 100)} | given.get("schedule", {})
    if (warmup := given.get("warmup")) is not None:
        table["warmup_steps"] = math.ceil(round(warmup * steps, 6) if warmup < 1 else warmup)
    return Schedule(**table)


def _for_epochs(
    config: Config, epochs: float, given: Mapping[str, Any], step: int = 0, samples: int = 0
) -> Config:
    """With the steps that end those passes over the data, for a run that is at that step and sample."""
    left = math.ceil(round(epochs * _corpus(config).samples_per_epoch, 6)) - samples
    steps = step + -(-left // config.step_samples)
    if steps < step:
        raise UsageError(f"The run in {config.out} is past {epochs:g} epochs; give a higher --epochs.")
    within(f"The steps of --epochs {epochs:g}", steps, 1, 10**9)
    return dataclasses.replace(config, epochs=epochs, steps=steps, schedule=_schedule(given, steps))


def _micro_batch(usual: int, procs: int, replicas: int, given: Mapping[str, Any]) -> int:
    """The largest size up to the usual one that splits over the procs and leaves work for every replica."""
    sizes = range(procs, usual + procs, procs)
    if (total := given.get("global_batch")) is None:
        return sizes[-1]
    return max((size for size in sizes if total % size == 0 and total // size >= replicas), default=procs)
