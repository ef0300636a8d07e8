"""MLflow: after a restart, a script that makes a run gets the one that it made before."""

import functools
import itertools
from typing import Any

from mlflow.tracking import MlflowClient

from viceroy.ft import protection


def attach() -> None:
    """The script's first, second and later runs each keep their own id."""
    create_run, log_batch, log_param = MlflowClient.create_run, MlflowClient.log_batch, MlflowClient.log_param
    numbers = itertools.count()
    # MLflow refuses a second value for a parameter, such as a folder that is named after the time.
    logged: dict[str, dict[str, str]] = {}

    @functools.wraps(create_run)
    def resuming(self: Any, *arguments: Any, **options: Any) -> Any:
        made = []

        def make() -> Any:
            made.append(create_run(self, *arguments, **options))
            return made[0].info.run_id

        run_id = protection.remember(f"MLflow run {next(numbers)}", make)
        if made:
            return made[0]
        self.update_run(run_id, status="RUNNING")
        run = self.get_run(run_id)
        logged[run_id] = run.data.params
        return run

    @functools.wraps(log_batch)
    def batch(self: Any, run_id: str, metrics: Any = (), params: Any = (), *rest: Any, **more: Any) -> Any:
        new = [each for each in params if each.key not in logged.get(run_id, ())]
        return log_batch(self, run_id, metrics, new, *rest, **more)

    @functools.wraps(log_param)
    def param(self: Any, run_id: str, key: str, value: Any, *rest: Any, **more: Any) -> Any:
        return log_param(self, run_id, key, logged.get(run_id, {}).get(key, value), *rest, **more)

    MlflowClient.create_run, MlflowClient.log_batch, MlflowClient.log_param = resuming, batch, param
