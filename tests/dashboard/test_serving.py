import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fake_logs import FakeLog
from prometheus_client.parser import text_string_to_metric_families
from runs import all_end
from visitor import Visitor

pytestmark = pytest.mark.slow

ACTORS = """
import sys, threading
from viceroy.actor import Actor, endpoint
from viceroy.job import ProcessJob, TelemetryConfig

class Clerk(Actor):
    @endpoint
    def file_away(self):
        print("filing")
        threading.Event().wait()

job = ProcessJob({"office": 2}).enable_telemetry(TelemetryConfig(dashboard_port=0))
state = job.state()
clerks = state.office.spawn_procs().spawn("clerks", Clerk)
calls = [clerks.file_away.call() for _ in range(3)]
print(state.dashboard_url, flush=True)
sys.stdin.read()
"""


def test_a_live_run_shows_its_crash_and_outlasts_its_dashboard(troubled, tmp_path):
    run = troubled()
    visitor = Visitor(run.output)
    for path in ("/", "/metrics", "/api/run", "/api/logs", "/api/tree", "/api/stacks", "/other"):
        assert {visitor.get(path, token)[0] for token in ("", "é", visitor.token[:-1])} == {401}
    assert visitor.get(f"/?token={visitor.token}", "")[0] == 200
    assert [visitor.get(path)[0] for path in ("/other", "/api/logs?rank=x")] == [404, 400]

    (tmp_path / "crash-1-0").touch()
    view = visitor.until(
        "/api/run", lambda view: any(e["kind"] == "crash" and e["outcome"] for e in view["incidents"])
    )
    fault = next(each for each in view["incidents"] if each["kind"] == "crash")
    assert (fault["replica"], fault["rank"], fault["host"]) == (1, 0, os.uname().nodename)
    assert "ValueError: bad record" in fault["cause"]
    lines = visitor.until("/api/logs?name=replica-2&text=hello", bool)
    assert lines[0]["line"] == "hello from 2-0"
    samples = [
        s for family in text_string_to_metric_families(visitor.get("/metrics")[1]) for s in family.samples
    ]
    assert [s.value for s in samples if s.labels == {"kind": "crash"}] == [1]
    assert next(s.value for s in samples if s.name == "viceroy_step") >= view["step"]

    (server,) = (p for p in run.descendants() if b"viceroy.dashboard" in _command_line(p))
    assert visitor.token.encode() not in _command_line(server)
    os.kill(server, signal.SIGSTOP)
    try:
        (tmp_path / "crash-2-0").touch()
        run.wait_for("rejoined", lambda event: event["replica"] == 2)
    finally:
        os.kill(server, signal.SIGCONT)
    with all_end([server], 60):
        run.process.kill()


def _command_line(pid):
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def test_a_job_shows_its_actors_calls_and_queues(tmp_path):
    (tmp_path / "office.py").write_text(ACTORS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "office.py"], cwd=tmp_path, **pipes) as program:
        try:
            visitor = Visitor(next(line for line in program.stdout if "http" in line))

            def clerks(nodes):
                return [(n["rank"], n["call"], n["queue"]) for n in nodes if n["name"] == "clerks"]

            expected = [(0, "file_away", 2), (1, "file_away", 2)]
            visitor.until("/api/tree", lambda nodes: sorted(clerks(nodes)) == expected)
            assert [line["line"] for line in visitor.until("/api/logs?rank=1", bool)] == ["filing"]
        finally:
            program.send_signal(signal.SIGINT)
            subprocess.run([sys.executable, "-m", "viceroy", "kill"], cwd=tmp_path, check=True)


def test_it_follows_a_folder_into_its_next_run(tmp_path):
    command = [sys.executable, "-m", "viceroy", "dashboard", tmp_path, "--listen", "0"]
    env = os.environ | {"VICEROY_DASHBOARD_TOKEN": "a-token-of-my-own"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as server:
        try:
            visitor = Visitor(server.stdout.readline())
            assert visitor.token == "a-token-of-my-own"
            assert visitor.get("/api/tree")[0] == 503
            for replicas, steps in ((4, 30), (2, 3)):
                (tmp_path / "events.jsonl").unlink(missing_ok=True)
                fake = FakeLog(tmp_path, replicas, start=1000 * steps)
                fake.commits(steps)
                fake.write()
                assert (
                    visitor.until("/api/run", lambda view, n=steps: view["step"] == n)["wanted"] == replicas
                )
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 130
