import json
import os
import subprocess
import sys

import pytest
from fake_logs import FakeLog
from runs import command
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.slow

HOST = os.uname().nodename


def test_a_crash_a_straggler_and_a_hang_are_traced_from_the_terminal(troubled, tmp_path):
    run = troubled("--procs-per-replica", 2)

    (tmp_path / "crash-1-1").touch()
    run.wait_for("rejoined")
    (tmp_path / "crawl-0-1").touch()
    run.wait_for("stacks", lambda event: (event["of"], event["replica"]) == ("straggler", 0))
    (tmp_path / "crawl-0-1").unlink()
    (tmp_path / "hang-2-1").touch()
    run.wait_for("stacks", lambda event: "wait_for_a_dead_disk" in str(event))

    said = command("status", run.out, "--faults").stdout
    for place, cause in [
        ("replica 1, rank 1", "ValueError: bad record"),
        ("replica 0, rank 1", "in read_from_a_slow_disk"),
        ("replica 2, rank 1", "in wait_for_a_dead_disk"),
    ]:
        assert cause in said.partition(f"{place} on {HOST}")[2], said
    assert "Recovered: restart " in said
    status = json.loads(command("status", run.out, "--json").stdout)
    assert {"crash", "straggler", "hang"} <= {fault["kind"] for fault in status["faults"]}
    assert 0 < status["goodput"] < 1
    assert "about to read" in command("logs", run.out, "--replica", 1, "--rank", 1).stdout
    odd = json.loads(command("stack", run.out, "--replica", 2, "--json").stdout)[0]
    assert odd["procs"] == ["replica-2.0[1]"]


def test_a_trainer_at_a_breakpoint_outlasts_the_step_timeout(troubled, tmp_path):
    run = troubled("--step-timeout", 5)
    (tmp_path / "break-1-0").touch()
    stopped = run.wait_for("commit", lambda event: 1 not in event["replicas"])
    run.wait_for("commit", lambda event: event["time"] > stopped["time"] + 8)

    debug = [sys.executable, "-m", "viceroy", "debug", run.out]
    orders = "cast replica-1.0 ranks(0) p me\ncontinue\nquit\n"
    said = subprocess.run(debug, input=orders, capture_output=True, text=True, timeout=120, check=True)
    assert "'1-0'" in said.stdout
    run.wait_for("commit", lambda event: 1 in event["replicas"])
    assert not run.all("failure")
    faults = json.loads(command("status", run.out, "--json").stdout)["faults"]
    (fault,) = [each for each in faults if each["kind"] == "breakpoint"]
    assert "troubled.py" in fault["stacks"][0]["stack"].rpartition("File ")[2]


def test_a_run_that_was_killed_is_over_and_its_hang_counts_once(tmp_path):
    fake = FakeLog(tmp_path / "run")
    fake.commits(3)
    fake.add("suspended", replica=1, kind="stalled", cause="no progress")
    fake.add("failure", 2, replica=1, rank=0, incarnation=0, cause="killed")
    fake.commits(1, [1])
    with (fake.write() / "events.jsonl").open("a") as log:
        log.write('{"event": "commit"}\n')
    status = json.loads(command("status", fake.folder, "--json").stdout)
    assert status["state"] == "Ended without a word"
    assert [(each["outcome"], each["seconds"]) for each in status["faults"]] == [("the run ended", 3)]

    assert command("report", fake.folder, "--out", tmp_path / "r.html", "--tensorboard", tmp_path).stdout
    assert '"Ended without a word","quiet"' in (tmp_path / "r.html").read_text().replace(", ", ",")
    assert EventAccumulator(str(fake.folder)).Reload().Scalars("faults")[-1].value == 1
    refused = command("report", fake.folder, "--tensorboard", tmp_path / os.fsdecode(b"\xff"))
    assert (refused.returncode, "UTF-8" in refused.stderr) == (2, True)
