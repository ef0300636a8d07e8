"""The actor in each trainer proc. Its owner imports this module too, so only workloads import torch."""

import ctypes
import os
import signal
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from viceroy import _core, ft
from viceroy._base import routes
from viceroy._base.text import say
from viceroy._base.tracebacks import format_as_python_does
from viceroy.actor import Actor, Port, current_rank, endpoint
from viceroy.ft.snapshot_files import SnapshotHost
from viceroy.orchestrator import file_server
from viceroy.orchestrator.policy import inputs
from viceroy.orchestrator.workload import (
    Done,
    Failed,
    Fatal,
    Joined,
    Outdated,
    RankPlacement,
    Report,
    Started,
    Workload,
)
from viceroy.runlog.events import ProcStarted
from viceroy.settings.run import RunConfig


@dataclass(frozen=True)
class RunContext:
    """What the supervisors and trainers of a run are told."""

    config: RunConfig
    workload: Workload
    seat: ft.Seat
    """That of replica 0."""
    manager: Port[inputs.Input]
    term: int
    """The manager's."""
    controller: Any
    """The controller's `Liveness`."""
    files: Any
    """The controller's `FileServer`, if the hosts do not see the checkpoints' folder."""


class Trainer(Actor):
    """Runs the workload on one rank, and reports to the replica's supervisor."""

    def __init__(self, run: RunContext, seat: ft.Seat, owner: Port[Report]) -> None:
        self._workload = run.workload
        file_server.use(run.files)
        self._checkpoints = file_server.PREFIX * (run.files is not None) + str(run.config.checkpoints)
        self._seat = replace(seat, rank=current_rank().rank)
        self._owner, self._config, self._joined = owner, run.config, False
        if seat.network and "VICEROY_HOST" in os.environ:  # From its worker's --interface.
            self._seat = replace(self._seat, network=replace(seat.network, host=os.environ["VICEROY_HOST"]))
        # It may have inherited its host's choice to ignore SIGTERM, but a trainer leaves on that signal.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
            ctypes.CDLL(None).signal(signal.SIGTERM, None)
        event = ProcStarted(
            "trainer", os.getpid(), socket.gethostname(), seat.replica, self._seat.rank, seat.incarnation
        )
        run.manager.send(event)
        owner.send(Started(event))

    @endpoint
    def open_store(self, host: str) -> int:
        """On rank 0: the port, at that address, of a store at which the replica's ranks meet."""
        from viceroy.orchestrator import process_groups

        return process_groups.offer_store(self._seat, host) if self._seat.ranks > 1 else 0

    @endpoint
    def train(self, placement: RankPlacement, snapshots: list[SnapshotHost]) -> None:
        """Runs the workload, and reports how that has ended. `snapshots` has the replica's hosts, or none."""
        from viceroy.orchestrator import process_groups

        placement = replace(placement, owner=self._owner, checkpoints=self._checkpoints)
        ft.launcher.seat = self._seat
        ft.launcher.snapshots = snapshots[self._seat.rank // placement.local_ranks] if snapshots else None
        ft.launcher.on_join = self._on_join
        ft.launcher.on_event = lambda event: placement.tell(
            inputs.from_trainer(file_server.with_plain_path(event))
        )
        ft.launcher.on_commit = lambda commit: placement.tell(
            inputs.from_trainer({"event": "commit", **commit})
        )
        try:
            if self._config.hosts_per_replica > 1:
                routes.use_interface_toward(placement.store_host)
                placement = process_groups.reach_store(self._seat, placement)
                self._workload = self._workload.on_this_host()
            digest = self._workload.train(self._seat, placement)
            if not self._joined and not placement.group and self._seat.replica == self._seat.rank == 0:
                say("the script made no ft.Job or Manager, so its replicas shared nothing")
            self._owner.send(Done(digest))
        except ft.Stopped as stop:
            self._owner.send(Done(None, stop.released))
        except Fatal as error:
            self._owner.send(Failed(self._seat.rank, str(error), fatal="job" if error.for_all else "replica"))
        except Outdated as error:
            self._owner.send(Failed(self._seat.rank, str(error), in_preload=True))
        except Exception as error:
            excluded = isinstance(error, ft.Excluded)
            secondary = excluded or process_groups.is_collective_error(error)
            self._owner.send(Failed(self._seat.rank, format_as_python_does(error), secondary, excluded))
            for job in [*ft.launcher.jobs, *ft.launcher.managers]:
                job.close(failed=True)

    def _on_join(self) -> None:
        self._joined = True
        self._owner.send(Joined())

    @endpoint
    def ask(self, call: Callable[[Any], object]) -> object:
        """Calls it with this trainer's copy of the workload. None if another rank has died meanwhile."""
        from viceroy.orchestrator import process_groups

        try:
            return call(self._workload)
        except Exception as error:
            if process_groups.is_collective_error(error):
                return None
            raise

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.


class Redirector(Actor):
    """Takes orders in a trainer's proc while the trainer's own thread is busy."""

    @endpoint
    def redirect(self, seat: ft.Seat, files: Any) -> None:
        """Points the proc at a new lighthouse or file server."""
        _core.redirect_members(seat.job, seat.lighthouse)
        file_server.use(files)

    @endpoint
    def leave(self) -> None:
        """Leaves the job at the next commit, also if the script has its own use for SIGTERM."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)
        elif jobs := list(ft.launcher.jobs):
            for job in jobs:
                job.resign()
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def stop_group(self, number: int, protected: bool) -> None:
        """Has a protected script stop with a checkpoint, and sends any other that signal."""
        ft.launcher.stop_signal, ft.launcher.signalled = number, not protected
        if group := ft.launcher.group:
            group.stop_wanted = True
        if not protected:
            os.killpg(os.getpid(), number)

    @endpoint
    def holds_unsaved_steps(self) -> bool:
        """Whether one of the proc's jobs has steps that are in no checkpoint. A group is told to stop."""
        if group := ft.launcher.group:
            group.stop_wanted = True
            return bool(group.protected and group.protection and not group.protection.closed)
        return any(job._session.holds_unsaved_steps() for job in list(ft.launcher.jobs))
