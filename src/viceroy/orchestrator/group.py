"""The supervisor of a run that is one group of ranks, as under torchrun."""

import asyncio
import contextlib
import copy
import secrets
import time
from typing import Any

from viceroy.actor import Actor, ActorError, HostMesh, SupervisionError, endpoint
from viceroy.config import configure
from viceroy.ft.snapshot_files import SnapshotHost
from viceroy.orchestrator.policy import effects, inputs
from viceroy.orchestrator.replica import Incarnation, ReplicaActor
from viceroy.orchestrator.trainer import Redirector, RunContext
from viceroy.orchestrator.workload import Active, Failed, Noted, Report, Workload
from viceroy.runlog import events

_POLL_SECONDS = 0.1
_MOST_WARMINGS = 3


class _ForkCheck(Actor):
    @endpoint
    def was_forked(self, workload: Workload) -> bool:
        return workload.was_forked()

    @endpoint
    def unusable_imports(self, workload: Workload) -> list[str]:
        return workload.unusable_imports()


class GroupActor(ReplicaActor):
    """No lighthouse watches its trainers, so it looks for hangs itself, and their host for freezes."""

    def __init__(
        self, run: RunContext, start: effects.StartSupervisor, hosts: HostMesh, snapshots: list[SnapshotHost]
    ) -> None:
        super().__init__(run, start, hosts, snapshots)
        assert start.group
        assert run.workload.group
        self._state, self._rules = start.group, run.workload.group
        self._stop_signal = 0
        self._signalled: Incarnation | None = None  # It cannot be restored, and has been passed the signal.
        self._kill_at = 0.0
        self._watched: set[int] = set()  # The ranks that are training.
        self._moved_at = 0.0
        self._warming: asyncio.Task[None] | None = None
        self._trial: asyncio.Task[None] | None = None
        self._unusable: set[str] = set()  # Learnt imports that a fork server cannot do.
        self._failed_warmings = 0
        configure(get_proc_state_max_idle=f"{round(1000 * run.config.silence_timeout)}ms")

    async def _first_workload(self) -> Workload:
        return (await super()._first_workload()).with_imports(self._state.imports or [])

    def _group_state(self) -> effects.GroupState:
        return copy.deepcopy(self._state)

    def _hear(self, report: Report) -> None:
        match report:
            case Active():
                self._moved_at = time.monotonic()
                if report.rank is not None:
                    (self._watched.add if report.training else self._watched.discard)(report.rank)
            case Noted(events.Protected() | events.Unprotected() as event):
                self._state.protected = isinstance(event, events.Protected)
                self._remember(event)
            case Noted(events.Remembered() as event):
                self._state.remembered[event.key] = event.value
            case Noted(inputs.ImportsLearnt(list(modules))):
                self._use_imports(modules)

    def _use_imports(self, learnt: list[str]) -> None:
        self._state.imports = modules = [each for each in learnt if each not in self._unusable]
        if modules != learnt:
            self._send(inputs.ImportsLearnt(modules))
        if self._state.restarts_left > 0 or self._watched:  # Else no restart will come.
            self._workload = self._workload.with_imports(modules)
            if modules:
                self._warming = asyncio.create_task(self._warm(self._workload, modules))

    async def _ask_hosts(self, preload: list[str], question: str, workload: Workload) -> list[Any]:
        """The answer of a `_ForkCheck` on each host, or none at all if one fails."""
        procs = self._hosts.spawn_procs(name=f"warming-{secrets.token_hex(4)}", preload=preload)
        try:
            check = procs.spawn("warming", _ForkCheck)
            return list((await getattr(check, question).call(workload)).values())
        except (ActorError, SupervisionError):
            return []
        finally:
            procs.kill()

    async def _warm(self, workload: Workload, modules: list[str]) -> None:
        """Starts the fork servers that the next restart will need. It drops imports that they cannot do."""
        forked = await self._ask_hosts(workload.preload, "was_forked", workload)
        if (forked and all(forked)) or self._state.imports is not modules:
            return
        # A fault may have struck meanwhile, so the next start learns them again, up to a point.
        self._failed_warmings += 1
        self._workload = self._workload.with_imports([])
        self._state.imports = None if self._failed_warmings < _MOST_WARMINGS else []
        self._send(inputs.ImportsLearnt(self._state.imports))
        if not self._trial or self._trial.done():
            self._trial = asyncio.create_task(self._drop_unusable(workload, modules))

    async def _drop_unusable(self, workload: Workload, modules: list[str]) -> None:
        """If some of the modules are to blame, the restarts get the others."""
        answers = await self._ask_hosts(self._workload.preload, "unusable_imports", workload)
        if found := set(modules) & set().union(*answers):
            self._unusable |= found
            self._use_imports(modules)

    async def _look_for_hang(self, current: Incarnation) -> None:
        timeout = self._run.config.step_timeout
        while True:
            before = time.monotonic()
            await asyncio.sleep(pause := min(1.0, timeout / 8))
            if (
                time.monotonic() - before > pause + timeout / 2
            ):  # The scheduler may have paused the whole job.
                self._moved_at = time.monotonic()
            if self._watched and self._state.protected and time.monotonic() - self._moved_at > timeout:
                if not await current.diagnostics.at_breakpoint():
                    return current.inbox.send(Failed(None, f"no rank has moved for {timeout:g} s", hung=True))
                self._moved_at = time.monotonic()

    async def _watch(self, current: Incarnation) -> Failed | None:
        self._watched.clear()
        if self._stop_signal:
            self._pass_on_stop(current)
        looking = asyncio.create_task(self._look_for_hang(current))
        try:
            failed = await super()._watch(current)
        finally:
            looking.cancel()
        if self._signalled is not current:
            return failed
        with contextlib.suppress(TimeoutError):  # One rank may still be saving, in its handler.
            async with asyncio.timeout_at(self._kill_at):
                while await current.diagnostics.any_lives():
                    await asyncio.sleep(_POLL_SECONDS)
        return None

    def _pass_on_stop(self, current: Incarnation) -> None:
        with contextlib.suppress(SupervisionError):
            redirector: Any = current.procs.spawn(f"redirector-{secrets.token_hex(4)}", Redirector)
            redirector.stop_group.broadcast(self._stop_signal, self._state.protected)
        if not self._state.protected:
            loop = asyncio.get_running_loop()
            self._signalled, self._kill_at = current, loop.time() + self._rules.shutdown_seconds
            loop.call_at(self._kill_at, current.inbox.send, Failed(None, "it outlived its signal"))

    def _stop(self, signal: int) -> None:
        self._stop_signal = signal
        if self._current:
            self._pass_on_stop(self._current)

    def _objection(self, failed: Failed) -> str | None:
        if self._state.protected or failed.planned or failed.in_preload:
            return None
        self._state.restarts_left -= 1
        return (
            inputs.not_restarted(failed.cause, self._rules.plain_restarts)
            if self._state.restarts_left < 0
            else None
        )

    def _may_restart(self) -> bool:
        return not self._state.protected or super()._may_restart()
