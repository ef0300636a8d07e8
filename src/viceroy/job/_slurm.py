"""SLURM's commands: what they are run with, when they are tried again, and what their answers mean."""

from __future__ import annotations

import functools
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TypeVar

from viceroy._base.text import say

from . import sbatch
from ._trait import BATCH, BATCH_STATE

QUERY_SECONDS = 2.0
FINAL = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "GONE", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REVOKED", "TIMEOUT",
}  # fmt: skip
# squeue shows a job's flag in place of its state. These two hide why it has ended.
ENDING = {"COMPLETING", "STAGE_OUT"}
QUEUED = {
    "CONFIGURING", "EXPEDITING", "PENDING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD",
    "SPECIAL_EXIT",
}  # fmt: skip
_RUNNING = {"RESIZING", "RUNNING", "SIGNALING"}

_COMMAND_SECONDS = 120.0
_UNANSWERED_SECONDS = 3600.0
_FIRST_ANSWER_SECONDS = 20.0  # A machine that is not part of the cluster would never get one.
_LOOKS = 10  # A busy controller may get to a request some time after its sender has given up.
_UNKNOWN = "Invalid job id"
_UNHEARD = "connect failure|in standby mode"  # The request has had no effect.
_UNANSWERED = f"{_UNHEARD}|Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted"
_NOT_SET_UP = r"configuration (source|file)|slurm\.conf|[Mm]unge|shared libraries"

T = TypeVar("T")

_has_answered = False


class _NoCommand(RuntimeError):
    """Asking again would not help."""


def is_set_up() -> bool:
    """Whether `squeue` is installed, and has what it needs to address a controller."""
    return bool(shutil.which("squeue")) and (_is_in_reach() or _is_configured())


def _is_in_reach() -> bool:
    """Whether a controller is known to exist, so that trouble with the commands will probably pass."""
    return _has_answered or "SLURM_JOB_ID" in os.environ


@functools.cache
def _is_configured() -> bool:
    try:
        _run(["squeue", "--noheader", f"--user={os.getuid()}"], _environment())
    except RuntimeError as error:
        return not isinstance(error, _NoCommand)
    return True


def _patience() -> float:
    return _UNANSWERED_SECONDS if _is_in_reach() else _FIRST_ANSWER_SECONDS


def _environment() -> dict[str, str]:
    """An enclosing job's variables would be taken for options, and the user's filters would hide our jobs."""
    unwanted = "SLURM_", "SQUEUE_", "SCANCEL_", "SRUN_CPUS_PER_TASK"
    return {
        name: value
        for name, value in os.environ.items()
        if name not in (BATCH, BATCH_STATE)
        and (not name.startswith(unwanted) or name.startswith(("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")))
    }


def _run(command: Sequence[str], env: Mapping[str, str], input: str = "") -> str:
    global _has_answered
    try:
        done = subprocess.run(
            command,
            input=input,
            capture_output=True,
            text=True,
            errors="surrogateescape",
            env=env,
            timeout=_COMMAND_SECONDS,
            start_new_session=True,  # Ctrl-C must not lose the id of a job that has been accepted.
            check=False,
        )
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise _NoCommand(
            f"cannot run {command[0]}: {error.strerror}; SLURM's commands must be on this machine's PATH"
        ) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(f"cannot run {command[0]}: {getattr(error, 'strerror', error)}") from None
    if done.returncode:
        lasting = not _is_in_reach() and re.search(_NOT_SET_UP, done.stderr)
        raise (_NoCommand if lasting else RuntimeError)(
            f"{command[0]} failed: {' '.join(done.stderr.split())}"
        )
    _has_answered = True
    return done.stdout


def _repeated(ask: Callable[[], T], seconds: float, after: str = "") -> T:
    """Asks again while the errors match `after`, since a busy controller says nothing about the job."""
    deadline, told = time.monotonic() + seconds, False
    while True:
        try:
            return ask()
        except RuntimeError as error:
            final = isinstance(error, _NoCommand) or _UNKNOWN in str(error)
            if final or not re.search(after, str(error)) or time.monotonic() > deadline:
                raise
            if not told:
                say(f"{error}; asking again")
            told = True
        time.sleep(QUERY_SECONDS)


def _sbatch_environment(options: Sequence[sbatch.Option]) -> dict[str, str]:
    return {name: value for name, value in _environment().items() if not sbatch.overrides(name, options)}


def could_start(script: str, options: Sequence[sbatch.Option]) -> bool:
    """Whether SLURM says that such a job would ever start. It submits none."""
    try:
        _run(["sbatch", "--test-only"], _sbatch_environment(options), script)
    except RuntimeError:
        return False
    return True


def host_names(nodes: str) -> list[str]:
    return _run(["scontrol", "show", "hostnames", nodes], _environment()).split()


@dataclass(frozen=True)
class Status:
    state: str
    restarts: int = 0
    nodes: str = ""
    reason: str = ""
    requeueable: bool = False  # A running batch job, unless it has `--no-requeue`.


@dataclass
class Entry:
    """A job in SLURM's queue."""

    id: str
    _: KW_ONLY
    cluster: str = ""  # Ids are unique only within one, and `--clusters` may have picked another than ours.
    task: str = ""  # ARRAY_INDEX. The plain id of an array's last task names all of its tasks.

    @staticmethod
    def enclosing() -> Entry:
        array, index = map(os.environ.get, ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
        return Entry(os.environ["SLURM_JOB_ID"], task=f"{array}_{index}" if array and index else "")

    @staticmethod
    def submit(script: str, options: Sequence[sbatch.Option]) -> Entry:
        """Submits a batch script, whose directives are `options`."""
        env = _sbatch_environment(options)
        given, label = {each.name: each.value for each in options}, f"viceroy-{secrets.token_hex(6)}"
        command = ["sbatch", "--parsable", "--comment=" + f"{given.get('comment', '')} {label}".lstrip()]
        try:
            # Not after a timeout, when the job may have been accepted.
            answer = _repeated(lambda: _run(command, env, script), _COMMAND_SECONDS, _UNHEARD)
        except RuntimeError as error:
            if re.search(_UNHEARD, str(error)) or not re.search(f"{_UNANSWERED}|timed out", str(error)):
                raise
            say(f"{error}; looking for the job in the queue")
            clusters = given.get("clusters") or env.get("SBATCH_CLUSTERS") or env.get("SLURM_CLUSTERS", "")
            try:
                entry = Entry._labelled(label, clusters)
            except RuntimeError as unseen:
                raise RuntimeError(
                    f"{error}, and {unseen}; if a job with the comment {label} appears, cancel it"
                ) from None
            if entry is None:
                raise
            return entry
        if not (found := re.search(r"^(\d+)(?:;(.*))?$", answer, re.MULTILINE)):
            raise RuntimeError(f"sbatch gave no job id: {answer.strip()!r}")
        return Entry(found[1], cluster=found[2] or "")

    @staticmethod
    def _labelled(label: str, clusters: str) -> Entry | None:
        command = ["squeue", "--noheader", f"--user={os.getuid()}", "--Format=JobID:|,Cluster:|,Comment:|"]
        env = _environment() | ({"SLURM_CLUSTERS": clusters} if clusters else {})
        for _ in range(_LOOKS):
            queue = _repeated(lambda: _run(command, env), _COMMAND_SECONDS)
            if found := re.search(rf"^ *(\d+) *\|(.*?)\|.*{label}", queue, re.MULTILINE):
                return Entry(found[1], cluster=found[2].strip() if clusters else "")
            time.sleep(QUERY_SECONDS)
        return None

    @property
    def holds_this_process(self) -> bool:
        return self.id == os.environ.get("SLURM_JOB_ID")

    @property
    def _name(self) -> str:
        return self.task or self.id

    def _environment(self) -> dict[str, str]:
        return _environment() | ({"SLURM_CLUSTERS": self.cluster} if self.cluster else {})

    def _run(self, *command: str) -> str:
        return _run(command, self._environment())

    def step_environment(self) -> dict[str, str]:
        """The variables for an `srun` in this job. They lack the token, with which srun fails."""
        return {name: value for name, value in self._environment().items() if name != "SLURM_JWT"}

    def query(self) -> Status:
        """Its status, from one call of `squeue`."""
        fields = "--Format=State:|,RestartCnt:|,NodeList:|,Reason:|,BatchFlag:|,Requeue:|"
        try:
            answer = self._run("squeue", "--noheader", "--states=all", f"--jobs={self._name}", fields)
        except RuntimeError as error:
            if _UNKNOWN not in str(error):
                raise
            answer = ""
        if not answer.strip():
            return Status("GONE")
        if not (found := re.match(r"\s*(\w+) *\| *(\d+) *\|(.*?)\|(.*?)\|(.*)", answer)):
            raise RuntimeError(f"squeue gave an answer of an unknown form: {answer.strip()!r}")
        state = "RUNNING" if found[1] in _RUNNING else found[1]
        requeueable = state == "RUNNING" and re.findall(r"\d", found[5]) == ["1", "1"]
        return Status(state, int(found[2]), found[3].strip(), found[4].strip(), requeueable)

    def status(self) -> Status:
        return _repeated(self.query, _patience())

    def description(self) -> str:
        return _repeated(lambda: self._run("scontrol", "show", "job", self._name), _patience())

    def exclude(self, nodes: str) -> None:
        """Replaces the nodes that the job must keep off. It keeps its place in the queue."""
        self._run("scontrol", "update", f"JobId={self._name}", f"ExcNodeList={nodes}")

    def requeue(self) -> None:
        _repeated(lambda: self._run("scontrol", "requeue", self._name), _COMMAND_SECONDS, _UNHEARD)

    def cancel(self, *options: str) -> None:
        """Cancels the job, unless it has ended already."""
        try:
            _repeated(lambda: self._run("scancel", *options, self._name), _COMMAND_SECONDS, _UNANSWERED)
        except RuntimeError as error:
            if _UNKNOWN not in str(error) and "already completing" not in str(error):
                raise
