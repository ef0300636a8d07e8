"""A run as TensorBoard's event files."""

from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event as Record
from tensorboard.compat.proto.event_pb2 import SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from viceroy._base.usage import UsageError
from viceroy.runlog.events import Event

_SUFFIX = ".viceroy"


class Board:
    """It replaces the files that an earlier one left in the folder, since it starts from the beginning."""

    def __init__(self, folder: Path) -> None:
        if any("\ud800" <= letter <= "\udfff" for letter in str(folder)):
            raise UsageError(f"TensorBoard takes only names in UTF-8, which {folder} is not.")
        folder.mkdir(parents=True, exist_ok=True)
        for earlier in folder.glob(f"events.out.tfevents.*{_SUFFIX}"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder), 1000, flush_secs=1, filename_suffix=_SUFFIX)
        # One of TensorBoard's loaders takes the first start for the run's own, and drops nothing at it.
        self._writer.add_event(Record(step=0, session_log=SessionLog(status=SessionLog.START)))
        self._step = 0
        self._committed: float | None = None

    def add(self, event: Event, faults: int) -> None:
        time, values = event["time"], {}
        match event["event"]:
            case "run_started":
                self._committed = None
            case "restored":  # TensorBoard then drops the steps that are done again.
                start = SessionLog(status=SessionLog.START)
                self._writer.add_event(Record(wall_time=time, step=event["step"] + 1, session_log=start))
            case "evaluated":
                values = {"loss/held_out": event["loss"]}
            case "commit":
                values = {"loss/train": event["loss"], "replicas": len(event["replicas"]), "faults": faults}
                if self._committed is not None and time > self._committed:
                    values["tokens_per_second"] = event["tokens"] / (time - self._committed)
                self._step, self._committed = event["step"], time
        scalars = [Summary.Value(tag=tag, simple_value=v) for tag, v in values.items() if v is not None]
        if scalars:
            step = event.get("step", self._step)
            self._writer.add_event(Record(wall_time=time, step=step, summary=Summary(value=scalars)))

    def close(self) -> None:
        self._writer.close()
