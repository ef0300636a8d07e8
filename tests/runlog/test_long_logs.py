"""What reads a run's log does as much work for a long one as for a short one."""

import contextlib
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
from runs import command

from viceroy.cli import main
from viceroy.dashboard.history import History
from viceroy.launch import commands, resuming
from viceroy.runlog import events, reader, summary, writer
from viceroy.runlog.folder import log_path, summary_path
from viceroy.train.settings import make_config

LITTLE = 2 << 20


def start(**settings):
    config = make_config(replicas=3, steps=10**6, **settings).as_dict()
    return {"event": "run_started", "format": 1, "launcher": "local", "config": config}


def commits(first, end, replicas=(0, 1, 2), epoch=1):
    for step in range(first, end):
        fields = {"step": step, "round": step, "epoch": epoch, "replicas": list(replicas), "loss": 1.0}
        yield {"event": "commit", **fields, "tokens": 64, "chain": "0" * 200}


def long_run():
    yield start(seed=1)
    yield from commits(1, 5000)
    yield start(seed=2)
    yield {"event": "restored", "step": 4999, "tier": "disk", "path": "step-4999"}
    yield from commits(5000, 10_000, epoch=1 << 32)
    yield {"event": "checkpoint", "step": 9990, "path": "step-9990"}
    yield {"event": "failure", "replica": 2, "cause": "SIGKILL"}
    yield {"event": "retired", "replica": 2, "cause": "SIGKILL"}
    yield {"event": "restored", "step": 9990, "tier": "disk", "path": "step-9990"}
    yield from commits(9991, 30_001, (0, 1), epoch=(1 << 32) + 1)


def timed(entries):
    return ({"time": 1000.5 + number, **event} for number, event in enumerate(entries))


def write_plainly(out, entries):
    """As the first release did, with no summary."""
    log_path(out).write_text("".join(json.dumps(event) + "\n" for event in timed(entries)))


@contextlib.contextmanager
def reads_under(most):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    yield
    assert so_far() - before < most


def count_parsing(monkeypatch):
    parsed, parse = [], reader.parse
    monkeypatch.setattr(reader, "parse", lambda line: parsed.append(1) or parse(line))
    return parsed


def look(out):
    history = History(out)
    with writer.claim(out, resume=True):
        run = commands.review(out)
    history.timeline = run.timeline
    return run, history.view()


def check(out):
    run, view = look(out)
    assert (run.step, run.replicas) == (30_000, {0: "training", 1: "training", 2: "retired"})
    assert (view["counts"], view["steps_redone"]) == ({"crash": 1}, 9)
    return view


def test_the_writer_keeps_a_summary_so_that_nobody_reads_the_whole_log(tmp_path, capsys):
    log = writer.EventLog(tmp_path)
    for number, event in enumerate(timed(long_run())):
        log.append(events.from_json(event))
        if number % 1000 == 0 and log._summary_writer._thread:  # A real run is slower than its summary.
            log._summary_writer._thread.join()
    log.close()
    assert log_path(tmp_path).stat().st_size > 4 * LITTLE
    with reads_under(LITTLE):
        check(tmp_path)
        assert resuming.last_start(tmp_path, "")["config"]["seed"] == 2
        assert resuming.next_term(tmp_path) == 2
        assert summary.whole(tmp_path).idle_starts == 0
    with reads_under(LITTLE):
        commands.stop(tmp_path)
        main(["attach", str(tmp_path)])
    output = capsys.readouterr().out
    assert "The newest checkpoint is of step 9990" in output
    assert "Steps lost     9\n" in output


def test_a_log_with_no_summary_is_skimmed_once_and_gives_what_the_dashboard_shows(tmp_path, monkeypatch):
    write_plainly(tmp_path, long_run())
    (history := History(tmp_path)).read()
    parsed = count_parsing(monkeypatch)
    view = check(tmp_path)
    assert len(parsed) < 2500
    for name in ("goodput", "seconds_lost", "throughput", "tokens", "loss"):
        assert view[name] == pytest.approx(history.view()[name])
    with reads_under(LITTLE):
        check(tmp_path)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("trouble", ["torn", "another log's", "code", "unwritable"])
def test_a_bad_summary_is_harmless(tmp_path, monkeypatch, trouble):
    monkeypatch.chdir(tmp_path)
    write_plainly(tmp_path, [start(), *commits(1, 2000)] if trouble == "another log's" else long_run())
    summary.whole(tmp_path)
    write_plainly(tmp_path, long_run())
    path = summary_path(tmp_path)
    if trouble == "torn":
        os.truncate(path, path.stat().st_size // 2)
    elif trouble == "code":
        path.write_bytes(summary._HEADING + bytes(32) + pickle.dumps(Trap()))
    elif trouble == "unwritable":
        path.unlink()
        path.mkdir()
    check(tmp_path)
    assert sorted(os.listdir()) == ["events.jsonl", "events.summary"]


def test_status_bounds_its_work_on_countless_faults_and_says_what_it_has_not_read(tmp_path, monkeypatch):
    failure = {"event": "failure", "replica": 2, "cause": "SIGKILL " * 20}
    write_plainly(tmp_path, [start(), *[failure] * 16_000, *commits(1, 3, (0, 1))])
    parsed = count_parsing(monkeypatch)
    run = commands.review(tmp_path)
    assert len(parsed) < 6000
    assert (run.step, run.whole) == (2, False)
    assert "not summed up yet" in run.lines[-1]
    run, view = [look(tmp_path) for _ in range(3)][-1]
    assert (run.whole, view["counts"], run.replicas[2]) == (True, {"crash": 16_000}, "restarting")


def test_a_run_is_shown_where_its_tokenizer_is_not_at_hand(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "train/stored" / "run", out := tmp_path / "run")
    log = log_path(out)
    log.write_text(log.read_text().replace('"tokenizer": "bytes"', '"tokenizer": "words.json"'))
    for name in ("status", "attach"):
        done = command(name, out)
        assert (done.returncode, "Finished" in done.stdout) == (0, True), done.stderr


def test_skimming_passes_over_no_skipped_step(tmp_path):
    entries = (each | {"skipped": each["step"] in (700, 701, 2500)} for each in commits(1, 10_000))
    write_plainly(tmp_path, [start(), *entries])
    assert any(
        getattr(each, "stands_for", None) for found in reader.Reader(tmp_path).skim() for each in found
    )
    assert list(summary.whole(tmp_path).status.skipped) == [700, 701, 2500]
