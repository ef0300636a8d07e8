"""A run in Weights & Biases or MLflow. Neither can take a value back, so each point is sent once."""

import contextlib
import json
import math
import os
from abc import ABC, abstractmethod
from collections import OrderedDict
from pathlib import Path
from typing import Any

from viceroy._base import urls
from viceroy._base.files import write_private
from viceroy.dashboard.scalars import HELD_OUT_LOSS, TRAIN_LOSS, Point, Scalars
from viceroy.runlog import events
from viceroy.runlog.folder import trackers_folder
from viceroy.runlog.reader import Reader

_BATCH_POINTS = 200
_REMEMBERED = 100_000  # Losses. A step that is repeated from further back is sent again.
_SAME_LOSS = 1e-3  # A repeated step differs by this much at most, unless the run has taken another course.
_PRIVATE = ("credentials", "workers")


def _settings(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """With the tables' keys spelt as in `optimizer.lr`, and with nothing that could grant access."""

    def public(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(public, value)]
        return urls.scrubbed(value) if isinstance(value, str) else value

    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key not in _PRIVATE:
            flat |= (
                _settings(value, f"{prefix}{key}.")
                if isinstance(value, dict)
                else {prefix + key: public(value)}
            )
    return flat


class Tracker(ABC):
    """Takes a log from its beginning, and sends the points that the tracker lacks.

    The points follow from the log alone, so a count of them says where an earlier reporter stopped.
    """

    address = ""
    """Where the user finds the run."""

    def __init__(self, out: Path, name: str, destination: str) -> None:
        self._path = trackers_folder(out) / f"{name}.json"
        self._state: dict[str, Any] = {"destination": destination, "log": Reader(out).raw(0, 64).hex()}
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if (saved := json.loads(self._path.read_text())).items() >= self._state.items():
                self._state = saved
        self._state.setdefault("sent", 0)
        self._scalars, self._count = Scalars(), 0
        self._losses: OrderedDict[tuple[int, bool], float] = OrderedDict()
        self._waiting: list[Point] = []
        self._config: dict[str, Any] = {}

    def _is_new(self, point: Point) -> bool:
        """A step that is repeated after a rollback is new only if its loss is."""
        key = point.step, HELD_OUT_LOSS in point.values
        loss, before = (
            point.values.get(HELD_OUT_LOSS, point.values.get(TRAIN_LOSS, math.inf)),
            self._losses.get(key),
        )
        if before is not None and math.isclose(loss, before, rel_tol=_SAME_LOSS):
            return False
        self._losses[key] = loss
        if len(self._losses) > _REMEMBERED:
            self._losses.popitem(last=False)
        return True

    def add(self, event: events.Event, faults: int) -> None:
        """Takes in the next event, and the number of faults so far."""
        if isinstance(event, events.RunStarted):
            self._config = event.config
        if (point := self._scalars.of(event, faults)) and self._is_new(point):
            self._count += 1
            if self._count > self._state["sent"]:
                self._waiting.append(point)
        if len(self._waiting) >= _BATCH_POINTS:
            self.flush()

    def flush(self) -> None:
        """Sends what is waiting."""
        if self._config:
            self._configure(_settings(self._config))
            self._config = {}
        if self._waiting:
            self._send(self._waiting)
            self._state["sent"], self._waiting = self._count, []
            self._save()

    def _save(self) -> None:
        write_private(self._path, json.dumps(self._state).encode())

    @abstractmethod
    def _configure(self, settings: dict[str, Any]) -> None: ...

    @abstractmethod
    def _send(self, points: list[Point]) -> None: ...

    @abstractmethod
    def finish(self, ending: events.RunEnded | None) -> None:
        """Marks the run as over. It has no `ending` if its controller was killed."""


class WeightsAndBiases(Tracker):
    """Its own step counts the points and only rises, so the charts take ours as their axis."""

    def __init__(self, out: Path, run_id: str) -> None:
        import wandb

        # The controller's load and output say nothing about the trainers'.
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_machine_info=True)
        self._run = run = wandb.init(
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "viceroy",
            name=os.environ.get("WANDB_NAME") or out.name,
            dir=os.environ.get("WANDB_DIR") or trackers_folder(out),
            settings=settings,
        )
        super().__init__(out, "wandb", f"{run.project}/{run.id}")
        self.address = str(Path(run.dir).parent) if run.offline else run.url
        state = self._state
        held = run.summary.get("_step", -1) + 1  # After a resume, `run.step` is 0 until something is logged.
        state.setdefault("first_step", held)
        if not run.offline:  # The client may have been ended with points still in its queue.
            state["sent"] = max(0, held - state["first_step"])
        self._save()
        run.define_metric("*", step_metric="step")

    def _configure(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)

    def _send(self, points: list[Point]) -> None:
        for number, point in enumerate(points, self._state["first_step"] + self._state["sent"]):
            self._run.log({"step": point.step, **point.values}, step=number, commit=True)

    def finish(self, ending: events.RunEnded | None) -> None:
        """Waits until the client has sent everything."""
        self._run.finish(exit_code=int(not isinstance(ending, events.RunFinished | events.RunInterrupted)))


class MLflow(Tracker):
    """It chooses a run's id itself, so a tag holds ours."""

    _TAG = "viceroy.id"

    def __init__(self, out: Path, run_id: str) -> None:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            experiment = mlflow.set_experiment(
                os.environ.get("MLFLOW_EXPERIMENT_NAME") or "viceroy"
            ).experiment_id
        found = client.search_runs([experiment], f"tags.`{self._TAG}` = '{run_id}'", max_results=1)
        run = (
            found[0] if found else client.create_run(experiment, tags={self._TAG: run_id}, run_name=out.name)
        )
        self._id, self._params = run.info.run_id, dict(run.data.params)
        client.update_run(self._id, status="RUNNING")
        super().__init__(out, "mlflow", self._id)
        self.address = f"run {self._id} in {urls.public(mlflow.get_tracking_uri())}"

    def _configure(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        values = {key: str(value)[:500] for key, value in settings.items()}
        new = {key: value for key, value in values.items() if key not in self._params}
        # It refuses a second value for a parameter, so a setting that --resume has changed becomes a tag.
        tags = [RunTag(f"changed.{k}", v) for k, v in values.items() if self._params.get(k, v) != v]
        self._client.log_batch(
            self._id, params=[Param(*each) for each in new.items()], tags=tags, synchronous=True
        )
        self._params |= new

    def _send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(name, float(value), int(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, ending: events.RunEnded | None) -> None:
        """Sets the run's status."""
        statuses: dict[type, str] = {events.RunFinished: "FINISHED", events.RunFailed: "FAILED"}
        self._client.set_terminated(self._id, statuses.get(type(ending), "KILLED"))
