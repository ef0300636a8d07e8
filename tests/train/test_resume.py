"""`--resume` goes by what the inputs are, and drops no changed setting in silence."""

import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from runs import kill
from safetensors.torch import load_file, save_file
from torch.optim import lr_scheduler

from viceroy import cli
from viceroy._base.usage import UsageError
from viceroy.ft._state import snapshot
from viceroy.ft._state.buffers import Buffers
from viceroy.ft._state.state import State
from viceroy.launch.resuming import last_start
from viceroy.runlog.folder import log_path
from viceroy.storage import checkpoint_files
from viceroy.storage.locations import Location
from viceroy.train import identity, resuming
from viceroy.train.data import cache, corpus, prepare, prepared
from viceroy.train.settings import from_flags, make_config

STORED = Path(__file__).with_name("stored")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    shutil.copytree(STORED / "run/model", tmp_path / "project/base")
    shutil.copy(STORED / "text.txt", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


def log_start(**settings):
    config = make_config(out="runs/a", seq_len=16, **settings)
    about = identity.of_data(config, prepare(config)) | {"directory": os.getcwd()}
    if config.pretrained:
        about["model_digest"] = identity.of_model(config.model, config)
    config.out.mkdir(parents=True)
    start = {"event": "run_started", "format": 1, "config": config.as_dict(), **about}
    log_path(config.out).write_text(json.dumps(start) + "\n")


def resume(out, **flags):
    config = from_flags(argparse.Namespace(config=None, resume=True, out=str(out), **flags))
    resuming.check_same_job(config, identity.of_data(config, prepare(config)))
    return config


@pytest.mark.parametrize("data", ["text.txt", "*.txt"])
@pytest.mark.parametrize("moved", ["nothing", "project", "project/runs/a"])
def test_the_inputs_are_found_from_any_directory_and_after_a_move(project, tmp_path, moved, data):
    log_start(data=data, model="base")
    os.chdir(tmp_path)
    Path("text.txt").write_text("A file of the same name. " * 100)
    out = project / "runs/a"
    if moved != "nothing":
        Path("far").mkdir()
        out = Path(moved).rename("far/[new]").absolute() / out.relative_to(tmp_path / moved)
        Path("text.txt").rename("far/text.txt")
    assert Path(resume(out).tokenizer, "tokenizer.json").exists()


def test_inputs_that_are_given_again_are_compared_by_content(project):
    log_start(data="text.txt", model="base")
    Path("text.txt").rename("renamed.txt")
    with pytest.raises(UsageError, match=r"text.txt, is not where it was; give it with --data"):
        resume("runs/a")
    Path("base").rename("moved")
    assert resume("runs/a", data=["./renamed.txt"], model="moved/").tokenizer == "moved/"
    with pytest.raises(UsageError, match="needs the tokenizer"):
        resume("runs/a", data=["renamed.txt"], model="moved", end_token="a")
    weights = load_file("moved/model.safetensors")
    save_file({name: each + 1 for name, each in weights.items()}, "moved/model.safetensors")
    with pytest.raises(UsageError, match="cannot change the model"):
        resume("runs/a", data=["renamed.txt"], model="moved")


@pytest.mark.parametrize("ready", [False, True])
def test_one_changed_byte_is_other_data(project, monkeypatch, ready):
    monkeypatch.setattr(corpus, "MOST_READ", 0)  # As for a source that is too large to read at each start.

    def save(text, name):
        Path(f"{name}.txt").write_bytes(text)
        if ready:
            prepared.write_folder(Path(name), [f"{name}.txt"], "text", None, "", 1)
        return [name if ready else f"{name}.txt"]

    text = b"0123456789" * 400_000
    log_start(data=save(text, "first"))
    resume("runs/a", data=save(text, "copy"))
    with pytest.raises(UsageError, match="needs the data"):
        resume("runs/a", data=save(text[:10_000] + b"x" + text[10_001:], "edited"))


def test_a_released_run_goes_on_with_all_of_its_folder_and_its_special_tokens_split(project):
    os.chdir(shutil.copytree(STORED / "folder", "moved"))
    samples = json.loads(Path("samples.json").read_text())
    for _ in range(2):  # The second time, from the start that this release has logged.
        config = resume("run")
        assert prepare(config).samples(0, 30).tolist() == samples
        start = last_start(config.out, "")
        assert prepare(make_config(**start["config"])).samples(0, 30).tolist() == samples
        with log_path(config.out).open("a") as log:
            print(json.dumps(start | {"config": config.as_dict()}), file=log)
    with pytest.raises(UsageError, match="no field 'text'"):
        prepare(make_config(data="set/code*", tokenizer="words", seq_len=8))


def test_a_released_folder_of_tokens_opens_and_is_finished_in_its_own_format(project):
    os.chdir(shutil.copytree(STORED / "folder", "moved"))
    samples = json.loads(Path("samples.json").read_text())
    assert prepare(make_config(data="tokens", seq_len=8)).samples(0, 30).tolist() == samples

    Path("again").mkdir()
    files = sorted(Path("set").iterdir())
    inputs = [(str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    begun = json.loads(Path("tokens/viceroy-tokens.json").read_text())
    Path("again/viceroy-tokens.json").write_text(
        json.dumps(begun | {"inputs": cache.hash_of(["text", inputs])})
    )
    assert cli.main(["prepare", "--data", "set", "--tokenizer", "words", "--out", "again"]) == 0
    assert prepare(make_config(data="again", seq_len=8)).samples(0, 30).tolist() == samples


@pytest.mark.slow
def test_a_released_run_resumes_elsewhere_with_a_new_rate_that_outlasts_a_roll_back(train, tmp_path):
    shutil.copytree(STORED, tmp_path / "moved")
    flags = ["--resume", "--steps", 300, "--replicas", 2, "--checkpoint-every", 10**6, "--snapshots", "off"]
    run = train(*flags, out="moved/run", earlier=True, toml="[optimizer]\nlr = 1e-12")
    assert run.wait_for("settings_changed")["settings"] == {"optimizer.lr": [0.03, 1e-12]}
    run.wait_for("commit", lambda event: len(event["replicas"]) == 2)
    for replica in range(2):
        kill(run.pid("trainer", replica=replica))
    run.finish()
    assert [event["step"] for event in run.all("restored")] == [2, 2]
    assert "optimizer.lr 1e-12 (it was 0.03)" in run.output
    torch.testing.assert_close(run.weights(), load_file(STORED / "run/model/model.safetensors"))


SCHEDULES = {
    "none": lambda optimizer, n: None,
    "by hand": lambda optimizer, n: None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "milestones": lambda optimizer, n: lr_scheduler.MultiStepLR(optimizer, [2, n]),
    "cycle": lambda optimizer, n: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], n),
    "sequence": lambda optimizer, n: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, n)], [2]
    ),
}


def loop(kind, lr=0.01, n=10, steps=0, **options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr, **options)
    schedule = SCHEDULES[kind](optimizer, n)
    cpu, others = torch.device("cpu"), {"schedule": schedule} if schedule else {}
    state = State(model, {"optimizer": optimizer}, others, Buffers(model, cpu), cpu)
    state.note_settings()
    for step in range(steps):
        if kind == "by hand":
            optimizer.param_groups[0]["lr"] = lr / (step + 2)
        model(torch.ones(2)).backward()
        optimizer.step()
        if schedule:
            schedule.step()
    return state


def settings_in(state):
    return snapshot.decode(state.snapshot())["optimizers"]["settings"]


@pytest.fixture
def save(tmp_path):
    def save(state, released=False):
        data = state.snapshot()
        if released:  # Format 1: the settings' values in the order of their names, and the other state.
            (group,) = settings_in(state)["optimizer"]
            data = snapshot.encode(([group[key] for key in sorted(group)], snapshot.decode(data)["others"]))
        checkpoint_files.write(
            Location.of(tmp_path), state.stored_tensors(), data, {"loss": 0.0}, None, lambda: None
        )
        return str(tmp_path)

    return save


@pytest.mark.parametrize("module", ["viceroy.ft.snapshot", "viceroy.ft._state.snapshot"])
def test_tensors_and_arrays_in_the_state_of_each_format_open(module):
    two_bytes = b"C\x02\x01\x02Vuint8\n(K\x02ttR"
    stored = b"".join(f"c{module}\n{builder}\n(".encode() + two_bytes for builder in ("_tensor", "_array"))
    assert [each.tolist() for each in snapshot.decode(b"(" + stored + b"l.")] == [[1, 2], [1, 2]]


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("kind", SCHEDULES)
def test_an_unchanged_loop_resumes_with_the_checkpoints_settings(save, kind, released):
    saved, state = loop(kind, steps=4), loop(kind)
    told = state.restore(save(saved, released))
    assert settings_in(state) == settings_in(saved)
    torch.testing.assert_close(state.stored_tensors(), saved.stored_tensors(), atol=0, rtol=0)
    assert {event["event"] for event in told} <= ({"settings_kept"} if released else set())


@pytest.mark.parametrize("kind", list(SCHEDULES)[1:])
def test_a_change_that_a_schedule_would_drop_is_refused_by_name(save, kind):
    saved = save(loop(kind, steps=4))
    with pytest.raises(ValueError, match=r"param_groups\[0\].(initial_)?lr as .* inside the loop"):
        loop(kind, lr=0.5).restore(saved)
    if kind != "by hand":
        with pytest.raises(ValueError, match=r"The script gives schedule\."):
            loop(kind, n=20).restore(saved)
    (told,) = loop(kind, weight_decay=0.5).restore(saved)
    assert told["settings"] == {"param_groups[0].weight_decay": [0.01, 0.5]}


def test_a_change_against_a_released_checkpoint_is_refused_or_told(save):
    with pytest.raises(ValueError, match="initial_lr"):
        loop("cosine", lr=0.5).restore(save(loop("cosine", steps=4), released=True))
    told = loop("none", lr=0.5).restore(save(loop("none", steps=4), released=True))
    assert told == [{"event": "settings_kept", "settings": {"param_groups[0].lr": [0.01, 0.5]}}]


SCRIPT = """
import sys, torch
from viceroy import ft
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), float(sys.argv[1]), weight_decay=float(sys.argv[2]))
job = ft.Job(model, optimizer, steps=int(sys.argv[3]), global_batch=4, micro_batch=2)
for step in job.steps():
    for batch in step:
        batch.backward(model(torch.ones(2, 4)).square().mean())
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] /= 2
print(f"RATE {optimizer.param_groups[0]['lr']};")
"""


@pytest.mark.slow
def test_an_own_loop_takes_a_new_rate_on_all_replicas_and_a_refusal_ends_the_run_at_once(train, tmp_path):
    (tmp_path / "loop.py").write_text(SCRIPT)
    flags = ["--replicas", 2, "--min-replicas", 2, "--resume"]
    (run := train(*flags, script=["loop.py", 0.01, 0.1, 3])).finish()
    (run := train(*flags, script=["loop.py", 0.0001, 0.1, 6], earlier=run)).finish()
    assert run.output.count("RATE 0.0001;") == 2
    assert "param_groups[0].lr 0.0001 (it was 0.01)" in run.output
    (run := train(*flags, script=["loop.py", 0.0001, 0.3, 9], earlier=run)).finish(1)
    assert run.all("run_failed")[0]["cause"].startswith(
        "The script gives param_groups[0].weight_decay as 0.3"
    )
