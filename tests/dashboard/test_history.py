import json
import random
from pathlib import Path

import pytest
from fake_logs import FakeLog

from viceroy._base.usage import UsageError
from viceroy.dashboard import curves
from viceroy.dashboard.history import History


def view_of(fake, *window):
    history = History(fake.write())
    history.read()
    return json.loads(json.dumps(history.view(*window), allow_nan=False))


def test_a_crash_has_its_place_stages_lane_and_cost(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(10)
    fake.crash(2)
    fake.commits(2)
    fake.add("run_finished", step=fake.step)
    view = view_of(fake)
    (fault,) = view["incidents"]
    assert [fault[key] for key in ("kind", "replica", "rank", "host", "step")] == ["crash", 2, 0, "node2", 10]
    assert fault["stages"] == [["restart", 1], ["set-up", 2], ["heal", 5], ["first step", 1]]
    assert [stretch[1:] for stretch in view["stretches"] if stretch[0] == 2] == [
        [0, 1, "starting", ""],
        [1, 10, "training", ""],
        [10, 11, "dead", "ValueError: no"],
        [11, 13, "restarting", ""],
        [13, 18, "healing", "from replicas 0, 1"],
        [18, 21, "training", ""],
    ]
    assert view["epochs"] == [[1, "1", 1, 4], [11, "2", 11, 3], [19, "3", 19, 4]]
    assert (view["seconds_lost"], view["goodput"], view["throughput"]) == (2, 0.9, 100)
    assert (view["phase"], view["recovery"]) == ("Finished", 9)


def test_a_stall_and_steps_done_again_are_lost_but_a_stop_is_not(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(20)
    fake.commits(1, gap=7)
    fake.add("restored", step=18, path="p")
    fake.step = 18
    fake.commits(5)
    fake.add("run_interrupted", step=fake.step)
    fake.add("run_started", 1000, format=1, config={"replicas": 4})
    fake.commits(5)
    view = view_of(fake)
    assert (view["seconds_lost"], view["steps_redone"]) == (5 + 3, 3)
    assert view["phase"] == "Stalled"  # Its last commit is years old.


def test_a_hang_that_ends_in_a_kill_is_one_fault_and_a_failed_recovery_is_two(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(3)
    fake.add("fault_injected", replica=1, rank=0, kind="hang")
    fake.add("suspended", 2, replica=1, kind="stalled", cause="no progress")
    fake.commits(4, [1])
    fake.add("failure", replica=1, rank=None, incarnation=0, cause="killed")
    fake.started(1, 1)
    fake.crash(1)
    fake.add("suspended", replica=3, kind="silent", cause="no heartbeat")
    fake.commits(2, [3])
    fake.commits(1)
    hang, crash, silence = view_of(fake)["incidents"]
    assert (hang["kind"], hang["injected"], hang["outcome"]) == ("hang", "hang", "failed again")
    assert hang["stages"] == [["detection", 2], ["left out", 4], ["restart", 1], ["set-up", 0]]
    assert hang["cause"] == "no progress\n\nThen: killed"
    assert (crash["outcome"], silence["outcome"], silence["seconds"]) == ("recovered", "recovered", 3)


def test_a_run_that_was_taken_for_killed_and_writes_on_loses_nothing(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(3)
    fake.add("suspended", replica=3, kind="silent", cause="no heartbeat")
    history = History(fake.write())
    history.look_for_the_run()
    history.read()
    view = history.view()
    assert (view["phase"], view["states"], view["end"]) == ("Ended without a word", {}, 3)
    assert view["incidents"][0]["outcome"] == "the run ended"
    fake.commits(2)
    fake.add("run_finished", step=fake.step)
    whole = view_of(fake)
    history.read()
    assert json.loads(json.dumps(history.view())) == whole


def test_a_long_run_is_thinned_without_changing_its_sums(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MOST_ROWS", 4096)
    fake = FakeLog(tmp_path)
    fake.commits(10_000, loss=3)
    fake.commits(10_000, without=[0, 1], loss=1)
    view = view_of(fake)
    points = view["curves"]
    assert curves.MOST_POINTS // 2 < len(points["time"]) <= curves.MOST_POINTS
    assert (points["loss"][0], points["loss"][-1], points["goodput"][-1]) == (3, 1, 0.5)
    assert (view["tokens"], view["seconds_lost"]) == (1_999_900, 5000)
    assert view_of(fake, 5000, 5024)["curves"]["step"] == [4992, 5000, 5008, 5016, 5024]


def test_a_line_that_is_cut_off_waits_for_its_end(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(5)
    whole = (fake.write() / "events.jsonl").read_bytes()
    history, steps = History(tmp_path), []
    for size in range(len(whole) + 1):
        fake.path.write_bytes(whole[:size])
        history.read()
        steps.append(history.view()["step"])
    assert steps[-2:] == [4, 5]
    assert history.view()["curves"]["step"] == [1, 2, 3, 4, 5]


def test_no_damage_to_a_field_stops_the_reading(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(3)
    fake.add("straggler", replica=0, slowdown=2.5)
    fake.add("suspended", replica=3, kind="stalled", cause="c", stacks=[{"procs": ["p"], "stack": "s"}])
    fake.crash(1)
    fake.add("evaluated", loss=2.0)
    fake.add("from_a_later_release", replica=1)
    events = [json.loads(line) for line in (fake.write() / "events.jsonl").read_text().splitlines()]
    rng = random.Random(0)
    for _ in range(600):
        damaged = [dict(event) for event in events]
        victim = rng.choice(damaged[1:])
        victim[rng.choice(list(victim))] = rng.choice([None, "x", [], {}, -1, [[]], float("nan"), 1e999])
        damaged.append({"time": events[-1]["time"] + 1, "event": "run_failed", "cause": "the end"})
        fake.path.write_text("".join(json.dumps(event) + "\n" for event in damaged))
        assert view_of(fake)["phase"] == "Failed", victim


def test_the_stored_log_opens_and_a_later_format_is_refused(tmp_path):
    (stored,) = Path(__file__).parents[1].glob("train/stored/*/events.jsonl")
    history = History(stored.parent)
    history.read()
    assert history.view()["curves"]["loss"] == [5.55017, 5.48422]
    (tmp_path / "events.jsonl").write_text('{"time": 1, "event": "run_started", "format": 2}\n')
    with pytest.raises(UsageError, match="format"):
        History(tmp_path).read()


def test_a_heal_shows_its_progress_and_why_the_others_wait(tmp_path):
    fake = FakeLog(tmp_path)
    fake.commits(3)
    fake.add("suspended", replica=2, kind="unreachable", cause="the path is broken")
    fake.add("heal_wait", 1, replica=2, step=3, cause="it is slow")
    fake.add("heal_progress", 1, replica=2, bytes=1_000_000, total=4_000_000)
    view = view_of(fake)
    (fault,) = view["incidents"]
    assert view["phase"] == "Waiting for replica 2 to heal"
    assert (fault["kind"], fault["healed"], fault["awaited"]) == (
        "broken path",
        "1.0 of 4.0 MB so far",
        "it is slow",
    )
    assert [stretch[3:] for stretch in view["stretches"] if stretch[0] == 2][-1] == [
        "healing",
        "1.0 of 4.0 MB",
    ]
