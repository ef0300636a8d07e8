"""The workload of `viceroy run --replicas`: the user's own script, as `__main__` on every rank."""

import atexit
import importlib.util
import os
import signal
import sys
import threading
from dataclasses import dataclass, replace
from typing import Self

from viceroy import ft
from viceroy.actor.main_thread import on_main_thread
from viceroy.actor.source import is_users
from viceroy.orchestrator.workload import Failed, Fatal, Joined, Outdated, RankPlacement, Workload
from viceroy.script import pinning
from viceroy.script.sources import Sources
from viceroy.spmd import run_as_main

PRELOAD = ["viceroy.script.preload"]
COPIED = ".viceroy-copy.json"  # In a workspace that the controller's folder has been copied to.
_JOBLESS = (
    "The script steps an optimizer but has made no ft.Job or Manager, so each replica would train a model of "
    "its own. Put the loop in an ft.Job (see docs/own-loop.md), or give --nproc-per-node in place of "
    "--replicas."
)


def _is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module.partition(".")[0])
    return bool(spec and spec.origin and not is_users(spec.origin))


def flush_output() -> None:
    """Flushes standard output and standard error."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()


def exit_as_python_does(earlier: set[threading.Thread]) -> None:
    """A script may save its model in a thread, or in an exit handler."""
    for stop_pool in reversed(threading._threading_atexits):  # type: ignore[attr-defined]
        stop_pool()
    while threads := [thread for thread in set(threading.enumerate()) - earlier if not thread.daemon]:
        threads[0].join()
    atexit._run_exitfuncs()
    flush_output()


@dataclass(frozen=True)
class Script(Workload):
    """Runs the script, with the code that it had at the launch."""

    arguments: list[str]
    preload: list[str]
    replicas: int
    replicas_per_host: int
    directory: str  # The controller's.
    sources: Sources
    imported: str  # The folder for modules that `sources` lacks, if the hosts see it.
    postponed: tuple[str, ...] = ()  # Those of `--preload` that each trainer imports for itself.

    def _base_preload(self) -> list[str]:
        return PRELOAD

    def without_own_preloads(self) -> Self:
        """Leaves the user's modules out of the fork server. Each trainer imports them by itself."""
        installed = list(filter(_is_installed, self.preload))
        kept = (
            self._base_preload() if installed == self.preload else installed
        )  # An installed one imports the user's.
        dropped = (module for module in self.preload if module not in kept)
        return replace(self, preload=kept, postponed=(*self.postponed, *dropped))

    def _starts_there(self) -> bool:
        """A worker that the user started may have the script only in a directory of its own."""
        first = self.arguments[0]
        there = (
            first == "-m" or os.path.exists(os.path.join(self.directory, first)) or not os.path.exists(first)
        )
        return there and os.access(self.directory, os.X_OK)

    def _pin_code(self, seat: ft.Seat, placement: RankPlacement) -> None:
        pins = pinning.Pins(self.sources, os.getcwd(), self.imported)
        # Straight to the supervisor, since the script may catch the error.
        pins.on_refusal = lambda cause: placement.report(Failed(seat.rank, cause, fatal="replica"))
        if self.preload != self._base_preload() and (path := pins.first_outdated()):
            raise Outdated(f"{path} was preloaded, and has changed since the run was launched.")
        pinning.install(pins)
        for module in self.postponed:
            importlib.import_module(module)

    def _enter(self, seat: ft.Seat, placement: RankPlacement, own: list[str] | None = None) -> list[str]:
        """Goes to the script's directory, pins its code, and returns its arguments, or this node's `own`."""
        first, *rest = own or self.arguments
        if os.path.exists(os.path.join(workspace := os.environ.get("WORKSPACE_DIR", os.devnull), COPIED)):
            os.chdir(workspace)
            first = os.path.relpath(first, self.directory) if os.path.isabs(first) else first
        elif self._starts_there():
            os.chdir(self.directory)
            sys.path.insert(0, self.directory)
        self._pin_code(seat, placement)
        return [first, *rest]

    def _on_jobless(self, seat: ft.Seat, placement: RankPlacement) -> None:
        if self.replicas == 1 and seat.replica == 0:
            return placement.report(Joined())  # There is no other copy, and its start is over.
        placement.report(Failed(seat.rank, _JOBLESS, fatal="job"))
        raise Fatal(_JOBLESS, for_all=True)

    @on_main_thread
    def train(self, seat: ft.Seat, placement: RankPlacement) -> None:
        """Runs the script as `__main__`, with torchrun's variables."""
        from viceroy.orchestrator import process_groups
        from viceroy.script import jobless

        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:  # Python has not seen the trainer reset it.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        process_groups.stand_in_for_torchrun(seat, placement, self.replicas, self.replicas_per_host)
        arguments = self._enter(seat, placement)
        threads = set(threading.enumerate())
        atexit._clear()  # The proc is killed when the run ends, so only the script's handlers will ever run.
        try:
            with jobless.watching(self.sources, lambda: self._on_jobless(seat, placement)):
                run_as_main(arguments)
        except ft.Stopped:
            raise
        except SystemExit as exit:
            if exit.code not in (None, 0):
                failure = RuntimeError(f"the script exited with {exit.code!r}")
                raise failure.with_traceback(exit.__traceback__) from None
        finally:
            flush_output()
        for job in [job for job in ft.launcher.jobs if not job._ended]:  # It left its loop early.
            job.close()
        for manager in list(ft.launcher.managers):
            manager.close()
        exit_as_python_does(threads)
