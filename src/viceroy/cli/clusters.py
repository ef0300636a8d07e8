"""The flags of the subcommands that manage a job, or a training run from outside."""

import argparse
from collections.abc import Callable
from pathlib import Path


def _run(flags: argparse.Namespace) -> int:
    from viceroy.cli.jobs import run  # Late, so that --help and mistakes are answered at once.

    return run(flags)


def _attach(flags: argparse.Namespace) -> int:
    from viceroy.cli.runs import attach

    return attach(flags)


def _stop(flags: argparse.Namespace) -> int:
    from viceroy.cli.runs import stop

    return stop(flags)


def add_cluster_commands(add: Callable[[str, str, object], argparse.ArgumentParser]) -> None:
    """Adds `attach`, `stop`, `apply`, `exec`, `shell`, `kill` and `context`."""

    def command(name: str, about: str) -> argparse.ArgumentParser:
        parser = add(name, about, _run)
        parser.set_defaults(job_command=name)
        parser.add_argument("--as-monarch", action="store_true", help="make `import monarch` give Viceroy")
        return parser

    def add_place(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--point", metavar="DIM=N[,DIM=N...]", help="which host (default: the first)")
        parser.add_argument(
            "-e", dest="env", action="append", default=[], metavar="NAME=VALUE", help="a variable"
        )
        parser.add_argument("--workdir", metavar="DIR", help="the working directory on the host")
        parser.add_argument("--kill", action="store_true", help="release the job afterwards")

    for name, run, about in [
        ("attach", _attach, "Watch a run until it ends. Ctrl-C leaves it going."),
        (
            "stop",
            _stop,
            "Stop a run with a checkpoint, and release its machines. Again, and it stops at once.",
        ),
    ]:
        parser = add(name, about, run)
        parser.add_argument("out", type=Path, metavar="DIR", help="the run's --out")

    parser = command("apply", "Make a job the current one, and bring up its hosts.")
    parser.add_argument("job", nargs="?", metavar="MODULE.ATTRIBUTE", help="default: the current job")

    parser = command("exec", "Run a command on the current job's hosts.")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--one", action="store_true", help="on one host, printing the output (the default)")
    where.add_argument("--all", action="store_true", help="on every host, with the output in files")
    where.add_argument("--mesh", metavar="NAME", help="on every host of this mesh, or with --point on one")
    add_place(parser)
    parser.add_argument("--per-host", metavar="DIM=N[,DIM=N...]", help="several processes on each host")
    parser.add_argument(
        "--script", metavar="FILE", help="a bash script on this machine, or - for standard input"
    )
    parser.add_argument(
        "-m", dest="module", nargs=argparse.REMAINDER, help="a Python module, and its arguments"
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a command, and its arguments")

    parser = command("shell", "Open a shell on one of the current job's hosts.")
    parser.add_argument("--mesh", metavar="NAME", help="default: the first")
    add_place(parser)

    parser = command("kill", "Release a job's hosts, and forget it.")
    parser.add_argument("context", nargs="?", help="default: the current one")

    parser = command("context", "Keep several jobs side by side. Removing a context releases its job.")
    parser.add_argument("action", choices=["create", "use", "rm", "ls"])
    parser.add_argument("name", nargs="?")
