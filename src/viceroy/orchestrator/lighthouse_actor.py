"""The actor that houses a run's lighthouse. It keeps each event until a manager has taken it."""

import asyncio
import collections
import contextlib
import itertools
import os
import threading
import time
from pathlib import Path
from typing import Any

from viceroy import ft
from viceroy._base.locks import is_locked
from viceroy.actor import Actor, SupervisionError, concurrent_endpoint, endpoint
from viceroy.job._workers import tcp
from viceroy.orchestrator import file_server, liveness
from viceroy.runlog import events
from viceroy.runlog.events import Event, proc_started
from viceroy.settings.run import RunConfig

POLL_SECONDS = 0.5
LEASE_SECONDS = 3.0
_ALONE_SECONDS = 2.0
_MOST_HELD = 1 << 18  # Training pauses at a quarter as many commits.
_MOST_TAKEN = 1024


class LighthouseActor(Actor):
    """With no manager, it goes on only while the file `warrant` is there, so that a successor or a later run
    can end it. The manager's calls and that file both renew its lease. When no manager will come back, it
    stops the job with a checkpoint.
    """

    def __init__(
        self, config: RunConfig, options: dict[str, Any], lease_file: Path | None, files: Any
    ) -> None:
        self._config, self._watch = config, liveness.ControllerWatch(config)
        self._files = files
        file_server.use(files)
        if options["address"].endswith(":0") and (host := os.environ.get("VICEROY_HOST")):
            options["address"] = tcp(host, 0)  # By its worker's --interface.
        self._lighthouse = ft.Lighthouse(**options)
        self._manager_term = self._count = 0
        self._asked = time.monotonic()
        self._held: collections.deque[tuple[int, float, Event]] = collections.deque()
        self._news = asyncio.Event()
        if lease_file:
            threading.Thread(
                target=self._watch_lease_file, args=[lease_file], name="warrant", daemon=True
            ).start()

    @endpoint
    async def introduce(self, manager_term: int, controller: Any, files: Any) -> tuple[str, Event]:
        if self._obeys(manager_term):
            self._watch.follow(controller)
            self._files = files
            file_server.use(files)
        return self._lighthouse.address, proc_started("lighthouse")

    @concurrent_endpoint
    async def serve(self, controller: Any) -> None:
        self._watch.follow(controller)
        with liveness.may_have_to_save(self._config.out):
            tasks = [asyncio.create_task(each) for each in (self._collect(), self._outlive_controller())]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            liveness.end_this_proc()

    async def _outlive_controller(self) -> None:
        await self._watch.abandoned()
        self._lighthouse.stop()
        while not any(event["event"] == "stopped" for _, _, event in reversed(self._held)):
            self._news.clear()
            await self._keep_file_server(True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), 1)
        with contextlib.suppress(OSError):
            if liveness.marker(self._config.out).exists() and not is_locked(
                events.log_path(self._config.out)
            ):
                self._end_log()
                liveness.marker(self._config.out).unlink()
        await self._keep_file_server(False)

    async def _keep_file_server(self, wanted: bool) -> None:
        with contextlib.suppress(SupervisionError, TimeoutError):
            if self._files is not None:
                await asyncio.wait_for(self._files.stay.call_one(wanted).as_asyncio(), 5)

    def _end_log(self) -> None:
        """Adds the commits and the checkpoints that the controller has missed, and how the run has ended."""
        out, now = self._config.out, time.monotonic()
        before, commit, checkpoint = (events.last_event(out, kind) for kind in (None, "commit", "checkpoint"))
        place = (commit["epoch"], commit["round"]) if commit else (0, 0)
        step, saved, savable = commit["step"] if commit else 0, checkpoint and checkpoint["step"], False
        with contextlib.closing(events.EventLog(out)) as log:
            for _, when, event in self._held:
                match event:
                    case {"event": "commit"} if (event["epoch"], event["round"]) > place:
                        step = log.append({"time": time.time() - now + when, **event})["step"]
                    case {"event": "checkpoint"} if event["step"] != saved:
                        saved = log.append(event)["step"]
                    case {"event": "checkpoint_failed"}:
                        log.append(event)
                    case {"event": "stopped"}:
                        savable = event["savable"]
            ending = {"event": "run_interrupted", "step": step, "cause": "the controller was lost"}
            if savable and saved != step:
                ending |= {
                    "event": "run_failed",
                    "cause": f"The controller was lost, and step {step} was not saved.",
                }
            log.append(before if before and before["event"] in events.ENDINGS else ending)

    async def _collect(self) -> None:
        while len(self._held) < _MOST_HELD:
            for event in await asyncio.to_thread(self._lighthouse.take_events, POLL_SECONDS):
                self._count += 1
                self._held.append((self._count, time.monotonic(), file_server.with_plain_path(event)))
                self._news.set()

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
    ) -> tuple[float, list[tuple[int, float, Event]]]:
        """This host's time, and the events after that one, each with its number and its age in seconds.

        Those up to `logged` are no longer kept for a successor.
        `heard_at` is the time of the last answer. The lease counts from then, however late this call comes.
        """
        if not self._obeys(manager_term):
            await asyncio.sleep(wait)
            return 0.0, []
        self._asked = time.monotonic()
        self._lighthouse.renew(heard_at, heard=True)
        while self._held and self._held[0][0] <= logged:
            self._held.popleft()
        if self._count <= heard and wait and heard_at:
            self._news.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._news.wait()
        first = max(0, len(self._held) - (self._count - heard))
        now, oldest = time.monotonic(), itertools.islice(self._held, first, first + _MOST_TAKEN)
        return now, [(number, now - when, event) for number, when, event in oldest]

    @endpoint
    async def do(self, manager_term: int, method: str, *arguments: object) -> None:
        if self._obeys(manager_term):
            getattr(self._lighthouse, method)(*arguments)

    @endpoint
    async def die(self) -> None:
        """For `--fault lighthouse`."""
        liveness.end_this_proc()

    def _handle_undeliverable_message(self, envelope: object) -> bool:
        return True  # The manager has died, and may have a successor.
