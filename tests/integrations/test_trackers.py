"""`--report-to`, with the real clients. scripts/test-frameworks.sh installs those of the heavy tests."""

import contextlib
import http.server
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from fake_logs import FakeLog
from runs import PATIENCE, command, descendants_of

from viceroy.launch import reporting

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_cloud(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not (found := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def in_tensorboard(out):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        (e.step, e.value) for e in EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss/train")
    ]


def in_mlflow():
    import mlflow

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("viceroy").experiment_id])
    history = sorted(
        client.get_metric_history(run.info.run_id, "loss/train"), key=lambda each: each.timestamp
    )
    return run, [(each.step, each.value) for each in history]


def in_wandb(out):
    """Offline, each start writes a file of its own, and `wandb sync` joins those that have the same id."""
    from wandb.proto.wandb_internal_pb2 import Record

    files, rows = sorted(out.glob("trackers/wandb/offline-run-*/run-*.wandb")), []
    assert len({path.name for path in files}) == 1
    for path in files:  # In LevelDB's format for logs, after a header of 7 bytes.
        data, place, record = path.read_bytes(), 7, b""
        while place + 7 <= len(data):
            if (room := -place % 32768) and room < 7:
                place += room
                continue
            size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            record, place = record + data[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):  # A whole record, or the last part of one.
                items, record = Record.FromString(record).history.item, b""
                rows += [{e.key or e.nested_key[0]: json.loads(e.value_json) for e in items}] * bool(items)
    assert [row["_step"] for row in rows] == list(range(len(rows)))
    return [(row["step"], row["loss/train"]) for row in rows if "loss/train" in row]


def reporter_of(parent, name):
    for pid in descendants_of(parent):
        with contextlib.suppress(OSError):
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if b"viceroy.dashboard.reporter" in words and name.encode() in words:
                return pid
    return None


def test_a_reporter_that_is_killed_or_frozen_holds_nothing_up(tmp_path, capsys):
    log = FakeLog(tmp_path / "run")
    log.commits(3, loss=2)
    with reporting.reporting(log.write(), ["tensorboard"], PATIENCE) as behind:
        os.kill(until(lambda: reporter_of(os.getpid(), "tensorboard")), signal.SIGKILL)
        log.commits(1, loss=1)
        log.write()
    assert (behind, in_tensorboard(log.folder)) == ([], [(1, 2), (2, 2), (3, 2), (4, 1)])

    with reporting.reporting(log.folder, ["tensorboard"], 0.1) as behind:
        os.kill(frozen := until(lambda: reporter_of(os.getpid(), "tensorboard")), signal.SIGSTOP)
    assert behind == ["tensorboard"]
    assert "--report-to tensorboard` sends the rest" in capsys.readouterr().err
    until(lambda: not os.path.exists(f"/proc/{frozen}"))


@pytest.mark.heavy
def test_a_repeated_step_is_sent_again_only_if_its_loss_differs(tmp_path):
    log = FakeLog(tmp_path / "run")
    log.commits(4, loss=2)
    assert command("report", log.write(), "--report-to", "wandb,mlflow").returncode == 0
    assert in_mlflow()[0].info.status == "KILLED"
    log.add("run_started", format=1, config={"replicas": 2, "data": ["https://me:secret@host/a?key=secret"]})
    log.add("restored", step=2)
    log.step = 2
    log.commits(1, loss=2)
    log.commits(2, loss=1)
    log.add("run_failed", cause="No")
    assert command("report", log.write(), "--report-to", "wandb,mlflow").returncode == 0
    run, losses = in_mlflow()
    assert losses == in_wandb(log.folder) == [(1, 2), (2, 2), (3, 2), (4, 2), (4, 1), (5, 1)]
    assert (run.info.status, run.data.tags["changed.replicas"]) == ("FAILED", "2")
    assert run.data.params == {"replicas": "4", "model": "tiny", "data": "['https://host/a']"}


@pytest.mark.heavy
@pytest.mark.timeout(3 * PATIENCE)
def test_one_run_through_a_rollback_a_killed_controller_and_a_resume(train):
    flags = ["--replicas", 2, "--global-batch", 4, "--seq-len", 8, "--steps", 10**6, "--snapshots", "off"]
    run = train(*flags, "--checkpoint-every", 20, "--report-to", "wandb,mlflow,tensorboard")
    run.wait_for("checkpoint")
    run.wait_for("commit", lambda event: len(event["replicas"]) == 2 and event["step"] % 20 == 5)
    for replica in range(2):
        os.kill(run.pid("trainer", replica=replica), signal.SIGKILL)
    run.wait_for("caught_up")
    until(lambda: run.output.count("writing to") == 3)
    run.process.kill()
    run.process.wait()
    list(run.follow())
    last = max(event["step"] for event in run.all("commit")) + 30
    again = train("--resume", "--steps", last, earlier=run)
    again.finish()
    assert "does not have the whole run" not in again.output

    logged = map(json.loads, (run.out / "events.jsonl").read_text().splitlines())
    final = {event["step"]: event["loss"] for event in logged if event["event"] == "commit"}
    tracked, losses = in_mlflow()
    assert (tracked.info.status, "loss/held_out" in tracked.data.metrics) == ("FINISHED", True)
    assert tracked.data.metrics["faults"] >= 2
    for points in (losses, in_wandb(run.out), in_tensorboard(run.out)):
        assert dict(points) == pytest.approx(final, rel=1.1e-3)
    assert [step for step, _ in in_tensorboard(run.out)] == list(range(1, last + 1))


@pytest.mark.heavy
def test_the_successor_of_a_detached_controller_goes_on_reporting(train):
    flags = ["--replicas", 1, "--global-batch", 2, "--seq-len", 8, "--steps", 20_000]
    run = train(*flags, "--detach", "--report-to", "mlflow")
    sent = run.out / "trackers/mlflow.json"
    try:
        run.wait_until(lambda: sent.exists() and run.all("commit"))
        os.kill(run.pid("controller"), signal.SIGKILL)
        run.wait_until(lambda: run.all("manager_replaced"))
        before = len(run.all("commit"))
        run.wait_until(lambda: json.loads(sent.read_text())["sent"] > before)
    finally:
        command("stop", run.out)
    run.wait_until(lambda: run.all("run_interrupted") and in_mlflow()[0].info.status == "KILLED")
    assert sorted(in_mlflow()[1]) == [(event["step"], event["loss"]) for event in run.all("commit")]


@pytest.mark.heavy
def test_a_script_finishes_while_its_trackers_never_answer(train, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        Path("loop.py").write_text(SCRIPT)
        run = train("--replicas", 1, "--report-to", "wandb,mlflow,tensorboard", script=["loop.py"])
        run.finish()
    assert run.output.count("does not have the whole run") == 2
    assert len(in_tensorboard(run.out)) == 5
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    assert command("report", run.out, "--report-to", "mlflow").returncode == 0
    assert [step for step, _ in in_mlflow()[1]] == [1, 2, 3, 4, 5]


class WandbServer(http.server.BaseHTTPRequestHandler):
    """The calls that its client makes to begin a run, to resume one, and to add to its history."""

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        asked, history = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.history
        if lines := asked.get("files", {}).get("wandb-history.jsonl"):
            history[lines["offset"] :] = lines["content"]
        entity, variables = {"id": "e", "name": "me"}, asked.get("variables") or {}
        project = {"id": "p", "name": "viceroy", "entity": entity}
        run = {
            "id": "r",
            "name": variables.get("name"),
            "displayName": "run",
            "config": "{}",
            "project": project,
        }
        run |= {"historyLineCount": len(history), "historyTail": json.dumps(history[-1:]), "tags": []}
        run |= {
            "logLineCount": 0,
            "eventsLineCount": 0,
            "eventsTail": "[]",
            "summaryMetrics": ["{}", *history][-1],
        }
        data = {
            "viewer": {"id": "v", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
            "upsertBucket": {"bucket": run, "inserted": not history},
            "model": project | {"bucket": run | {"wandbConfig": '{"t": 1}'} if history else None},
            "createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []},
        }
        body = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.mark.heavy
def test_wandb_is_sent_what_its_server_lacks(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), WandbServer)
    server.history = []
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        log = FakeLog(tmp_path / "run")
        for last in (4, 8):
            log.commits(4)
            done = command("report", log.write(), "--report-to", "wandb")
            assert done.returncode == 0, done.stderr
            assert [json.loads(line)["step"] for line in server.history] == list(range(1, last + 1))
            del server.history[2:]  # As if the client had been ended with the others still in its queue.
        assert "will be ignored" not in (log.folder / "trackers/wandb.log").read_text()


SCRIPT = """
import torch
from viceroy import ft
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in ft.Job(model, optimizer, steps=5, global_batch=2, micro_batch=2).steps():
    for batch in step:
        batch.backward(model(torch.ones(2, 4)).square().mean())
    optimizer.step()
"""


def test_a_clients_error_is_shown_without_the_servers_password():
    script = """
import sys, pathlib
from viceroy.dashboard import reporter
def refuse(*_):
    raise OSError(f"No answer from {sys.argv[1]}")
reporter.report = refuse
reporter.trackers_folder(pathlib.Path()).mkdir()
sys.exit(reporter._main(pathlib.Path(), "mlflow", 60))
"""
    words = [sys.executable, "-c", script, "http://me:a@hunter2@127.0.0.1/api?key=hunter2"]
    done = subprocess.run(words, input="", capture_output=True, text=True, timeout=PATIENCE)
    for text in (done.stdout, done.stderr):
        assert "No answer from http://127.0.0.1/api" in text
        assert "hunter2" not in text
