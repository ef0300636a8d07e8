"""A run has one version of the user's code, whatever is edited while it trains."""

import json
import os
import pickle
import subprocess
import sys
from importlib.machinery import EXTENSION_SUFFIXES

import pytest
from runs import PATIENCE, command, kill

from viceroy.script import sources

pytestmark = pytest.mark.slow

# The weight stays at 1 only while every replica has the first target.
MAIN = """
import concurrent.futures, json, multiprocessing, os, sys, time, traceback
import helper

def versions():
    import late.part
    return ["old", helper.VERSION, late.part.VERSION, outside.VERSION]

sys.path.append(os.environ["OUTSIDE"])
import outside

if __name__ == "__main__":
    import torch
    from viceroy import ft

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(200):  # A warm-up.
        optimizer.step()
    job = ft.Job(model, optimizer, steps=10**6, global_batch=2, micro_batch=1)
    told = not os.path.exists("edited")
    for step in job.steps():
        for batch in step:
            time.sleep(0.01)
            batch.backward((model(torch.ones(1)) - helper.TARGET).square().mean())
        optimizer.step()
        if not told and not step.healing:
            with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                workers = pool.submit(versions).result(60)
            seen = [versions(), workers, [__file__, helper.__file__, os.getcwd()], sys.argv]
            seen += [helper.own_line(), traceback.extract_stack()[-1].line, model.weight.item()]
            print("SEEN", json.dumps(seen), flush=True)
            told = True
"""
HELPER = """
import traceback
VERSION, TARGET = "old", 1.0
def own_line():
    return traceback.extract_stack()[-1].line  # old
"""


@pytest.fixture
def files(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("OUTSIDE", str(outside := tmp_path_factory.mktemp("outside")))
    (tmp_path / "late").mkdir()
    texts = {
        tmp_path / "main.py": MAIN,
        tmp_path / "helper.py": HELPER,
        tmp_path / "late/part.py": "VERSION = 'old'",
        outside / "outside.py": "VERSION = 'old'",
    }
    (tmp_path / "bulky.py").write_text(f"# {os.urandom(1 << 18).hex()}")  # Large messages take another way.
    for path, text in texts.items():
        path.write_text(text)
    return list(texts)


def edit(files):
    for path in files:
        text = path.read_text().replace('"old"', '"new"').replace("'old'", "'new'").replace("# old", "# new")
        path.write_text("# Moves every line.\n" + text.replace('"new", 1.0', '"new", 9.0'))
    (files[0].parent / "edited").touch()


def seen_by(run, output, count):
    """What the replica that started last has told of itself, once that many have."""

    def lines():
        return [
            line for line in output().splitlines(keepends=True) if line[:4] == "SEEN" and line[-1] == "\n"
        ]

    run.wait_until(lambda: len(lines()) >= count or run.all("run_failed"))
    assert len(lines()) == count, output()
    return json.loads(lines()[-1][4:])


def check(seen, folder, version, argv):
    own, workers, paths, arguments, helper_line, main_line, weight = seen
    assert own == workers == [version] * 4
    assert paths == [str(folder / "main.py"), str(folder / "helper.py"), str(folder)]
    assert arguments == argv
    assert helper_line.endswith(f"# {version}")
    assert main_line.startswith("seen += [helper.own_line()")
    assert (weight == 1.0) == (version == "old")


def test_restarts_run_the_launchs_code_and_a_resume_the_edited(train, tmp_path, files):
    run = train("--replicas", 2, script=["main.py", "--flag"])
    run.wait_for("commit", lambda event: len(event["replicas"]) == 2)
    edit(files)
    kill(run.pid("trainer", replica=0))
    check(seen_by(run, lambda: run.output, 1), tmp_path, "old", ["main.py", "--flag"])
    assert "helper.py has changed since the launch" in run.output

    for name in ("main.py", "late"):  # As by a checkout of another branch.
        (tmp_path / name).rename(tmp_path / f"{name}.moved")
    kill(run.pid("replica", replica=1))
    check(seen_by(run, lambda: run.output, 2), tmp_path, "old", ["main.py", "--flag"])
    run.process.terminate()
    run.finish(130)

    for name in ("main.py", "late"):
        (tmp_path / f"{name}.moved").rename(tmp_path / name)
    run = train("--replicas", 1, "--resume", script=["main.py"], earlier=run)
    check(seen_by(run, lambda: run.output, 1), tmp_path, "new", ["main.py"])


@pytest.mark.heavy
def test_a_module_and_its_preload_are_kept_by_the_managers_successor(train, tmp_path, files):
    run = train("--replicas", 2, "--detach", "--preload", "helper", script=["-m", "main"])
    run.finish()

    def output():
        return (run.out / "job/controller.log").read_text()

    try:
        run.wait_until(lambda: any(len(commit["replicas"]) == 2 for commit in run.all("commit")))
        edit(files)
        kill(run.pid("controller"))
        run.wait_until(lambda: len(run.all("adopted")) == 2)
        kill(run.pid("replica", replica=1))
        check(seen_by(run, output, 1), tmp_path, "old", [str(tmp_path / "main.py")])
        assert "helper.py was preloaded, and has changed" in run.all("failure")[-1]["cause"]
    finally:
        assert command("stop", run.out).returncode == 0


def test_a_copy_on_another_host_gets_the_launchs_code_and_what_was_not_kept_is_refused(tmp_path, monkeypatch):
    native = f"native{EXTENSION_SUFFIXES[0]}"
    for folder in ("launch", "copy"):
        (tmp_path / folder).mkdir()
        for name, text in {"small.py": "1", "large.py": "1" * 200, "same.py": "1" * 200, native: "1"}.items():
            (tmp_path / folder / name).write_text(f"VERSION = {text}")
    monkeypatch.chdir(tmp_path / "launch")
    monkeypatch.setattr(sources, "_MOST_BYTES", 100)
    launched = sources.Sources.read(["-m", "small"])
    for name in ("small.py", "large.py", native, "generated.py"):
        (tmp_path / "copy" / name).write_text("VERSION = 2")
        os.utime(tmp_path / "copy" / name, ns=(launched.time_ns + 1, launched.time_ns + 10**9))
    trainer = """
import os, pickle, sys
from viceroy.script import pinning
pinning.install(pinning.Pins(pickle.load(sys.stdin.buffer), os.getcwd(), ""))
for name in "small", "same", "generated", "large", "native":
    try:
        print(str(__import__(name).VERSION)[0])
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output(
        [sys.executable, "-c", trainer], input=pickle.dumps(launched), cwd=tmp_path / "copy", timeout=PATIENCE
    )
    *versions, large, compiled = output.decode().splitlines()
    assert versions == ["1", "1", "2"]
    for refusal, name in ((large, "large.py"), (compiled, native)):
        assert refusal.startswith(f"{tmp_path / 'copy' / name} has changed since the run was launched")
        assert "--resume" in refusal
