"""The flags of the subcommands that look into a program from outside."""

import argparse
from collections.abc import Callable
from pathlib import Path


def _inspect(flags: argparse.Namespace) -> int:
    from viceroy.cli.inspection import run  # Late, so that --help and mistakes are answered at once.

    return run(flags)


def _debug(flags: argparse.Namespace) -> int:
    from viceroy.cli.debug import run

    return run(flags.folder, flags.port)


def add_inspection_commands(add: Callable[[str, str, object], argparse.ArgumentParser]) -> None:
    """Adds `status`, `stack`, `logs`, `trace` and `debug`."""

    def command(name: str, about: str) -> argparse.ArgumentParser:
        parser = add(name, about, _inspect)
        parser.set_defaults(inspection=name)
        parser.add_argument(
            "folder",
            type=Path,
            nargs="?",
            default=Path(".monarch"),
            metavar="DIR",
            help="a run's --out, or a program's VICEROY_INSPECT (default: the current job's)",
        )
        return parser

    def add_choice(parser: argparse.ArgumentParser) -> None:
        which = parser.add_mutually_exclusive_group()
        which.add_argument("--replica", type=int, metavar="N", help="only this replica's trainers")
        which.add_argument("--name", default="", metavar="TEXT", help="only procs with this in their name")
        parser.add_argument("--rank", type=int, metavar="N", help="only this rank of each mesh")

    parser = command("status", "Say where a run stands, with its hosts, procs, actors and faults.")
    parser.add_argument("--faults", action="store_true", help="every fault, with all that is known of it")
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = command("logs", "Print what procs have written, on any host.")
    add_choice(parser)
    parser.add_argument("--grep", default="", metavar="TEXT", help="only lines that contain this")
    parser.add_argument("-n", "--lines", type=int, default=100, metavar="N", help="the last N (default: 100)")
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the program ends")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each line")

    parser = command("stack", "Print every proc's Python stack, with those that are alike in one group.")
    add_choice(parser)
    parser.add_argument("--all", action="store_true", help="of a training run, not only the trainers")
    parser.add_argument("--json", action="store_true", help="print a JSON list of the groups")

    parser = command("trace", "Record the calls between a program's procs, for Perfetto.")
    parser.add_argument("--seconds", type=float, default=5.0, help="for how long (default: 5)")
    parser.add_argument(
        "--out", type=Path, default=Path("trace.json"), metavar="FILE", help="default: trace.json"
    )

    parser = add("debug", "Talk to the actors that sit at a breakpoint(), on any host.", _debug)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="as in `status`")
    which.add_argument("--port", type=int, metavar="N", help="what the program printed, if it has no DIR")
