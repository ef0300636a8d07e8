"""The actor that houses a run's lighthouse. It keeps each event until a manager has logged it."""

import asyncio
import collections
import contextlib
import itertools
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from viceroy import ft
from viceroy._base.locks import is_locked
from viceroy.actor import Actor, SupervisionError, concurrent_endpoint, endpoint
from viceroy.job.worker_job import tcp
from viceroy.orchestrator import file_server, liveness
from viceroy.orchestrator.policy import effects, inputs
from viceroy.runlog import events
from viceroy.runlog.folder import log_path, running_path
from viceroy.runlog.summary import last_event
from viceroy.runlog.writer import EventLog
from viceroy.settings.run import RunConfig

POLL_SECONDS = 0.5
"""How long a manager's call waits for an event."""
LEASE_SECONDS = 3.0
"""For how long a lighthouse on one of the hosts commits after its lease was last renewed."""

_ALONE_SECONDS = 2.0
_MOST_HELD = 1 << 18  # Training pauses at a quarter as many commits.
_MOST_TAKEN = 1024


@dataclass(frozen=True)
class LighthouseSpec:
    """What a lighthouse is started with."""

    config: RunConfig
    order: effects.StartLighthouse
    job: str
    address: str
    network: ft.Network | None
    predecessor_lease: float | None
    """None if it needs no lease, since a successor would have to take the same address."""
    lease_file: Path | None


def _record(order: effects.StartLighthouse) -> events.Json | None:
    """The last commit as `ft.Lighthouse` takes it. Another library's commits are none of its business."""
    if not order.last or "chain" not in order.last.extra:
        return {} if order.is_successor else None
    return events.to_json(order.last) | {"loss": math.nan if order.last.loss is None else order.last.loss}


def _open(spec: LighthouseSpec, through_server: bool) -> ft.Lighthouse:
    config, address, idle = spec.config, spec.address, spec.order.idle
    if address.endswith(":0") and (host := os.environ.get("VICEROY_HOST")):
        address = tcp(host, 0)  # From its worker's --interface.
    return ft.Lighthouse(
        spec.job,
        spec.order.replicas,
        min_replicas=config.min_replicas,
        address=address,
        network=spec.network,
        term=spec.order.term,
        last=_record(spec.order),
        checkpoints=None if idle else file_server.PREFIX * through_server + str(config.checkpoints),
        checkpoint_every="off" if idle else config.checkpoint_every,
        keep_checkpoints=config.keep_checkpoints,
        checkpoint_last=not idle and config.checkpoint_every != "off",
        resume=spec.order.from_checkpoint,
        absence_timeout=min(config.absence_timeout, config.silence_timeout),
        silence_timeout=config.silence_timeout,
        step_timeout=config.step_timeout,
        lease=0.0 if spec.predecessor_lease is None else LEASE_SECONDS,
        predecessor_lease=spec.predecessor_lease or 0.0,
        snapshots=config.snapshots == "on",
        history=spec.order.history,
    )


class LighthouseActor(Actor):
    """The manager's calls renew its lease, and so does reading its lease file.

    With no manager it goes on only while that file is there, so that a successor or a later run can end it.
    When no manager will come back, it stops the job with a checkpoint and ends the log.
    """

    def __init__(self, spec: LighthouseSpec, files: Any) -> None:
        self._out, self._watch = spec.config.out, liveness.ControllerWatch(spec.config)
        self._files = files
        file_server.use(files)
        self._lighthouse = _open(spec, through_server=files is not None)
        self._manager_term = self._count = 0
        self._asked = time.monotonic()
        self._held: collections.deque[tuple[int, float, inputs.Input]] = collections.deque()
        self._news = asyncio.Event()
        self._doubt = 0  # The number of the last event that has put steps in doubt.
        self._doubt_heard = asyncio.Event()
        self._doubt_heard.set()
        self._abandoned = False
        if path := spec.lease_file:
            threading.Thread(target=self._watch_lease_file, args=[path], name="lease", daemon=True).start()

    @endpoint
    async def introduce(
        self, manager_term: int, controller: Any, files: Any
    ) -> tuple[str, events.ProcStarted]:
        """Takes a new manager or file server. Returns its address, and the event of its start."""
        if self._obeys(manager_term):
            self._watch.follow(controller)
            self._files = files
            file_server.use(files)
        return self._lighthouse.address, events.proc_started("lighthouse")

    @concurrent_endpoint
    async def serve(self, controller: Any) -> None:
        """Collects the lighthouse's events for as long as the proc lives."""
        self._watch.follow(controller)
        with liveness.may_have_to_save(self._out):
            tasks = [asyncio.create_task(each) for each in (self._collect(), self._outlive_controller())]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            liveness.end_this_proc()

    async def _outlive_controller(self) -> None:
        await self._watch.abandoned()
        self._abandoned = True
        self._doubt_heard.set()
        self._lighthouse.stop()
        while not any(isinstance(message, inputs.JobStopped) for _, _, message in reversed(self._held)):
            self._news.clear()
            await self._keep_file_server(True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), 1)
        with contextlib.suppress(OSError):
            if running_path(self._out).exists() and not is_locked(log_path(self._out)):
                self._end_log()
                running_path(self._out).unlink()
        await self._keep_file_server(False)

    async def _keep_file_server(self, wanted: bool) -> None:
        with contextlib.suppress(SupervisionError, TimeoutError):
            if self._files is not None:
                await asyncio.wait_for(self._files.stay.call_one(wanted).as_asyncio(), 5)

    def _end_log(self) -> None:
        """Adds the commits and the checkpoints that the controller has missed, and how the run has ended."""
        before, commit = last_event(self._out, events.Event), last_event(self._out, events.Commit)
        checkpoint, now = last_event(self._out, events.Checkpoint), time.monotonic()
        logged, step = ((commit.epoch, commit.round), commit.step) if commit else ((0, 0), 0)
        saved, savable = checkpoint.step if checkpoint else None, False
        with contextlib.closing(EventLog(self._out)) as log:
            for _, when, message in self._held:
                match message:
                    case events.Commit() if (message.epoch, message.round) > logged:
                        step = log.append(replace(message, time=time.time() - now + when)).step
                    case events.Checkpoint() if message.step != saved:
                        saved = log.append(message).step
                    case events.CheckpointFailed():
                        log.append(message)
                    case inputs.JobStopped():
                        savable = message.savable
            if isinstance(before, events.RunEnded):
                log.append(before)
            elif savable and saved != step:
                log.append(events.RunFailed(f"The controller was lost, and step {step} was not saved.", step))
            else:
                log.append(events.RunInterrupted(step, "the controller was lost"))

    async def _collect(self) -> None:
        # The loop's own pool would gain threads up to its limit, though each call follows the one before.
        loop, thread = asyncio.get_running_loop(), ThreadPoolExecutor(1, "events")
        while len(self._held) < _MOST_HELD:
            for fields in await loop.run_in_executor(thread, self._lighthouse.take_events, POLL_SECONDS):
                self._count += 1
                message = inputs.from_lighthouse(file_server.with_plain_path(fields))
                self._held.append((self._count, time.monotonic(), message))
                self._news.set()
                if isinstance(message, inputs.GoingBack) and message.doubt and not self._abandoned:
                    self._doubt = self._count
                    self._doubt_heard.clear()
            # The next call goes back before those steps. If this proc then died with no manager knowing of
            # the doubt, its successor would accept their snapshots.
            await self._doubt_heard.wait()

    def _watch_lease_file(self, lease_file: Path) -> None:
        while True:
            now = time.monotonic()
            try:
                lease_file.read_bytes()  # Over NFS, only opening a file asks the server.
                self._lighthouse.renew(now, heard=False)
            except FileNotFoundError:
                if now - self._asked > _ALONE_SECONDS:
                    liveness.end_this_proc()
            except OSError:
                pass  # The file system is in trouble, which says nothing about the run.
            time.sleep(POLL_SECONDS)

    def _obeys(self, manager_term: int) -> bool:
        self._manager_term = max(self._manager_term, manager_term)
        return manager_term == self._manager_term

    @concurrent_endpoint
    async def take(
        self, manager_term: int, heard: int, logged: int, heard_at: float, wait: float
    ) -> tuple[float, list[tuple[int, float, inputs.Input]]]:
        """This host's time, and the events after number `heard`, each with its number and its age in seconds.

        Those up to `logged` are no longer kept for a successor.
        `heard_at` is the time of the last answer. The lease counts from then, however late this call comes.
        """
        if not self._obeys(manager_term):
            await asyncio.sleep(wait)
            return 0.0, []
        self._asked = time.monotonic()
        self._lighthouse.renew(heard_at, heard=True)
        if heard >= self._doubt:
            self._doubt_heard.set()
        while self._held and self._held[0][0] <= logged:
            self._held.popleft()
        if self._count <= heard and wait and heard_at:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._news.wait()
        first = max(0, len(self._held) - (self._count - heard))
        now, oldest = time.monotonic(), itertools.islice(self._held, first, first + _MOST_TAKEN)
        return now, [(number, now - when, message) for number, when, message in oldest]

    @endpoint
    async def obey(self, manager_term: int, order: effects.LighthouseOrder) -> None:
        """Carries out an order of the manager with that term, unless that has been succeeded."""
        if not self._obeys(manager_term):
            return
        match order:
            case effects.DeclareDead():
                self._lighthouse.declare_dead(order.replica, order.incarnation)
            case effects.ScaleJob():
                self._lighthouse.scale(order.replicas)
            case effects.StopJob():
                self._lighthouse.stop(order.restarts)
            case effects.ConfirmLogged():
                self._lighthouse.logged(order.round, order.epoch)
            case effects.MakeRoom():
                self._lighthouse.make_room()
            case effects.KillLighthouse():
                liveness.end_this_proc()

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.
