"""A run as TensorBoard's event files."""

from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event as Record
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from viceroy._base.usage import UsageError
from viceroy.dashboard.scalars import Scalars
from viceroy.runlog import events

_SUFFIX = ".viceroy"


class Board:
    """Writes a run from its beginning, so it first removes the files that an earlier Board left."""

    def __init__(self, folder: Path) -> None:
        if any("\ud800" <= letter <= "\udfff" for letter in str(folder)):
            raise UsageError(f"TensorBoard takes only names in UTF-8, which {folder} is not.")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder), 1000, flush_secs=1, filename_suffix=_SUFFIX)
        # One of TensorBoard's loaders takes the first start for the run's own, and drops nothing at it.
        self._writer.add_event(Record(step=0, session_log=SessionLog(status=SessionLog.START)))
        self._scalars = Scalars()

    def add(self, event: events.Event, faults: int) -> None:
        """Takes in the next event, and the number of faults so far."""
        if isinstance(event, events.Restored):  # TensorBoard then drops the steps that are done again.
            start = SessionLog(status=SessionLog.START)
            self._writer.add_event(Record(wall_time=event.time, step=event.step + 1, session_log=start))
        if point := self._scalars.of(event, faults):
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()]
            self._writer.add_event(
                Record(wall_time=point.time, step=point.step, summary=Summary(value=values))
            )

    def close(self) -> None:
        """Writes what is left."""
        self._writer.close()
