"""Starts the processes of `daemon`, and keeps the program that a detached run's controllers load."""

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from viceroy import compat
from viceroy._base.files import write_private
from viceroy.job.processes import Process, end
from viceroy.job.worker_job import Sidecar
from viceroy.launch.program import Program
from viceroy.runlog.folder import job_folder, program_path

Role = Literal["controller", "watchdog", "cleanup"]
"""What a process of `daemon` does."""

_PROGRAM_FORMAT = b"viceroy program 4\n"


def daemon_arguments(role: Role, out: Path) -> list[str]:
    """Those of the Python interpreter that is to take that role."""
    return ["-m", "viceroy.launch.daemon", role, str(out)]


def _output(out: Path) -> Path:
    return job_folder(out) / "controller.log"


def watchdog_sidecar(out: Path, needs: str | None = None) -> Sidecar:
    """A watchdog to run beside a worker. With `needs`, only beside one that sees that file."""
    return Sidecar(daemon_arguments("watchdog", out), str(_output(out)), needs)


def start_watchdog(out: Path, lock: int) -> None:
    """Starts one on this machine. The lock is its standard input only so that it inherits and holds that."""
    Process.start([sys.executable, *daemon_arguments("watchdog", out)], _output(out), lock)


@contextlib.contextmanager
def cleanup_process(out: Path) -> Iterator[int]:
    """A process that releases the run's machines if all who hold the descriptor are killed."""
    theirs, ours = os.pipe()
    command = ["sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, *daemon_arguments("cleanup", out)]
    process = Process.start(command, _output(out), theirs)
    os.close(theirs)
    try:
        yield ours
    finally:
        end([process])
        os.close(ours)


def save_program(program: Program[Any]) -> None:
    """Leaves it in the run's folder."""
    write_private(
        program_path(program.config.out), _PROGRAM_FORMAT + pickle.dumps((program, compat.standing_in()))
    )


def load_program(out: Path) -> Program[Any]:
    """Reads it back, and makes `monarch` Viceroy if it was for the submitter."""
    data = program_path(out).read_bytes()
    if not data.startswith(_PROGRAM_FORMAT):
        raise SystemExit("viceroy: this run was submitted by another version of Viceroy")
    saved: tuple[Program[Any], bool] = pickle.loads(data[len(_PROGRAM_FORMAT) :])
    program, as_monarch = saved
    if as_monarch:
        compat.stand_in_for_monarch()
    return program
