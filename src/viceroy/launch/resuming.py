"""What any run needs from its folder and its checkpoints before it starts, or goes on with `--resume`."""

import contextlib
import dataclasses
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.runlog import events, folder
from viceroy.runlog.summary import last_event
from viceroy.settings.run import RunConfig
from viceroy.storage import checkpoint_store
from viceroy.storage.locations import Location, retried

E = TypeVar("E", bound=events.Event)

_TERM_SHIFT = 32
_DESCRIPTION = "run.json"  # In a --checkpoint-dir: the newest `run_started`, for a resume with no log.


def logged(out: Path, kind: type[E]) -> E | None:
    """The log's last event of that class. Raises UsageError if the log cannot be read."""
    try:
        return last_event(out, kind)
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
    """The run's published checkpoints, the oldest first."""
    with _using(config.checkpoints):
        return retried(lambda: checkpoint_store.published(config.checkpoints))


def last_start(out: Path, checkpoint_dir: str) -> events.Json | None:
    """The fields of the run's newest `run_started`, most of which only its workload understands."""
    start = None
    if checkpoint_dir:
        with _using(checkpoint_dir), contextlib.suppress(FileNotFoundError):
            start = json.loads(retried((Location.of(checkpoint_dir) / _DESCRIPTION).read_bytes))
    if not start and (event := logged(out, events.RunStarted)):
        start = events.to_json(event)
    if start and start["format"] > events.FORMAT:
        raise UsageError(f"The run in {out} needs a newer Viceroy.")
    return start


def describe_run(config: RunConfig, start: events.RunStarted) -> None:
    """Keeps the event beside checkpoints that lie outside the run's folder."""
    if config.checkpoint_dir:
        fields = {name: value for name, value in events.to_json(start).items() if name != "time"}
        with _using(config.checkpoints):
            retried(lambda: (config.checkpoints / _DESCRIPTION).write_bytes(json.dumps(fields).encode()))


def check_free(config: RunConfig) -> None:
    """Raises UsageError if a new run would mix with an earlier one."""
    folder.check_free(config.out)
    if config.checkpoint_dir and checkpoints(config):
        raise UsageError(
            f"{config.checkpoints} already holds checkpoints; choose another --checkpoint-dir, or --resume."
        )


def check_checkpoint(config: RunConfig) -> None:
    """Raises UsageError if the run's checkpoints are all damaged, or are elsewhere. It changes nothing."""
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
    for model in filter(
        folder.has_weights, (folder.model_folder(config.out), folder.merged_folder(config.out))
    ):
        kept = model.rename(model.with_name(f"{model.name}-{time.strftime('%Y%m%d-%H%M%S')}"))
        say(printable(f"the earlier model is kept in {kept}"))
    return dataclasses.replace(config, resume=False)


def next_term(out: Path) -> int:
    """A lighthouse term above all that the log has seen. Terms only rise, so the last events tell."""
    commit, rebuilt = logged(out, events.Commit), logged(out, events.Rebuilt)
    return max(commit.epoch >> _TERM_SHIFT if commit else 0, rebuilt.term if rebuilt else 0) + 1
