"""The `viceroy` command."""

import argparse
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from viceroy import __version__
from viceroy._base.text import printable, say
from viceroy._base.usage import UsageError
from viceroy.cli.clusters import add_cluster_commands
from viceroy.cli.dashboard import add_dashboard_commands, add_dashboard_flag, dashboard_if_asked
from viceroy.cli.examples import EXAMPLES
from viceroy.cli.inspection_flags import add_inspection_commands
from viceroy.cli.programs import add_program_commands
from viceroy.cli.training import add_training_commands
from viceroy.settings.flags import add_flags, add_launch_flags
from viceroy.settings.run import RunConfig
from viceroy.train.config import Config
from viceroy.train.shorthands import Shorthands


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def format_help(self) -> str:
        example = EXAMPLES.get(self.prog.partition(" ")[2] or "train")
        return super().format_help() + (f"\nexample:\n  viceroy {example}\n" if example else "")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`).")


def _train(flags: argparse.Namespace) -> int:
    from viceroy.train import settings

    config = settings.from_flags(flags)
    # Late, so that --help and mistakes are answered at once.
    from viceroy.launch.start import launch
    from viceroy.train.program import TrainingProgram

    with dashboard_if_asked(flags, config):
        return launch(TrainingProgram(config))


def _version(flags: argparse.Namespace) -> int:
    print("viceroy", __version__)
    return 0


def _completion(flags: argparse.Namespace) -> int:
    import shtab

    root, commands = flags.tree
    for action in (action for command in commands.choices.values() for action in command._actions):
        if action.type is Path or action.dest == "script" or re.search("DIR|PATH|FILE", str(action.metavar)):
            action.complete = shtab.FILE
    print(shtab.complete(root, flags.shell))
    return 0


def _parser() -> _Parser:
    parser = _Parser(prog="viceroy", description="Distributed PyTorch that trains through faults.")
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    parser.set_defaults(run=None, parser=parser)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(name: str, about: str, run: object) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=about, description=about)
        command.set_defaults(run=run, parser=command)
        return command

    train = add("train", "Train a language model on several replicas, through faults.", _train)
    train.usage = "viceroy train [options]"
    add_flags(train, Config)
    add_flags(train.add_argument_group("the optimizer, and all other settings"), Shorthands)
    add_flags(train.add_argument_group("replicas, faults and checkpoints"), RunConfig)
    add_dashboard_flag(train)
    add_launch_flags(train)
    add_program_commands(add)
    add_inspection_commands(add)
    add_dashboard_commands(add)
    add_training_commands(add)
    add_cluster_commands(add)
    completion = add("completion", "Print a shell's completion script for these commands.", _completion)
    completion.add_argument("shell", choices=["bash", "zsh"])
    completion.set_defaults(tree=(parser, commands))

    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0 done, 1 failed, 2 bad usage or input, 130 interrupted."""
    if sys.stderr is None:  # It was closed.
        sys.stderr = io.StringIO()
    try:
        flags, unknown = _parser().parse_known_args(argv)
        if unknown:  # Reported here, where the message can point to the command's own help.
            flags.parser.error(f"unrecognised arguments: {' '.join(unknown)}")
        run = _version if flags.version else flags.run
        if run is None:
            flags.parser.error("name a command, such as `viceroy train`")
        return int(run(flags))
    except UsageError as error:
        say(printable(str(error)))
        return 2
    except KeyboardInterrupt:
        return 130
