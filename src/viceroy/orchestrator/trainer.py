"""The actor in each trainer proc. Its owner imports this module too, so only workloads import torch."""

import ctypes
import os
import signal
import sys
import traceback
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self

from viceroy import _core, ft
from viceroy._base import routes
from viceroy.actor import Actor, Port, current_rank, endpoint
from viceroy.orchestrator import file_server
from viceroy.runlog.events import Event, proc_started
from viceroy.settings.run import RunConfig


@dataclass(frozen=True)
class RankPlacement:
    """What a trainer is told besides its seat."""

    slot: int  # Its replica's number among those on the host.
    store: int  # The port of the replica's store, if it has several ranks.
    blank: bool  # Initial weights would only be overwritten.
    local_ranks: int  # How many of the replica's ranks each of its hosts has.
    store_host: str
    owner: "Port[Report] | None" = None

    def report(self, report: "Report") -> None:
        if self.owner:
            self.owner.send(report)

    def tell(self, event: Event) -> None:
        """Puts it in the run's log. It goes by the supervisor, who knows the manager's successors."""
        self.report(Noted(event))

    def gpu(self, rank: int, gpus: int) -> int:
        return (self.slot * self.local_ranks + rank % self.local_ranks) % gpus


class Fatal(Exception):
    """A restart would fail the same way. The text says what to change."""

    def __init__(self, advice: str, for_all: bool) -> None:
        super().__init__(advice)
        self.for_all = for_all


class Outdated(Exception):
    """The fork server has imported other code than the launch's."""


class Workload(Protocol):
    """What the trainers do. It is pickled to each."""

    @property
    def preload(self) -> list[str]: ...

    def on_this_host(self) -> Self:
        """Called once by each replica's supervisor, and by the trainers of one that spans hosts."""

    def without_own_preloads(self) -> Self:
        """For when the user's modules are no longer on the disk as they were at the launch."""

    def train(self, seat: ft.Seat, placement: RankPlacement) -> str | None:
        """Returns a digest of the final weights. The job stays open, for replicas that come late."""


@dataclass(frozen=True)
class RunContext:
    """What every actor of a run is told."""

    config: RunConfig
    workload: Workload
    seat: ft.Seat  # Of replica 0.
    manager: Port[Event]
    term: int  # The manager's.
    controller: Any  # Its Presence.
    files: Any  # Its FileServer, if the hosts do not see the checkpoints' folder.


@dataclass(frozen=True)
class Started:
    event: Event


@dataclass(frozen=True)
class Noted:
    event: Event


@dataclass(frozen=True)
class Joined:
    pass


@dataclass(frozen=True)
class Done:
    digest: str | None
    released: bool = False


@dataclass(frozen=True)
class Failed:
    rank: int | None
    cause: str
    secondary: bool = False  # Probably the effect of a failure whose own report is still on its way.
    fatal: Literal["", "replica", "job"] = ""
    hung: bool = False  # Its procs live, and their stacks say why.
    log: list[str] | None = None  # Its last lines, if they came with the news of its end.
    in_preload: bool = False


Report = Started | Noted | Joined | Done | Failed


class Trainer(Actor):
    def __init__(self, run: RunContext, seat: ft.Seat, owner: Port[Report]) -> None:
        self._workload = run.workload
        file_server.use(run.files)
        self._seat = replace(seat, rank=current_rank().rank)
        self._owner, self._config, self._joined = owner, run.config, False
        if seat.network and "VICEROY_HOST" in os.environ:  # From its worker's --interface.
            self._seat = replace(self._seat, network=replace(seat.network, host=os.environ["VICEROY_HOST"]))
        # Its host ignores SIGTERM, but a trainer leaves on it.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_IGN:
            ctypes.CDLL(None).signal(signal.SIGTERM, None)
        event = proc_started(
            "trainer", replica=seat.replica, rank=self._seat.rank, incarnation=seat.incarnation
        )
        run.manager.send(event)
        owner.send(Started(event))

    @endpoint
    def meet(self, host: str) -> tuple[int, int]:
        """On rank 0: its pid, and the port of a store for the replica's ranks at that address."""
        from viceroy.orchestrator import process_groups

        return os.getpid(), process_groups.offer_store(self._seat, host) if self._seat.ranks > 1 else 0

    @endpoint
    def train(self, placement: RankPlacement) -> None:
        from viceroy.orchestrator import process_groups

        placement = replace(placement, owner=self._owner)
        ft.launcher.seat = self._seat
        ft.launcher.on_join = self._on_join
        ft.launcher.on_event = lambda event: placement.tell(file_server.with_plain_path(event))
        ft.launcher.on_commit = lambda commit: placement.tell({"event": "commit", **commit})
        try:
            if self._config.hosts_per_replica > 1:
                routes.use_interface_toward(placement.store_host)
                placement = process_groups.reach_store(self._seat, placement)
                self._workload = self._workload.on_this_host()
            digest = self._workload.train(self._seat, placement)
            if not self._joined and self._seat.replica == self._seat.rank == 0:
                print(
                    "viceroy: the script made no ft.Job or Manager, so its replicas shared nothing",
                    file=sys.stderr,
                )
            self._owner.send(Done(digest))
        except ft.Stopped as stop:
            self._owner.send(Done(None, stop.released))
        except Fatal as error:
            self._owner.send(Failed(self._seat.rank, str(error), fatal="job" if error.for_all else "replica"))
        except Outdated as error:
            self._owner.send(Failed(self._seat.rank, str(error), in_preload=True))
        except Exception as error:
            secondary = isinstance(error, ft.Excluded) or process_groups.is_collective_error(error)
            self._owner.send(Failed(self._seat.rank, traceback.format_exc(), secondary))
            for job in [*ft.launcher.jobs, *ft.launcher.managers]:
                job.close(failed=True)

    def _on_join(self) -> None:
        self._joined = True
        self._owner.send(Joined())

    @endpoint
    def ask(self, request: str) -> Any:
        return getattr(self._workload, request)()

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.


class Redirector(Actor):
    """Shares a trainer's proc but not its thread, which is busy."""

    @endpoint
    def redirect(self, seat: ft.Seat, files: Any) -> None:
        _core.redirect_members(seat.job, seat.lighthouse)
        file_server.use(files)

    @endpoint
    def leave(self) -> None:
        """At the next commit, also if the script has its own use for SIGTERM."""
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            os.kill(os.getpid(), signal.SIGTERM)
        elif jobs := list(ft.launcher.jobs):
            for job in jobs:
                job.resign()
        else:
            os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def holds_unsaved_steps(self) -> bool:
        return any(job._session.holds_unsaved_steps() for job in list(ft.launcher.jobs))
