"""`viceroy status`, `attach` and `stop`. They go by the run's folder, so they work wherever that is seen."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.launch import occupancy
from viceroy.launch.allocation import Allocation
from viceroy.runlog import events, summary, wording
from viceroy.runlog.folder import is_run, program_path, stop_path
from viceroy.runlog.reader import Reader
from viceroy.runlog.status import Status
from viceroy.runlog.timeline import Timeline
from viceroy.runlog.view import PlainView, View

OpenView = Callable[[events.RunStarted, Status, Iterable[str]], View]
"""Makes the view for a launch, from where that stands and its latest news."""

_POLL_SECONDS = 0.2
_ASK_SECONDS = 2.0  # Between two queries of a scheduler.
_STOP_SECONDS = 1800.0
_RELEASE_SECONDS = 60.0


@contextlib.contextmanager
def _for_run(out: Path) -> Iterator[None]:
    if not is_run(out):
        raise UsageError(f"There is no run in {out}.")
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise UsageError(f"{error}.") from None


@dataclass
class Review:
    """What `viceroy status` says of a run."""

    state: str
    going: bool
    step: int | None = None
    replicas: dict[int, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)
    """What is said after the state."""
    whole: bool = True
    """Whether all of the log has been taken into account."""
    timeline: Timeline = field(default_factory=Timeline)


def review(out: Path) -> Review:
    """Its effort has a bound, so a long log that has no summary yet takes several calls to be read whole."""
    with _for_run(out):
        going, allocation, known = occupancy.is_going(out), Allocation.saved(out), summary.stored(out)
        if not known.advance(out, summary.BRIEF):
            known.leap(out, with_settings=going)
        start, last, commit = (
            known.last(events.RunStarted),
            known.last(events.Event),
            known.last(events.Commit),
        )
        if start and start.format != events.FORMAT:
            raise UsageError(f"The log in {out} has a format that this release cannot read.")
        between = last is None or isinstance(last, events.Requeued | events.RunEnded)
        waiting = between or (allocation is not None and allocation.is_queued())
        state = summary.outcome(out)[0] if not going else "Waiting for machines" if waiting else "Running"
        step = commit.step if commit else 0
        replicas, lines = {}, [f"step {step}"]
        if (status := known.status) and state == "Running":
            replicas = status.states
            described = ", ".join(f"{number} {text}" for number, text in status.described().items())
            lines = [wording.progress(status), f"replicas: {described}"]
        if allocation:
            lines.append(printable(allocation.describe()))
        if (
            start
            and (start.launcher != "local" or start.config.get("workers"))
            and not Allocation.class_for(start.launcher or "local").starts_watchdog
            and state == "Running"
            and program_path(out).exists()
            and not occupancy.has_host_watchdogs(out)
        ):
            lines.append("No host sees this folder, so the run depends on the machine that started it.")
        if allocation and not going:
            lines.append("`viceroy stop` releases what is left of it.")
        if known.unread:
            lines.append(
                f"{known.unread / 1e6:,.1f} MB of the log are not summed up yet, so their faults are missing."
                " Each `viceroy status` reads on, and `viceroy attach` reads all."
            )
    return Review(state, going, step, replicas, lines, not known.unread, known.timeline)


def attach(out: Path, open_view: OpenView) -> int:
    """Shows a run until it ends, and returns its exit status."""
    asked, going = 0.0, True
    view: View | None = None
    with _for_run(out), contextlib.ExitStack() as stack:
        known = summary.whole(out)
        reader = Reader(out, known.offset)
        if (start := known.last(events.RunStarted)) and known.status:
            view = stack.enter_context(contextlib.closing(open_view(start, known.status, known.news)))
        while going:
            if time.monotonic() - asked > _ASK_SECONDS:
                asked, going = time.monotonic(), occupancy.is_going(out)
            for event in reader:
                if isinstance(event, events.RunStarted):
                    stack.close()
                    view = stack.enter_context(contextlib.closing(open_view(event, Status(event.config), ())))
                if view:
                    view.on_event(event)
            time.sleep(_POLL_SECONDS * going)
    words, code = summary.outcome(out)
    say(words) if view is None or isinstance(view, PlainView) else view.summary()
    return code


def stop(out: Path) -> int:
    """Stops a run with a checkpoint, and releases its machines. The status is 1 if that stop has failed."""
    with _for_run(out):
        deadline, asked = time.monotonic() + _STOP_SECONDS, False
        while occupancy.is_going(out) and not (
            (allocation := Allocation.saved(out)) and allocation.is_queued()
        ):
            if not asked:
                stop_path(out).touch()
            if time.monotonic() > deadline:
                raise RuntimeError(f"the run has not stopped within {_STOP_SECONDS:g} s")
            asked = True
            time.sleep(_ASK_SECONDS if allocation and allocation.tracks_run else _POLL_SECONDS)
        deadline = time.monotonic() + _RELEASE_SECONDS * asked
        while (
            (allocation := Allocation.saved(out))
            and not allocation.can_release
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)  # Then only the run itself can release its machines.
        occupancy.release_leftovers(out)
        checkpoint = summary.last_event(out, events.Checkpoint)
        words, status = summary.outcome(out)
        print(words + (f". The newest checkpoint is of step {checkpoint.step}" if checkpoint else ""))
    return int(asked and status == 1 and words.startswith(events.RunFailed.word))
