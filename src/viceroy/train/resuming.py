"""What `--resume` takes from the run that it continues."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from viceroy.ft import shelf
from viceroy.ft.storage import Location, retried
from viceroy.job._trait import say
from viceroy.train import events
from viceroy.train.config import Config
from viceroy.train.events import Event
from viceroy.train.fleet import Fleet
from viceroy.train.limits import UsageError
from viceroy.train.text import printable

_TERM_SHIFT = 32
_DESCRIPTION = "run.json"  # In a --checkpoint-dir: the newest `run_started`, for a resume with no log.
# These suit one launch, and are not carried over to the next.
_OF_THE_DAY = {"workers", "hosts_per_replica", "credentials", "fault", "fault_every", "out", "resume"}
# These give the checkpoint its meaning.
_FIXED = ["shape", "seed", "seq_len", "sync", "sync_every", "diloco", "optimizer"]


def logged(out: Path, *kinds: str) -> Iterator[Event]:
    try:
        with events.log_path(out).open(encoding="utf-8", errors="replace") as log:
            for line in log:
                try:
                    if any(f'"event": "{kind}"' in line for kind in kinds):
                        yield json.loads(line)
                except ValueError:
                    continue  # It was cut off.
    except FileNotFoundError:
        return
    except OSError as error:
        raise UsageError(f"Cannot read the run in {out}: {error.strerror}.") from None


@contextlib.contextmanager
def _using(place: object) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # Each store's library has errors of its own.
        raise UsageError(f"Cannot use {place} for checkpoints: {shelf.describe(error)}.") from None


def checkpoints(fleet: Fleet) -> list[Location]:
    with _using(fleet.checkpoints):
        return retried(lambda: shelf.published(fleet.checkpoints))


def _last_start(out: Path, checkpoint_dir: str) -> Event | None:
    start = None
    if checkpoint_dir:
        with _using(checkpoint_dir), contextlib.suppress(FileNotFoundError):
            start = json.loads(retried((Location.of(checkpoint_dir) / _DESCRIPTION).read_bytes))
    start = start or next(reversed(list(logged(out, "run_started"))), None)
    if start and start["format"] > events.FORMAT:
        raise UsageError(f"The run in {out} needs a newer Viceroy.")
    return start


def describe_run(fleet: Fleet, about: Event) -> None:
    if fleet.checkpoint_dir:
        start = {"event": "run_started", "format": events.FORMAT, "config": fleet.as_dict(), **about}
        with _using(fleet.checkpoints):
            retried(lambda: (fleet.checkpoints / _DESCRIPTION).write_bytes(json.dumps(start).encode()))


def earlier_settings(out: Path, checkpoint_dir: str) -> dict[str, Any]:
    """Empty if there was no earlier run."""
    start = _last_start(out, checkpoint_dir)
    settings = {
        name: value for name, value in (start["config"] if start else {}).items() if name not in _OF_THE_DAY
    }
    if (
        settings.get("checkpoint_every") == 0
    ):  # It was the default. One that is turned off is logged as "off".
        del settings["checkpoint_every"]
    return settings


def check_free(fleet: Fleet) -> None:
    events.check_free(fleet.out)
    if fleet.checkpoint_dir and checkpoints(fleet):
        raise UsageError(
            f"{fleet.checkpoints} already holds checkpoints; choose another --checkpoint-dir, or --resume."
        )


def check_checkpoint(fleet: Fleet) -> None:
    """Touches nothing: the lighthouse sets the damaged ones aside."""
    cause = None
    for path in reversed(checkpoints(fleet)):
        with _using(path):
            try:
                shelf.verify(path)
                return
            except shelf.Damaged as error:
                cause = str(error)
            except ValueError as error:
                raise UsageError(f"{error}.") from None
    if cause:
        raise UsageError(f"Cannot resume the run in {fleet.out}: {cause}.")
    start = _last_start(fleet.out, "")
    before = dataclasses.replace(
        fleet, checkpoint_dir=start["config"].get("checkpoint_dir", "") if start else ""
    )
    if before.checkpoints != fleet.checkpoints and checkpoints(before):
        raise UsageError(
            f"The run's checkpoints are in {before.checkpoints}; copy one to {fleet.checkpoints} first."
        )


def going_on(fleet: Fleet) -> Fleet:
    """The same run, from its newest checkpoint or else from the start."""
    if checkpoints(fleet):
        return dataclasses.replace(fleet, resume=True)
    say(printable(f"{fleet.checkpoints} holds no checkpoint, so the run starts from step 0"))
    if (model := events.model_path(fleet.out)).exists():
        kept = model.parent.rename(model.parent.with_name(f"model-{time.strftime('%Y%m%d-%H%M%S')}"))
        say(printable(f"the earlier model is kept in {kept}"))
    return dataclasses.replace(fleet, resume=False)


def check_same_job(config: Config, data: str) -> None:
    start, now = _last_start(config.out, config.checkpoint_dir), json.loads(json.dumps(config.as_dict()))
    defaults = json.loads(json.dumps(Config().as_dict()))
    if not start:
        raise UsageError(f"Nothing tells which run the checkpoints in {config.checkpoints} are of.")
    if start.get("data") != data:
        raise UsageError(f"--resume needs the data that the run in {config.out} began with.")
    for name in _FIXED:
        # Settings that are newer than the run had their defaults then.
        then, default = start["config"][name], defaults[name]
        if (default | then if isinstance(then, dict) else then) != now[name]:
            raise UsageError(f"--resume cannot change {name}, which was {json.dumps(start['config'][name])}.")
    if config.steps < (step := max(shelf.step_of(checkpoints(config)[-1]), _finished_at(config.out))):
        raise UsageError(f"The run in {config.out} has reached step {step}; give a higher --steps.")


def _finished_at(out: Path) -> int:
    return max((event["step"] for event in logged(out, "run_finished")), default=0)


def has_finished(config: Config) -> bool:
    """Whether just this run has ended with its model, so that a scheduler's repeated command has no work."""
    last = events.last_event(config.out)
    if not last or (last["event"], last.get("step")) != ("run_finished", config.steps):
        return False
    return events.model_path(config.out).exists()


def next_term(out: Path) -> int:
    terms = (
        event.get("term", event.get("epoch", 0) >> _TERM_SHIFT) for event in logged(out, "commit", "rebuilt")
    )
    return int(max(terms, default=0)) + 1
