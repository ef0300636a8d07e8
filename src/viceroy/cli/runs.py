"""`viceroy attach` and `viceroy stop`."""

import argparse
import dataclasses
from collections.abc import Iterable

from viceroy.launch import commands
from viceroy.runlog.events import RunStarted
from viceroy.runlog.status import Status
from viceroy.runlog.view import PlainView, View
from viceroy.train.config import Config
from viceroy.train.view import LiveView


def attach(flags: argparse.Namespace) -> int:
    """Shows the run as its own terminal would, and returns its exit status."""
    out = flags.out.absolute()

    def open_view(start: RunStarted, status: Status, news: Iterable[str]) -> View:
        if "model" not in start.config:
            return PlainView(news)
        config = dataclasses.replace(Config.as_logged(start.config), out=out)  # The folder may have moved.
        return LiveView(config, status, news)

    return commands.attach(out, open_view)


def stop(flags: argparse.Namespace) -> int:
    """Stops the run, and releases its machines."""
    return commands.stop(flags.out.absolute())
