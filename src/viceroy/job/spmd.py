"""Monarch's way to run a torchrun command from Python. Here that is `viceroy run` with torchrun's flags."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from viceroy.actor import this_host

from ._trait import JobState

__all__ = ["SPMDJob", "serve"]

_LAUNCHERS = ("slurm", "kubernetes", "skypilot", "ssh")
_TORCHRUN = ("torchrun", "torch.distributed.run")


def _arguments(command: Sequence[str]) -> list[str]:
    """Those for `viceroy run`. Whatever comes before torchrun or Python is a wrapper, and is left out."""
    for index, word in enumerate(command):
        name, rest = os.path.basename(word), list(command[index + 1 :])
        if name in _TORCHRUN:
            return ["--nproc-per-node=1", *rest]  # A later flag wins.
        if name.startswith("python") and rest[:2] not in [["-m", each] for each in _TORCHRUN]:
            return ["--nproc-per-node=1", *rest]
    raise ValueError(f"expected a command of torchrun or python, not {list(command)}")


class SPMDJob:
    """A torchrun command and where to run it. Its machines are held only during `run_spmd`."""

    def __init__(self, arguments: list[str], env: Mapping[str, str], local: bool) -> None:
        self._arguments, self._env, self._local = arguments, dict(env), local
        self._process: subprocess.Popen[bytes] | None = None

    def run_spmd(self) -> None:
        """Runs the command to its end, through faults. Raises RuntimeError if the run fails or is stopped."""
        command = [sys.executable, "-m", "viceroy", "run", *self._arguments]
        with subprocess.Popen(command, env=os.environ | self._env) as self._process:
            status = self._process.wait()
        if status:
            raise RuntimeError(f"the run has ended with status {status}")

    def state(self, cached_path: object = None) -> JobState:
        """On a local scheduler, `workers` is this machine."""
        if not self._local:
            raise NotImplementedError("an SPMDJob holds no machines between runs; use a job such as SlurmJob")
        return JobState({"workers": this_host()})

    def kill(self) -> None:
        """From another thread: stops a run that is going, with a checkpoint if it is protected."""
        if self._process:
            self._process.terminate()


def serve(
    appdef: Any,
    scheduler: str = "local_cwd",
    scheduler_cfg: Mapping[str, Any] | None = None,
    env: Mapping[str, str] | None = None,
) -> SPMDJob:
    """Takes a torchrun command as a list, or a TorchX `AppDef` with one role.

    `scheduler` is a local one of TorchX, or one of Viceroy's launchers. Each key of `scheduler_cfg` is a flag
    of `viceroy run`, such as `partition` or `out`.
    """
    flags, variables = [], dict(env or {})
    if not isinstance(command := appdef, list):
        if len(appdef.roles) != 1:
            raise ValueError(f"an SPMD job has one role, not {len(appdef.roles)}")
        (role,) = appdef.roles
        command, variables = [role.entrypoint, *role.args], variables | dict(role.env or {})
        flags.append(f"--nnodes={role.num_replicas}")
    if not (local := scheduler.startswith("local")):
        if scheduler not in _LAUNCHERS:
            raise ValueError(f"the scheduler must be local_cwd, {', '.join(_LAUNCHERS)}, not {scheduler!r}")
        if variables:
            raise ValueError(
                "a scheduler's nodes get their variables from scheduler_cfg's `setup`, not `env`"
            )
        flags.append(f"--launcher={scheduler}")
    for name, value in (scheduler_cfg or {}).items():
        flag, values = "--" + name.replace("_", "-"), value if isinstance(value, list) else [value]
        flags += [flag if each is True else f"{flag}={each}" for each in values if each is not False]
    return SPMDJob([*flags, *_arguments(command)], variables, local)
