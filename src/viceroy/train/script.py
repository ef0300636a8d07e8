"""The workload of `viceroy run --replicas`: the user's own script, as `__main__` on every rank."""

import os
import sys
from dataclasses import dataclass
from typing import Self

from viceroy import ft
from viceroy.spmd import run_as_main
from viceroy.train.trainer import Place

COPIED = ".viceroy-copy.json"  # In a workspace that the controller's folder has been copied to.


@dataclass(frozen=True)
class Script:
    arguments: list[str]
    preload: list[str]
    replicas: int
    replicas_per_host: int
    directory: str  # The controller's.

    def on_this_host(self) -> Self:
        return self

    def _starts_there(self) -> bool:
        """A worker that the user started may have the script only in a directory of its own."""
        first = self.arguments[0]
        there = first == "-m" or os.path.exists(os.path.join(self.directory, first))
        return there and os.access(self.directory, os.X_OK)

    def train(self, seat: ft.Seat, place: Place) -> None:
        from viceroy.train import sharding

        sharding.stand_in_for_torchrun(seat, place, self.replicas, self.replicas_per_host)
        first, *rest = self.arguments
        if os.path.exists(os.path.join(workspace := os.environ.get("WORKSPACE_DIR", os.devnull), COPIED)):
            os.chdir(workspace)
            first = os.path.relpath(first, self.directory) if os.path.isabs(first) else first
        elif self._starts_there():
            os.chdir(self.directory)
            sys.path.insert(0, self.directory)
        try:
            run_as_main([first, *rest])
        except ft.Stopped:
            raise
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise RuntimeError(f"the script exited with {exit.code!r}") from exit
        finally:  # The proc is killed when the run ends.
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
        for job in [job for job in ft.launcher.jobs if not job._ended]:  # It left its loop early.
            job.close()
        for manager in list(ft.launcher.managers):
            manager.close()
