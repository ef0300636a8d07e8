"""What `--resume` takes from the run that it continues, and what it refuses to change."""

import contextlib
import json
from pathlib import Path
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.launch.resuming import checkpoints, last_start, logged
from viceroy.runlog import events
from viceroy.runlog.events import Json
from viceroy.runlog.folder import has_weights, merged_folder, model_folder
from viceroy.settings.run import RunConfig
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import is_url
from viceroy.train import identity
from viceroy.train.config import Config

# These suit one launch, and are not carried over to the next.
_OF_ONE_LAUNCH = {"workers", "hosts_per_replica", "credentials", "fault", "fault_every", "out", "resume"}
_OF_ONE_LAUNCH |= {"trust_remote_code"}  # A log from elsewhere must not be able to ask for it.
# These give the checkpoint its meaning.
_FIXED = ["shape", "seed", "seq_len", "sync", "sync_every", "diloco", "pack"]
_OF_ADAPTER = ["lora", "lora_alpha", "lora_targets"]
# These may change: the loop takes them from the settings at every step, and never from a checkpoint.
_TUNED = ["optimizer", "schedule"]


def earlier_settings(start: Json, out: Path) -> dict[str, Any]:
    """Those of that start that carry over to the next launch, in the run's folder as it lies now."""
    settings = {name: value for name, value in start["config"].items() if name not in _OF_ONE_LAUNCH}
    if "model" in settings:
        settings.setdefault("data_format", 1)
    then = start["config"]
    unencrypted = then.get("hosts_per_replica", 1) > 1 or then.get("credentials") == "trust_all_connections"
    if unencrypted and settings.get("bulk") == "tls":  # Release 0.1 logged its default so.
        del settings["bulk"]
    if (place := settings.get("checkpoint_dir")) and not is_url(place):
        if Path(place).is_relative_to(before := start["config"]["out"]):
            settings["checkpoint_dir"] = str(out / Path(place).relative_to(before))
        else:  # It may have moved with the run's folder.
            settings["checkpoint_dir"] = [*identity.places(place, start, out), place][0]
    if (
        settings.get("checkpoint_every") == 0
    ):  # It was the default. One that is turned off is logged as "off".
        del settings["checkpoint_every"]
    return settings


def resumed_start(settings: dict[str, Any]) -> Json | None:
    """The `run_started` of the run that those settings resume, if they resume one."""
    if not settings.get("resume"):
        return None
    if "out" not in settings:
        raise UsageError("--resume needs --out, the folder of the run to go on with.")
    return last_start(settings["out"], settings.get("checkpoint_dir", ""))


def with_earlier_settings(
    start: Json | None, settings: dict[str, Any], schema: type[RunConfig]
) -> dict[str, Any]:
    """Those settings, with that start's as their defaults. Raises UsageError if another command made it."""
    if not start:
        return settings
    earlier = earlier_settings(start, settings["out"])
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
    tables = {
        name: earlier.get(name, {}) | table for name, table in settings.items() if isinstance(table, dict)
    }
    return earlier | settings | tables


def _changes(start: Json, config: Config, names: list[str]) -> dict[str, list[Any]]:
    """Each setting's old and new value. Those that are newer than the run had their defaults then."""
    now, defaults = (json.loads(json.dumps(each.as_dict())) for each in (config, Config()))
    pairs: dict[str, list[Any]] = {}
    for name in names:
        if name not in now:  # A model of `transformers` has no shape.
            continue
        if isinstance(then := start["config"].get(name, defaults[name]), dict):
            pairs |= {f"{name}.{k}": [then.get(k, defaults[name][k]), v] for k, v in now[name].items()}
        else:
            pairs[name] = [then, now[name]]
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def check_same_adapter(start: Json, given: dict[str, Any]) -> None:
    """Raises UsageError if those settings ask for another adapter than that start had, or for a first one."""
    for name in _OF_ADAPTER:
        then = start["config"].get(name, getattr(Config, name))
        if name in given and (
            set(given[name]) != set(then) if name == "lora_targets" else given[name] != then
        ):
            raise UsageError(f"--resume cannot change {name}, which was {json.dumps(then)}.")


def check_same_source(config: Config, start: Json) -> None:
    """No checkpoint has the frozen weights, so the source must still be there and be the same."""
    if config.lora and identity.of_model(config.model, config) != start["model_digest"]:
        raise UsageError(
            f"--resume needs the weights that {config.model} had when the run began; give --model."
        )


def progress(config: Config) -> tuple[int, int]:
    """The step of the newest checkpoint, and how many samples it has been trained on."""
    for checkpoint in reversed(checkpoints(config)):
        with contextlib.suppress(checkpoint_store.Damaged):
            return checkpoint_store.step_of(checkpoint), checkpoint_store.samples_in(checkpoint)
    return 0, 0


def check_same_job(config: Config, inputs: Json) -> Json:
    """Returns the last start. `inputs` is from `identity.of_data`."""
    if not (start := last_start(config.out, config.checkpoint_dir)):
        raise UsageError(f"Nothing tells which run the checkpoints in {config.checkpoints} are of.")
    for name, (then, _) in _changes(start, config, _FIXED).items():
        if name != "diloco.outer_lr":
            raise UsageError(f"--resume cannot change {name}, which was {json.dumps(then)}.")
    if what := identity.difference(start, inputs):
        raise UsageError(f"--resume needs the {what} that the run in {config.out} began with.")
    reached = [checkpoint_store.step_of(path) for path in checkpoints(config)[-1:]]
    finished = logged(config.out, events.RunFinished)
    if config.steps < (step := max([*reached, finished.step if finished else 0])):
        raise UsageError(f"The run in {config.out} has reached step {step}; give a higher --steps.")
    return start


def changed_settings(config: Config, start: Json) -> events.SettingsChanged | None:
    """How the learning rate and its like differ from those of that start, if they do."""
    names = [*_TUNED, "diloco", *["steps"] * (config.schedule.decay != "none")]  # A decay ends with the run.
    changes = {name: (old, new) for name, (old, new) in _changes(start, config, names).items()}
    return events.SettingsChanged(changes) if changes else None


def has_finished(config: Config) -> bool:
    """Whether just this run has ended with its model, so that a scheduler's repeated command has no work."""
    last = logged(config.out, events.Event)
    if not isinstance(last, events.RunFinished) or last.step != config.steps:
        return False
    start = last_start(config.out, config.checkpoint_dir)
    if start and _changes(start, config, ["export", "merge"]):  # The model is wanted in another form.
        return False
    return all(map(has_weights, [model_folder(config.out), *[merged_folder(config.out)] * config.merge]))
