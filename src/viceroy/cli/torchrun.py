"""`viceroy run` with torchrun's flags."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import os
import sys
import uuid
from typing import Any

from viceroy._base.usage import UsageError
from viceroy.cli.dashboard import dashboard_if_asked
from viceroy.settings.flags import add_flags, flags_given
from viceroy.settings.parsing import read_toml
from viceroy.settings.run import RunConfig
from viceroy.settings.schema import declarations, flag
from viceroy.settings.torchrun import TorchrunConfig

# torchrun takes any abbreviation, and these are the ones in use.
_SHORT = {"nproc_per_node": ["--nproc"], "nnodes": ["--nnode"], "redirects": ["-r"], "tee": ["-t"]}
_REFUSED = ("logs_specs", "event_log_handler", "duplicate_stdout_filters", "duplicate_stderr_filters")
_FOR_REPLICAS = ("replicas", "min_replicas", "spares", "procs_per_replica", "hosts_per_replica", "reduce")
_NEED_A_PEER = ("nan", "corrupt", "flip-gradient", "flip-activation", "flip-sum", "bad-chip", "lighthouse")


def add_torchrun_flags(parser: argparse.ArgumentParser) -> None:
    """Adds them, each also in its spelling with underscores."""
    add_flags(parser.add_argument_group("as torchrun"), TorchrunConfig)
    kinds = {name: each.type for name, each in declarations(TorchrunConfig).items()}
    for name, kind in (kinds | dict.fromkeys(("max_restarts", *_REFUSED), str)).items():
        spellings = [f"--{name}"] * ("_" in name) + _SHORT.get(name, []) + [flag(name)] * (name in _REFUSED)
        options: dict[str, Any] = {"action": "store_const", "const": True} if kind is bool else {}
        if name in kinds and declarations(TorchrunConfig)[name].setting.commas:
            options["action"] = "append"
        if spellings:
            parser.add_argument(*spellings, dest=name, help=argparse.SUPPRESS, **options)


def is_asked_for(flags: argparse.Namespace) -> bool:
    """Whether the command has one of torchrun's own flags. Its variables count where it has none of ours."""
    names = [*declarations(TorchrunConfig), *_REFUSED]
    if any(getattr(flags, name) is not None for name in names):
        return True
    plain = (
        flags.replicas is None and flags.config is None and flags.launcher is None and not flags.as_monarch
    )
    return plain and "PET_NPROC_PER_NODE" in os.environ


def _with_variables(flags: argparse.Namespace) -> argparse.Namespace:
    """As in torchrun, `PET_NNODES` stands for `--nnodes`. Kubeflow's operators give the flags that way."""
    flags = argparse.Namespace(**vars(flags))
    declared = {**declarations(TorchrunConfig), "max_restarts": declarations(RunConfig)["max_restarts"]}
    for name, each in declared.items():
        if getattr(flags, name) is None and (text := os.environ.get(f"PET_{name.upper()}")):
            setattr(
                flags, name, text != "0" if each.type is bool else [text] if each.setting.commas else text
            )
    return flags


def _run_config(flags: argparse.Namespace, torchrun: TorchrunConfig) -> tuple[RunConfig, int, bool]:
    """And the restarts of a script that cannot be restored, and whether each node has its own command."""
    from viceroy import gpu
    from viceroy.cli import run_settings

    given = read_toml(flags.config, RunConfig) | flags_given(flags, RunConfig)
    if name := next((name for name in _FOR_REPLICAS if name in given), None):
        raise UsageError(
            f"{flag(name)} is for replicas, and torchrun's flags ask for one group. Leave one out."
        )
    if kind := next((kind for kind in given.get("fault", ()) if kind in _NEED_A_PEER), None):
        raise UsageError(f"--fault {kind} needs --replicas, since only another replica would notice it.")
    elsewhere = given.get("launcher", "local") != "local" or bool(given.get("workers"))
    if not torchrun.nproc_per_node.isdecimal() and elsewhere and not given.get("gpus_per_node"):
        raise UsageError("--nproc-per-node must be a number for other machines, unless --gpus-per-node says.")
    gpus = 0 if torchrun.nproc_per_node.isdecimal() else given.get("gpus_per_node") or gpu.count()
    fixed: dict[str, Any] = {
        "replicas": 1,
        "procs_per_replica": torchrun.processes(gpus) * torchrun.nodes,
        "hosts_per_replica": torchrun.nodes,
    }
    on_loopback = "host" in given.get("fault", ()) and flags.node_rank is None and not flags.rdzv_endpoint
    if meet := torchrun.nodes > 1 and not elsewhere and not on_loopback:
        if given.get("detach"):
            raise UsageError("--detach needs a --launcher or --workers, and not a command on each node.")
        if not (credentials := given.get("credentials") or os.environ.get("VICEROY_CREDENTIALS")):
            raise UsageError(
                "Whoever reaches a node could run code on it, so the nodes need credentials. Run `viceroy "
                "credentials DIR` once, in a folder that they all see or get a copy of, and then add "
                "--credentials DIR or set VICEROY_CREDENTIALS=DIR."
            )
        # Their addresses are known once they have met.
        fixed |= {"credentials": credentials, "workers": tuple(map(str, range(torchrun.nodes)))}
    return run_settings.run_config_from_flags(flags, fixed)[0], given.get("max_restarts", 0), meet


def run(flags: argparse.Namespace, arguments: list[str]) -> int:
    """Runs the script as one group. Returns the exit status."""
    if name := next((name for name in _REFUSED if getattr(flags, name) not in (None, "null")), None):
        raise UsageError(f"torchrun's {flag(name)} is not supported. The run's events are in --out.")
    flags = _with_variables(flags)
    torchrun = TorchrunConfig(**flags_given(flags, TorchrunConfig))
    if torchrun.no_python and arguments[0] == "-m":
        raise UsageError("--no-python cannot be combined with -m.")
    if not torchrun.no_python and (python := os.environ.get("PYTHON_EXEC", sys.executable)) != sys.executable:
        torchrun, arguments = dataclasses.replace(torchrun, no_python=True), [python, "-u", *arguments]
    config, plain_restarts, meet = _run_config(flags, torchrun)
    if not meet and (torchrun.standalone or flags.rdzv_id is None):
        torchrun = dataclasses.replace(torchrun, rdzv_id=str(uuid.uuid4()))
    if config.procs_per_host > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # Before a fork server imports torch.

    from viceroy.launch import rendezvous
    from viceroy.launch.start import launch
    from viceroy.script.group_program import GroupProgram
    from viceroy.script.sources import Sources
    from viceroy.script.variables import set_first

    sources = Sources.read(["-m"] if torchrun.no_python else arguments)
    path = f"{arguments[1].replace('.', os.sep)}.py" if arguments[0] == "-m" else arguments[0]
    os.environ.update(set_first(sources.text(os.path.abspath(path)) or b""))
    with contextlib.ExitStack() as stack:
        head, of_nodes = None, {}
        if meet and not config.dry_run:
            if not (head := rendezvous.Head.open(torchrun, config)):
                return rendezvous.follow(torchrun, config, arguments)
            nodes = stack.enter_context(head).gather(arguments)
            config = dataclasses.replace(config, workers=tuple(node.address for node in nodes))
            of_nodes = {
                index: node.arguments for index, node in enumerate(nodes) if node.arguments != arguments
            }
        preload = tuple(name for names in flags.preload for name in names.split(","))
        stack.enter_context(dashboard_if_asked(flags, config))
        status = launch(GroupProgram(config, arguments, preload, sources, torchrun, plain_restarts, of_nodes))
        if head:
            head.status = status
        return status
