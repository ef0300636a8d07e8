"""SLURM's commands when they time out or are not set up, played by stand-ins."""

import os
import subprocess
import sys

import pytest

from viceroy.job import SlurmJob, _slurm
from viceroy.job.worker_job import Sidecar
from viceroy.runlog.folder import state_path

TIMEOUT = "echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1"
ACCEPT = 'echo "7|far|${2#--comment=}|" >>accepted'
# The controller is still busy at first, and then has not yet got to the request.
QUEUE = """
if mkdir busy; then echo 'Socket timed out on send/recv operation' >&2; exit 1; fi
echo '6|far|viceroy-000000000000|'; mkdir late || cat accepted; true"""


@pytest.fixture
def stubs(tmp_path, monkeypatch):
    def write(**tools):
        for name, text in tools.items():
            (tmp_path / name).write_text(f"#!/bin/sh\nPATH=/usr/bin:/bin\n{text}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(_slurm, "QUERY_SECONDS", 0)
    write(sbatch="echo 7", squeue=QUEUE, scancel="echo $SLURM_CLUSTERS $* >>cancelled")
    return write


@pytest.mark.parametrize(
    ("then", "arguments", "cancelled"),
    [(TIMEOUT, ["--comment=mine", "--clusters=near,far"], "far 7\n"), ("exec sleep 60", [], "7\n")],
    ids=["says-so", "hangs"],
)
def test_a_job_whose_sbatch_timed_out_is_found(stubs, tmp_path, monkeypatch, then, arguments, cancelled):
    monkeypatch.setattr(_slurm, "_COMMAND_SECONDS", 2)
    stubs(sbatch=f"{ACCEPT}; {then}")
    (job := SlurmJob({"w": 1}, slurm_args=arguments)).apply()
    job.kill()
    assert (tmp_path / "cancelled").read_text() == cancelled
    (accepted,) = (tmp_path / "accepted").read_text().splitlines()
    assert ("|mine " in accepted) == bool(arguments)


def test_a_job_that_was_never_accepted_is_not_taken_for_another(stubs, tmp_path):
    stubs(sbatch=TIMEOUT)
    with pytest.raises(RuntimeError, match="timed out"):
        SlurmJob({"w": 1}).apply()
    assert (tmp_path / "late").exists()
    assert not (tmp_path / "cancelled").exists()


@pytest.fixture
def visit(stubs, tmp_path):
    """Runs a command on a detached run's folder, from a machine where SLURM's commands say only `words`."""
    job = SlurmJob({"w": 1})
    job.sidecar = Sidecar([], os.devnull)
    job.apply()
    state_path(tmp_path / "run").parent.mkdir(parents=True)
    job.dump(state_path(tmp_path / "run"))

    def visit(words, *command):
        stubs(**dict.fromkeys(["squeue", "scancel"], f"echo '{words}' >&2; exit 1"))
        program = (
            "import sys, viceroy.cli, viceroy.job._slurm as slurm; slurm._FIRST_ANSWER_SECONDS = 0;"
            "sys.exit(viceroy.cli.main(sys.argv[1:]))"
        )
        return subprocess.run(
            [sys.executable, "-c", program, *command], capture_output=True, text=True, timeout=30, check=False
        )

    return visit


def test_where_slurm_is_not_set_up_the_folder_tells(visit):
    words = "fatal: Could not establish a configuration source"
    status = visit(words, "status", "run")
    assert ("on SLURM job 7" in status.stdout, status.stderr) == (True, "")
    assert words in visit(words, "stop", "run").stderr


def test_a_controller_that_has_never_answered_is_not_waited_for(visit):
    words = "Unable to contact slurm controller (connect failure)"
    assert words in visit(words, "status", "run").stderr
