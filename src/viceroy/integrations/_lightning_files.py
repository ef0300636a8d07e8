"""Lightning takes a new name wherever it finds a file, even one that this run wrote before a restart."""

import csv
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

from viceroy.ft import protection

_logs, _folders = itertools.count(), itertools.count()


def keep_log_folders(pl: Any) -> None:
    """After a restart, the loggers go on in the `version_N` that they had."""

    def remembered(logger: Any, choose: Callable[[Any], int]) -> Any:
        return protection.remember(f"Lightning's log {next(_logs)}", lambda: choose(logger))

    for kind in (pl.loggers.TensorBoardLogger, pl.loggers.CSVLogger):
        kind._get_next_version = functools.partialmethod(remembered, kind._get_next_version)

    writer = importlib.import_module(f"{pl.__name__}.loggers.csv_logs").ExperimentWriter
    clear = writer._check_log_dir_exists

    def append(self: Any) -> None:
        first: list[None] = []
        protection.remember(f"CSV in {self.log_dir}", lambda: first.append(clear(self)))
        if not first and self._fs.isfile(self.metrics_file_path):
            with self._fs.open(self.metrics_file_path, "r", newline="") as file:
                self.metrics_keys = next(csv.reader(file), [])

    writer._check_log_dir_exists = append


class Checkpoints:
    """Lets a repeated step write over the checkpoint that it wrote before, and not a `-v1` beside it.

    A name is taken if the file was there before this run, or is among those `written` up to the snapshot.
    """

    def __init__(self, trainer: Any, wrap: Callable[[object, str, Callable[..., Any]], None]) -> None:
        self.written: list[str] = []
        for callback in trainer.checkpoint_callbacks:
            if hasattr(callback, "file_exists"):
                key = f"Lightning's checkpoints {next(_folders)}"
                find = functools.partial(callback._fs.find, callback.dirpath)
                earlier = protection.remember(key, find) if trainer.is_global_zero else None
                taken = functools.partial(self._is_taken, callback._fs, trainer.strategy.broadcast(earlier))
                wrap(callback, "file_exists", taken)

    def _is_taken(
        self, files: Any, earlier: list[str], exists: Callable[..., bool], path: str, trainer: Any
    ) -> bool:
        if exists(path, trainer) and (path in self.written or files._strip_protocol(path) in earlier):
            return True
        if path not in self.written:
            self.written.append(path)
        return False
