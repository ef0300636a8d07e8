import contextlib
import os
import pty
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from viceroy.launch import commands
from viceroy.runlog import events, writer
from viceroy.runlog.status import Status
from viceroy.runlog.view import PlainView
from viceroy.train.settings import make_config
from viceroy.train.view import LiveView, outcome

TRACEBACK = 'Traceback (most recent call last):\n  File "x.py"\nValueError: [/bold] \x1b[2J\n'


def event(kind, /, time=0.0, **fields):
    return events.from_json({"time": time, "event": kind, **fields})


def commit(step):
    return event("commit", time=step / 10, step=step, replicas=[0, 1], loss=2.5, tokens=100)


RUN = [
    event("run_started"),
    commit(1),
    event("failure", replica=1, rank=None, cause=TRACEBACK),
    commit(2),
    event("healed", replica=1, step=2, donors=[0], bytes=4_000_000, seconds=0.01),
    event("rejoined", replica=1, step=3, seconds=0.25),
    commit(3),
    event("evaluated", loss=1.75, prompt="def ", sample="f():\n\treturn [red]x\x07"),
    event("run_finished", step=3, digests={"0": "abc", "1": "abc"}, model="/runs/model.safetensors"),
]


def open_view(config):
    return contextlib.closing(LiveView(config))


def show(timeline):
    with open_view(make_config(steps=3, replicas=2)) as view:
        for each in timeline:
            view.on_event(each)
        view.summary()


def test_plain_lines_tell_of_the_fault_and_the_outcome(capsys):
    show(RUN)
    out = capsys.readouterr().out
    assert "replica 1 failed: ValueError: [/bold] \\x1b[2J\n" in out
    assert "step 3/3  loss 2.5000  1,000 tokens/s" in out
    assert "  | def f():\n  |     return [red]x\\x07\n" in out
    words = " ".join(out.split())
    assert "Faults 1 Steps lost 0 Recovery median 250 ms, worst 250 ms" in words
    assert (
        "Held-out loss 1.7500 Weights one digest on 2 replicas (abc) Model /runs/model.safetensors" in words
    )
    assert out.replace("\n", "").isprintable()


def test_a_hang_that_ends_in_a_kill_is_one_fault(capsys):
    hang = event("suspended", replica=1, kind="stalled", cause="no progress")
    show([RUN[0], hang, event("failure", replica=1, rank=0, cause="killed")])
    words = " ".join(capsys.readouterr().out.split())
    assert "replica 1 (rank 0) failed: killed" in words
    assert "Faults 1 " in words


def test_plain_lines_are_few_however_fast_the_steps(capsys):
    show([commit(step) for step in range(1, 2000)])
    assert 1 <= capsys.readouterr().out.count("tokens/s") <= 3


def test_a_terminal_gets_a_live_panel_and_its_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    master, slave = pty.openpty()

    def read_screen():
        screen = b""
        with contextlib.suppress(OSError), open(master, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                screen += data
        return screen.decode()

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read_screen)
        with open(slave, "w", encoding="utf-8") as terminal, contextlib.redirect_stdout(terminal):
            show(RUN)
    screen = reading.result()
    assert "faults 1  steps lost 0" in screen
    assert "[/bold] \\x1b[2J" in screen
    assert screen.rindex("\x1b[?25l") < screen.rindex("\x1b[?25h") < screen.index("Finished 3 of 3 steps")


def test_bad_endings_are_not_called_good(capsys):
    show([commit(1), event("run_finished", step=1, digests={"0": "a", "1": "b"})])
    assert "DIFFER" in capsys.readouterr().out
    show([commit(1)])
    assert "Stopped after 1 of 3 steps" in capsys.readouterr().out
    show([event("run_failed", cause=TRACEBACK)])
    out, err = capsys.readouterr()
    assert "Failed after 0 of 3 steps" in out
    assert 'File "x.py"\nValueError' in err


def test_a_closed_pipe_and_strange_events_do_not_end_the_run(capsys):
    reader, write_end = os.pipe()
    os.close(reader)
    with open(write_end, "w") as pipe, contextlib.redirect_stdout(pipe):
        strange = [events.from_any_json({"event": "commit"}), event("novel", replica=[])]
        show([*strange, *RUN[:4], event("run_failed", cause="Gone")])
    assert "Gone" in capsys.readouterr().err


def test_a_full_pipe_does_not_hold_up_events():
    reader, write_end = os.pipe()
    with open(write_end, "w") as pipe, contextlib.redirect_stdout(pipe), open_view(make_config()) as view:
        failure = event("failure", replica=0, cause="x" * 300)
        for _ in range(1000):
            view.on_event(failure)
        while b"failed" not in os.read(reader, 256):
            pass
        view.on_event(commit(1))  # The writer is now stuck in far more than a pipe holds.
        shown = b""
        while b"step 1/200" not in shown:
            shown += os.read(reader, 1 << 20)
    os.close(reader)
    assert shown.count(b"x" * 300) >= 998


@pytest.mark.parametrize(
    ("sync", "steps", "lost"),
    [
        ("step", [1, 2, 3], 0),
        ("step", [1, 4], 2),
        ("step", [1, 2, 3, 2, 3], 2),
        ("diloco", [20, 40, 50], 0),
        ("diloco", [20, 20, 40], 20),
    ],
)
def test_steps_lost_are_the_gaps_and_repeats(sync, steps, lost):
    status = Status(make_config(sync=sync, steps=50).as_dict())
    for step in steps:
        status.add(commit(step))
    assert status.steps_lost == lost


def test_a_replicas_state_follows_its_events():
    status = Status(make_config().as_dict())
    for each, state in [
        (event("proc_started", role="host"), "starting"),
        (commit(1), "training"),
        (event("failure", replica=1, cause=""), "restarting"),
        (commit(2), "restarting"),
        (event("proc_started", role="trainer", replica=1), "starting"),
        (event("healing", replica=1), "healing"),
        (event("rejoined", replica=1, step=2, seconds=1), "training"),
        (event("restarted", replica=1, incarnation=1, cause="the job goes back"), "restarting"),
        (event("retired", replica=1, cause=""), "retired"),
    ]:
        status.add(each)
        assert status.states[1] == state


def test_a_scripts_news_outlasts_a_blocked_terminal(monkeypatch):
    lines, unblocked = [], threading.Event()
    monkeypatch.setattr(
        "sys.stderr",
        SimpleNamespace(fileno=lambda: None, write=lambda line: (unblocked.wait(), lines.append(line))),
    )
    view = PlainView()
    for replica in range(1100):
        view.on_event(event("left", replica=replica))
    unblocked.set()
    while view._lines:
        view._writer.join(0.01)
    view._writer.join(0.1)
    view.on_event(event("run_failed", cause="the end"))
    view.close()
    assert lines[-1] == "viceroy: the run failed: the end\n"


def test_a_resumed_run_that_writes_no_checkpoint_names_the_one_that_it_began_from():
    status = Status(make_config().as_dict())
    status.add(event("restored", step=14, path="/runs/a/checkpoints/step-14"))
    assert "step-14; go on with --resume" in "".join(outcome(make_config(), status))
    status.add(event("in_doubt", first=3, last=20, cause="replica 1 computes wrongly", checkpoint=14))
    status.add(event("run_failed", cause="The steps from 3 on may be wrong"))
    assert "--resume" not in "".join(outcome(make_config(), status))


@pytest.mark.parametrize("config", [make_config(replicas=2).as_dict(), {"replicas": 2, "spares": 0}])
def test_status_shows_a_heals_progress_and_why_the_others_wait(tmp_path, config):
    timeline = [
        event("run_started", launcher="local", config=config),
        commit(1),
        event("healing", replica=1),
        event("heal_wait", replica=1, step=1, cause="it is slow"),
        event("heal_progress", replica=1, bytes=3, total=4),
    ]
    with writer.claim(tmp_path, resume=False):
        for each in timeline:
            writer.append(tmp_path, each)
        waiting, replicas = commands.review(tmp_path).lines
    assert waiting.endswith("  waiting for replica 1 to heal: it is slow")
    assert replicas == "replicas: 0 training, 1 healing 75%"


def test_the_summary_counts_skipped_steps_but_those_that_were_undone():
    status = Status((config := make_config(steps=9)).as_dict())
    for step in (1, 2, 3, 4):
        status.add(event("commit", step=step, replicas=[0], skipped=step > 1))
    status.add(event("restored", step=3))
    status.add(commit(4))
    assert "  Steps skipped  2, with no finite gradient; the last was step 3" in outcome(config, status)
