"""The tests under compat/ import `monarch`, and also run on the real one: see docs/monarch.md."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import textwrap

import cloudpickle
import pytest

if importlib.util.find_spec("viceroy"):
    import viceroy.compat

    viceroy.compat.stand_in_for_monarch()
    # Other tests import torch into this process, and these should not depend on which ran before.
    viceroy.configure(preload_torch=False)

import monarch.actor


@pytest.fixture(autouse=True)
def _expect_differences(request):
    differs = request.node.get_closest_marker("monarch_differs")
    if differs and monarch.actor.__name__ == "monarch.actor":
        request.applymarker(pytest.mark.xfail(reason=differs.args[0]))


@pytest.fixture(autouse=True, scope="module")
def _send_by_value(request):
    """Procs cannot import test modules."""
    cloudpickle.register_pickle_by_value(request.module)


@pytest.fixture(autouse=True)
def _catch_faults(faults):
    """The default hook would end the run."""


@pytest.fixture
def spawn_procs(faults):
    """Like this_host().spawn_procs, and stops them afterwards."""
    spawned = []

    def spawn(*args, **kwargs):
        spawned.append(monarch.actor.this_host().spawn_procs(*args, **kwargs))
        return spawned[-1]

    yield spawn
    for procs in spawned:
        with contextlib.suppress(Exception):
            procs.stop().get(30)


@pytest.fixture(scope="module")
def shared_procs():
    """Two by two procs for a module's tests, none of which may fail an actor there."""
    procs = monarch.actor.this_host().spawn_procs({"a": 2, "b": 2})
    yield procs
    procs.stop().get(30)


@pytest.fixture
def start(tmp_path):
    """Starts a Python script in a process group of its own, with its output in pipes."""
    started = []

    def start(text, *arguments, before=(sys.executable,), **options):
        script = tmp_path / f"script{len(started)}.py"
        script.write_text(textwrap.dedent(text))
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*before, str(script), *map(str, arguments)]
        # Unbuffered, Python writes each word of a print apart, and others' lines come between them.
        options["env"] = {k: v for k, v in options.get("env", os.environ).items() if k != "PYTHONUNBUFFERED"}
        started.append(
            subprocess.Popen(command, text=True, start_new_session=True, cwd=tmp_path, **pipes | options)
        )
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()


@pytest.fixture
def run(start):
    """Runs a script to its end, and to that of every process that shares its pipes."""

    def run(text, *arguments, status=0, **options):
        process = start(text, *arguments, **options)
        out, err = process.communicate(timeout=90)
        assert status in (None, process.returncode), err
        return subprocess.CompletedProcess([], process.returncode, out, err)

    return run
