"""What `--resume` takes from the run that it continues."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from viceroy._base.text import printable
from viceroy._base.usage import UsageError
from viceroy.job._trait import say
from viceroy.runlog import events, wording
from viceroy.runlog.events import Event
from viceroy.settings.run import RunConfig
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import Location, is_url, retried
from viceroy.train import identity
from viceroy.train.config import Config

_TERM_SHIFT = 32
_DESCRIPTION = "run.json"  # In a --checkpoint-dir: the newest `run_started`, for a resume with no log.
# These suit one launch, and are not carried over to the next.
_OF_THE_DAY = {"workers", "hosts_per_replica", "credentials", "fault", "fault_every", "out", "resume"}
# These give the checkpoint its meaning.
_FIXED = ["shape", "seed", "seq_len", "sync", "sync_every", "diloco"]
# These may change: the loop takes them from the settings at every step, and never from a checkpoint.
_TUNED = ["optimizer", "schedule"]


def _logged(out: Path, kind: str | None) -> Event:
    """The last such event. Empty if there is none."""
    try:
        return events.last_event(out, kind) or {}
    except OSError as error:
        raise UsageError(f"Cannot read the run in {out}: {error.strerror}.") from None


@contextlib.contextmanager
def _using(place: object) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each store's library has errors of its own.
        raise UsageError(f"Cannot use {place} for checkpoints: {checkpoint_store.describe(error)}.") from None


def checkpoints(config: RunConfig) -> list[Location]:
    with _using(config.checkpoints):
        return retried(lambda: checkpoint_store.published(config.checkpoints))


def last_start(out: Path, checkpoint_dir: str) -> Event | None:
    start = None
    if checkpoint_dir:
        with _using(checkpoint_dir), contextlib.suppress(FileNotFoundError):
            start = json.loads(retried((Location.of(checkpoint_dir) / _DESCRIPTION).read_bytes))
    start = start or _logged(out, "run_started") or None
    if start and start["format"] > events.FORMAT:
        raise UsageError(f"The run in {out} needs a newer Viceroy.")
    return start


def describe_run(config: RunConfig, about: Event) -> None:
    if config.checkpoint_dir:
        start = {"event": "run_started", "format": events.FORMAT, "config": config.as_dict(), **about}
        with _using(config.checkpoints):
            retried(lambda: (config.checkpoints / _DESCRIPTION).write_bytes(json.dumps(start).encode()))


def earlier_settings(start: Event, out: Path) -> dict[str, Any]:
    settings = {name: value for name, value in start["config"].items() if name not in _OF_THE_DAY}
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


def check_free(config: RunConfig) -> None:
    events.check_free(config.out)
    if config.checkpoint_dir and checkpoints(config):
        raise UsageError(
            f"{config.checkpoints} already holds checkpoints; choose another --checkpoint-dir, or --resume."
        )


def check_checkpoint(config: RunConfig) -> None:
    """Touches nothing: the lighthouse sets the damaged ones aside."""
    cause = None
    for path in reversed(checkpoints(config)):
        with _using(path):
            try:
                checkpoint_store.verify(path)
                return
            except checkpoint_store.Damaged as error:
                cause = str(error)
            except ValueError as error:
                raise UsageError(f"{error}.") from None
    if cause:
        raise UsageError(f"Cannot resume the run in {config.out}: {cause}.")
    start = last_start(config.out, "")
    before = dataclasses.replace(
        config, checkpoint_dir=start["config"].get("checkpoint_dir", "") if start else ""
    )
    if before.checkpoints != config.checkpoints and checkpoints(before):
        raise UsageError(
            f"The run's checkpoints are in {before.checkpoints}; copy one to {config.checkpoints} first."
        )


def going_on(config: RunConfig) -> RunConfig:
    """The same run, from its newest checkpoint or else from the start."""
    if checkpoints(config):
        return dataclasses.replace(config, resume=True)
    say(printable(f"{config.checkpoints} holds no checkpoint, so the run starts from step 0"))
    if (model := events.model_path(config.out)).exists():
        kept = model.parent.rename(model.parent.with_name(f"model-{time.strftime('%Y%m%d-%H%M%S')}"))
        say(printable(f"the earlier model is kept in {kept}"))
    return dataclasses.replace(config, resume=False)


def _changes(start: Event, config: Config, names: list[str]) -> dict[str, list[Any]]:
    """Each setting's old and new value. Those that are newer than the run had their defaults then."""
    now, defaults = (json.loads(json.dumps(each.as_dict())) for each in (config, Config()))
    pairs: dict[str, list[Any]] = {}
    for name in names:
        if isinstance(then := start["config"][name], dict):
            pairs |= {f"{name}.{k}": [then.get(k, defaults[name][k]), v] for k, v in now[name].items()}
        else:
            pairs[name] = [then, now[name]]
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def check_same_job(config: Config, inputs: Event) -> Event:
    """Returns the last start. `inputs` is from `identity.of_data`."""
    if not (start := last_start(config.out, config.checkpoint_dir)):
        raise UsageError(f"Nothing tells which run the checkpoints in {config.checkpoints} are of.")
    if what := identity.difference(start, inputs):
        raise UsageError(f"--resume needs the {what} that the run in {config.out} began with.")
    for name, (then, _) in _changes(start, config, _FIXED).items():
        if name != "diloco.outer_lr":
            raise UsageError(f"--resume cannot change {name}, which was {json.dumps(then)}.")
    reached = [checkpoint_store.step_of(path) for path in checkpoints(config)[-1:]]
    if config.steps < (step := max([*reached, _logged(config.out, "run_finished").get("step", 0)])):
        raise UsageError(f"The run in {config.out} has reached step {step}; give a higher --steps.")
    return start


def tell_changes(config: Config) -> None:
    """Logs and prints how the learning rate and its like differ from those of the last start."""
    start = last_start(config.out, config.checkpoint_dir)
    names = [*_TUNED, "diloco", *["steps"] * (config.schedule.decay != "none")]  # A decay ends with the run.
    if start and (changes := _changes(start, config, names)):
        with contextlib.closing(events.EventLog(config.out)) as log:
            say(wording.news(log.append({"event": "settings_changed", "settings": changes})) or "")


def has_finished(config: Config) -> bool:
    """Whether just this run has ended with its model, so that a scheduler's repeated command has no work."""
    last = _logged(config.out, None)
    if not last or (last["event"], last.get("step")) != ("run_finished", config.steps):
        return False
    return events.model_path(config.out).exists()


def next_term(out: Path) -> int:
    """Terms only rise, so the last ones tell."""
    committed = _logged(out, "commit").get("epoch", 0) >> _TERM_SHIFT
    return int(max(committed, _logged(out, "rebuilt").get("term", 0))) + 1
