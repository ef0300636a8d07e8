"""When a run that the scheduler has warned is queued again, and what it then starts from."""

from types import SimpleNamespace

import pytest

from viceroy.launch import controller
from viceroy.launch.allocation import Allocation
from viceroy.runlog import events, writer
from viceroy.settings.run import RunConfig


class Preemptible(Allocation):
    preemptible = True

    def __init__(self, warned):
        super().__init__("job 7")
        self.warned, self.requeues = lambda: warned, 0

    def requeue(self):
        self.requeues += 1
        return True


@pytest.mark.parametrize("logs_warning", [False, True])
def test_a_launch_that_logged_a_warning_is_requeued_though_the_allocation_has_forgotten_it(
    tmp_path, monkeypatch, logs_warning
):
    config, allocation = RunConfig(out=tmp_path), Preemptible(warned=False)

    def fail(program, provider, again):
        writer.append(tmp_path, events.RunStarted(config=config.as_dict(), launcher="slurm"))
        if logs_warning and not again:
            writer.append(tmp_path, events.Warned())
        return 1

    monkeypatch.setattr(controller, "_run_once", fail)
    program, watch = SimpleNamespace(config=config, provision=None), SimpleNamespace(stopping=False)
    assert controller.run_with_requeue(program, allocation, watch) == 1
    assert allocation.requeues == logs_warning
