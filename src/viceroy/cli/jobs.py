"""The subcommands that manage a job: `apply`, `exec`, `shell`, `kill` and `context`."""

from __future__ import annotations

import argparse
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from viceroy import actor
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.actor import HostMesh, SupervisionError
from viceroy.actor.futures import in_background
from viceroy.compat import stand_in_for_monarch
from viceroy.job import JobTrait, contexts, exec_command, job_load, load_current_job, set_current_job, shell


def _pairs(flag: str, texts: list[str], value: Callable[[str], Any]) -> dict[str, Any]:
    try:
        return {name: value(rest) for name, rest in (text.split("=", 1) for text in texts)}
    except ValueError:
        raise UsageError(f"{flag} takes NAME={'NUMBER' if value is int else 'VALUE'}.") from None


def _numbers(flag: str, text: str | None) -> dict[str, int] | None:
    return _pairs(flag, text.split(","), int) if text else None


def _meshes(job: JobTrait, name: str | None) -> dict[str, HostMesh]:
    state = job.state()
    if name is not None and name not in state._hosts:
        raise UsageError(f"the job has no mesh named {name!r}; it has {', '.join(state._hosts)}.")
    return {name: state._hosts[name]} if name else state._hosts


def _one_host(mesh: HostMesh, point: dict[str, int] | None) -> dict[str, int]:
    for label, index in (point or {}).items():
        if not 0 <= index < dict(mesh.extent).get(label, 0):
            raise UsageError(f"--point {label}={index} is not in the mesh, which is {mesh.extent}.")
    return dict.fromkeys(mesh.extent, 0) | (point or {})


def _apply(flags: argparse.Namespace) -> int:
    if flags.job:
        set_current_job(flags.job)
    for name, mesh in _meshes(load_current_job(), None).items():
        print(f"{name}: {len(mesh)} host{'s' * (len(mesh) > 1)} ready")
    return 0


def _exec(flags: argparse.Namespace) -> int:
    command = flags.command[1:] if flags.command[:1] == ["--"] else flags.command
    if flags.module:
        command = ["-m", *flags.module, *command]
    elif flags.script:
        text = sys.stdin.read() if flags.script == "-" else Path(flags.script).read_text()
        command = ["bash", "-c", text, flags.script, *command]
    if not command:
        say("name a command (see `viceroy exec --help`).")
        return 1
    options: dict[str, Any] = {"env": _pairs("-e", flags.env, str), "workdir": flags.workdir}
    options["per_host"], point = _numbers("--per-host", flags.per_host), _numbers("--point", flags.point)
    job = load_current_job()
    try:
        meshes = _meshes(job, flags.mesh)
        if point or not (flags.all or flags.mesh):
            mesh = next(iter(meshes.values()))
            return exec_command(mesh, command, point=_one_host(mesh, point), **options).get()
        folder = Path(".monarch", "logs", f"exec-{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6}")
        print(f"Output is in {folder}", flush=True)
        runs = [
            exec_command(mesh, command, output_dir=folder / name, **options) for name, mesh in meshes.items()
        ]
        return max(future.get() for future in [in_background(run.get) for run in runs])
    finally:
        if flags.kill:
            job.kill()


def _shell(flags: argparse.Namespace) -> int:
    env, point, job = _pairs("-e", flags.env, str), _numbers("--point", flags.point), load_current_job()
    try:
        mesh = next(iter(_meshes(job, flags.mesh).values()))
        return shell(mesh.slice(**_one_host(mesh, point)), env=env, workdir=flags.workdir)
    finally:
        if flags.kill:
            job.kill()


def _kill_context(name: str) -> None:
    path = contexts.state_path(name).resolve()
    if not path.exists():
        return print(f"The context {name} has no job.")
    sys.path.insert(0, str(Path.cwd()))  # Its class may be the user's own.
    job = job_load(path)
    what = str(job)
    try:
        job.kill()
        print(f"Released {what}.")
    except NotImplementedError as error:
        say(f"{error}; forgetting it")
    path.unlink(missing_ok=True)


def _kill(flags: argparse.Namespace) -> int:
    _kill_context(flags.context or contexts.current())
    return 0


def _context(flags: argparse.Namespace) -> int:
    if (flags.name is None) != (flags.action == "ls"):
        raise UsageError("`viceroy context ls` takes no name, and the other actions need one.")
    if flags.action == "ls":
        for name in contexts.names():
            print("*" if name == contexts.current() else " ", name)
    elif flags.action == "create":
        contexts.folder(flags.name).mkdir(parents=True, exist_ok=True)
    elif flags.action == "use":
        contexts.use(flags.name)
    else:
        _kill_context(flags.name)
        if flags.name == contexts.current():
            contexts.use()
        shutil.rmtree(contexts.folder(flags.name), ignore_errors=True)
    return 0


def run(flags: argparse.Namespace) -> int:
    """Runs the command on a job that the flags name, and returns the exit status."""
    if flags.as_monarch:
        stand_in_for_monarch()
    actor.unhandled_fault_hook = lambda failure: None  # Whatever matters here also fails a call.
    commands = {"apply": _apply, "exec": _exec, "shell": _shell, "kill": _kill, "context": _context}
    try:
        return commands[flags.job_command](flags)
    except (OSError, ValueError, ImportError) as error:
        raise UsageError(f"{error}.") from None
    except (RuntimeError, SupervisionError) as error:
        say(printable(f"{error}."))
        return 1
