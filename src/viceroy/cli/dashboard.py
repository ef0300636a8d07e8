"""`viceroy dashboard`, `viceroy report`, and the flag that starts a dashboard beside a run."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from viceroy._base.extras import install_command
from viceroy._base.text import printable
from viceroy._base.usage import UsageError
from viceroy.settings.flags import add_flags, flags_or_defaults
from viceroy.settings.run import RunConfig

_EXTRAS = {"matplotlib": "figures", "tensorboard": "tensorboard"}
_SEND_SECONDS = 600.0
_WHERE = "HOST:PORT, PORT or HOST (default: 127.0.0.1, on port 8265 or any free one)"


@contextlib.contextmanager
def _naming_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise UsageError(f"That needs {package}: {install_command(_EXTRAS[package])}") from None


@_naming_extras()
def _dashboard(flags: argparse.Namespace) -> int:
    if not os.path.isdir(flags.out):
        raise UsageError(f"There is no folder {flags.out}.")
    from viceroy.dashboard import server
    from viceroy.inspection import dashboard_address

    with contextlib.ExitStack() as stack:
        try:
            token, listener, on_event = (
                dashboard_address.make_token(),
                dashboard_address.listen(flags.listen),
                None,
            )
            if flags.tensorboard:
                from viceroy.dashboard.board import Board

                board = Board(flags.tensorboard / flags.out.resolve().name)
                on_event = stack.enter_context(contextlib.closing(board)).add
        except (ValueError, OSError) as error:
            raise UsageError(f"{error}.") from None
        print("Dashboard:", dashboard_address.url(listener, token), flush=True)
        server.serve(flags.out.resolve(), listener, token, on_event)
    return 0


@_naming_extras()
def _report(flags: argparse.Namespace) -> int:
    from viceroy.dashboard import report

    trackers = flags_or_defaults(flags, RunConfig, ["report_to"])["report_to"]
    targets = flags.out or ([] if flags.tensorboard or trackers else [flags.runs[0] / "report.html"])
    report.write(flags.runs, targets, flags.tensorboard)
    for target in targets:
        print("Report:", printable(str(target)))
    if flags.tensorboard:
        print("TensorBoard's --logdir:", printable(str(flags.tensorboard)))
    return max(_send(run, trackers) for run in flags.runs) if trackers else 0


def _send(out: Path, trackers: Sequence[str]) -> int:
    from viceroy.launch import reporting

    reporting.check_installed(trackers)
    with reporting.reporting(out, trackers, _SEND_SECONDS) as behind:
        pass
    return int(bool(behind))


def add_dashboard_flag(parser: argparse._ActionsContainer) -> None:
    """Adds `--dashboard` and `--dashboard-at` to a command that starts a run."""
    parser.add_argument(
        "--dashboard", action="store_true", help="serve a live page for as long as the run goes"
    )
    parser.add_argument("--dashboard-at", metavar="ADDRESS", help=f"the same, at {_WHERE}")


@contextlib.contextmanager
def dashboard_if_asked(flags: argparse.Namespace, config: RunConfig) -> Iterator[None]:
    """Serves the run's dashboard for the length of the block, if the flags ask for one."""
    if not (flags.dashboard or flags.dashboard_at) or config.dry_run:
        yield
        return
    if config.detach:
        raise UsageError(
            "--dashboard would end with this command. For a detached run, use `viceroy dashboard`."
        )
    from viceroy.inspection.dashboard_process import Dashboard

    try:
        dashboard = Dashboard(config.out, flags.dashboard_at)
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    with contextlib.closing(dashboard):
        print("Dashboard:", dashboard.url, flush=True)
        yield


def add_dashboard_commands(add: Callable[[str, str, object], argparse.ArgumentParser]) -> None:
    """Adds `dashboard` and `report`."""
    dashboard = add("dashboard", "Serve a live page of a run, and its Prometheus metrics.", _dashboard)
    dashboard.add_argument("out", type=Path, metavar="DIR", help="the run's --out, or a job's folder")
    dashboard.add_argument("--listen", metavar="ADDRESS", help=_WHERE)
    report = add(
        "report", "Write runs as one self-contained page, or as a figure, or send them to a tracker.", _report
    )
    report.add_argument("runs", type=Path, nargs="+", metavar="DIR", help="each run's --out")
    report.add_argument(
        "--out",
        type=Path,
        action="append",
        metavar="FILE",
        help="a .html, .png or .svg file; may be repeated (default: report.html in the first DIR)",
    )
    add_flags(report, RunConfig, ["report_to"])
    for parser in (dashboard, report):
        parser.add_argument(
            "--tensorboard", type=Path, metavar="FOLDER", help="write TensorBoard's files there"
        )
