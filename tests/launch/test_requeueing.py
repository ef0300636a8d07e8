"""When a run that the scheduler has warned is queued again, and what it then starts from."""

from types import SimpleNamespace

import pytest

from viceroy.launch import controller, daemon
from viceroy.launch.allocation import Allocation
from viceroy.orchestrator.manager_state import ManagerState
from viceroy.orchestrator.policy import Host, Policy, Setup
from viceroy.runlog import events, summary, writer
from viceroy.runlog.folder import job_folder
from viceroy.settings.run import RunConfig


class Preemptible(Allocation):
    preemptible = True

    def __init__(self, warned):
        super().__init__("job 7")
        self.warned, self.requeues = lambda: warned, 0

    def requeue(self, avoid):
        self.requeues, self.avoided = self.requeues + 1, set(avoid)
        return True


@pytest.mark.parametrize("logs_warning", [False, True])
def test_a_launch_that_logged_a_warning_is_requeued_though_the_allocation_has_forgotten_it(
    tmp_path, monkeypatch, logs_warning
):
    config, allocation = RunConfig(out=tmp_path), Preemptible(warned=False)

    def fail(program, provider, again):
        writer.append(tmp_path, events.RunStarted(config=config.as_dict(), launcher="slurm"))
        if logs_warning and not again:
            writer.append(tmp_path, events.HostSetAside("n1", 0, "it computes wrongly"))
            writer.append(tmp_path, events.Warned())
        return 1

    monkeypatch.setattr(controller, "_run_once", fail)
    program, watch = SimpleNamespace(config=config, provision=None), SimpleNamespace(stopping=False)
    assert controller.run_with_requeue(program, allocation, watch) == 1
    assert allocation.requeues == logs_warning
    assert not logs_warning or allocation.avoided == {"n1"}


@pytest.mark.parametrize(
    ("ending", "lasts"),
    [
        ([events.RunInterrupted(1), events.Requeued()], True),
        ([events.Warned(), events.RunInterrupted(1)], True),
        ([], True),  # The scheduler has requeued it with no warning.
        ([events.RunInterrupted(1)], False),
    ],
)
def test_a_host_stays_set_aside_until_the_run_ends_by_itself(tmp_path, ending, lasts):
    start = events.RunStarted(config=RunConfig(out=tmp_path).as_dict(), launcher="slurm")
    bad_chip = events.SetAside(replica=0, incarnation=0, rank=0, cause="it computes wrongly", host="n1")
    for event in [start, bad_chip, *ending]:
        writer.append(tmp_path, event)
    assert summary.whole(tmp_path).still_set_aside == ({"n1"} if lasts else set())
    writer.append(tmp_path, start)
    assert summary.whole(tmp_path).set_aside == ({"n1"} if lasts else set())


@pytest.mark.parametrize(
    ("was_warned", "is_warned", "takes_over"),
    [(False, False, True), (True, True, True), (True, False, False)],
)
def test_a_successor_finishes_a_warned_stop_only_in_the_allocation_that_was_warned(
    tmp_path, was_warned, is_warned, takes_over
):
    policy = Policy(RunConfig(out=tmp_path), Setup(preemptible=True), [Host("node")])
    if was_warned:
        policy.step(events.Warned(), 1.0)
    job_folder(tmp_path).mkdir()
    writer.append(tmp_path, events.Requeued())
    ManagerState(0, "job", policy, None, {}, {}, [], True, True, None, None).write(tmp_path)
    assert bool(daemon._state_to_take_over(tmp_path, Preemptible(is_warned))) == takes_over
    assert bool(ManagerState.read(tmp_path)) == takes_over
