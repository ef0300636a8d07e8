"""The subcommands that start programs and hosts: `run`, `worker`, `credentials` and `doctor`."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from viceroy._base.text import say
from viceroy._base.usage import UsageError
from viceroy.cli import torchrun
from viceroy.cli.dashboard import add_dashboard_flag, dashboard_if_asked
from viceroy.ft.seat import CREDENTIAL_FILES
from viceroy.settings.flags import add_flags, add_launch_flags, flags_given
from viceroy.settings.run import RunConfig

_CA, _KEY = CREDENTIAL_FILES
_NOT_FOR_DOCTOR = ("detach", "dry_run", "nodes")


def _run(flags: argparse.Namespace) -> int:
    if flags.module and flags.module[0].startswith("-"):  # In torchrun, other flags may follow -m.
        rest, flags.module = [*flags.module, *flags.script], None
        flags.module, flags.script = flags.parser.parse_args(rest, flags).script, []
    if not flags.module and not flags.script:
        raise UsageError("name a script, or -m and a module (see `viceroy run --help`).")
    if not flags.module and not (
        os.path.exists(flags.script[0]) or (flags.no_python and shutil.which(flags.script[0]))
    ):
        raise UsageError(f"there is no script named {flags.script[0]}.")
    if flags.as_monarch:
        from viceroy.compat import stand_in_for_monarch

        stand_in_for_monarch()
    arguments = ["-m", *flags.module, *flags.script] if flags.module else flags.script
    if torchrun.is_asked_for(flags):
        return torchrun.run(flags, arguments)
    if (flags.dashboard or flags.dashboard_at) and flags.replicas is None and flags.config is None:
        raise UsageError(
            "--dashboard needs --replicas or --nproc-per-node. "
            "An actor program calls its job's enable_telemetry()."
        )
    if flags.preload or flags.config is not None or flags_given(flags, RunConfig):
        from viceroy.cli import run_settings

        config, replicated = run_settings.run_config_from_flags(flags)
        from viceroy.launch.start import launch, run_on_cluster
        from viceroy.script.program import ScriptProgram
        from viceroy.script.sources import Sources

        if not replicated:
            return run_on_cluster(config, arguments)
        preload = tuple(name for names in flags.preload for name in names.split(","))
        with dashboard_if_asked(flags, config):
            return launch(ScriptProgram(config, arguments, preload, Sources.read(arguments)))
    os.execv(sys.executable, [sys.executable, *arguments])


def _worker(flags: argparse.Namespace) -> int:
    from viceroy.actor.workers import TRUST_ALL, start_worker

    folder = flags.credentials
    if folder is None and not flags.trust_all_connections:
        raise UsageError(
            "whoever reaches a worker can run code on it: pass --credentials DIR (see `viceroy credentials`) "
            "or --trust-all-connections."
        )
    try:
        address, wait = start_worker(
            folder and folder / _KEY, folder / _CA if folder else TRUST_ALL, flags.address
        )
    except (OSError, ValueError, NotImplementedError) as error:
        raise UsageError(f"{error}.") from None
    print(f"Listening at {address}", flush=True)
    try:
        wait()
    except RuntimeError as error:
        say(f"{error}.")
        return 1
    return 0


def _credentials(flags: argparse.Namespace) -> int:
    from viceroy.actor import make_credentials

    paths = flags.folder / _CA, flags.folder / _KEY
    if any(path.exists() for path in paths):
        raise UsageError(f"{flags.folder} already holds credentials.")
    try:
        flags.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, pem in zip(paths, make_credentials(), strict=True):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(pem)
    except (OSError, ValueError) as error:
        raise UsageError(f"{error}.") from None
    print(f"Wrote {paths[0]} and {paths[1]}. Copy both to each worker and to the client.")
    return 0


def _doctor(flags: argparse.Namespace) -> int:
    from viceroy.cli import run_settings
    from viceroy.doctor.command import run, run_across

    launch = {
        name: value
        for name, value in run_settings.launch_from_flags(flags).items()
        if name not in _NOT_FOR_DOCTOR
    }
    if launch.get("launcher", "local") == "local":
        return run(flags.self_test)
    if not flags.self_test or len(launch.get("hosts", ())) == 1:
        raise UsageError("a launcher needs --self-test, and two hosts.")
    return run_across(launch)


def add_program_commands(add: Callable[[str, str, object], argparse.ArgumentParser]) -> None:
    """Adds `run`, `worker`, `credentials` and `doctor`."""
    run = add("run", "Run a training script as torchrun would or in replicas, or a program of actors.", _run)
    run.add_argument("--as-monarch", action="store_true", help="make `import monarch` give Viceroy")
    replicated = run.add_argument_group("with --replicas or torchrun's flags")
    add_flags(replicated, RunConfig)
    replicated.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE[,MODULE...]",
        help="imported once, besides torch, for quick restarts",
    )
    add_dashboard_flag(replicated)
    torchrun.add_torchrun_flags(run)
    add_launch_flags(run)
    run.add_argument(
        "-m", "--module", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments"
    )
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")

    worker = add("worker", "Make this machine a host for actors, until a client shuts it down.", _worker)
    worker.add_argument("address", help="tcp://HOST:PORT, where port 0 picks a free one, or ipc://PATH")
    access = worker.add_mutually_exclusive_group()
    access.add_argument("--credentials", type=Path, metavar="DIR", help="admit only holders of these")
    access.add_argument("--trust-all-connections", action="store_true", help="admit anyone, unencrypted")

    credentials = add("credentials", "Make the credentials for one job's workers and client.", _credentials)
    credentials.add_argument("folder", type=Path, metavar="DIR")
    doctor = add("doctor", "Report this machine's GPUs, RDMA cards and limits, with remedies.", _doctor)
    doctor.add_argument(
        "--self-test", action="store_true", help="also test transfers, collectives and a heal"
    )
    add_launch_flags(doctor, without=_NOT_FOR_DOCTOR)
