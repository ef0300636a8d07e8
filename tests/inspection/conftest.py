import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import asyncio, ctypes, os, sys, threading
from viceroy.actor import *
"""


@pytest.fixture
def start(tmp_path):
    """Starts Python in a process group of its own, with its input and output in pipes."""
    started = []

    def start(*arguments, **variables):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *map(str, arguments)]
        options = {"env": os.environ | variables, "cwd": tmp_path, "start_new_session": True}
        started.append(subprocess.Popen(command, text=True, **options, **pipes))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), process:
            pass


@pytest.fixture
def program(start, tmp_path):
    """Starts a script that can be inspected at `seen`."""

    def program(text, *arguments, **variables):
        (tmp_path / "main.py").write_text(PRELUDE + textwrap.dedent(text))
        return start("-u", "main.py", *arguments, **{"VICEROY_INSPECT": "seen"} | variables)

    return program


@pytest.fixture
def viceroy(start):
    """Runs a command to its end, and gives its output or, if it is to fail, its errors."""

    def viceroy(*arguments, status=0, input="", **variables):
        process = start("-m", "viceroy", *arguments, **variables)
        out, err = process.communicate(input, timeout=120)
        assert process.returncode == status, out + err
        return err if status else out

    return viceroy


@pytest.fixture
def workers(start):
    """The addresses of two, in the order in which hosts are listed."""
    both = [start("-m", "viceroy", "worker", "tcp://127.0.0.1:0", "--trust-all-connections") for _ in "ab"]
    return sorted(worker.stdout.readline().split()[-1] for worker in both)
