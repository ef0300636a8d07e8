"""Runs an actor whose endpoints are `async def`, on an asyncio loop of its own."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import selectors
from collections.abc import Callable
from typing import Any

from viceroy import _core, config
from viceroy._core import ANY, URGENT, Kind, Message

from ._frames import handles_message
from ._ownership import failure_of
from ._runner import End, Handler, Runner
from .futures import until_ready

_CALL = Kind.CALL


class _Selector(selectors.EpollSelector):
    """Waits in the core, where an idle actor's own thread reads the sockets."""

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None or timeout > 0:
            _core.wait_readable(self.fileno(), timeout)
        return super().select(0)


class AsyncRunner(Runner):
    """One task takes messages in turn. Another takes urgent ones, also while an endpoint is suspended."""

    def _run(self) -> None:
        self._loop = asyncio.SelectorEventLoop(_Selector())
        asyncio.set_event_loop(self._loop)
        self._ended: asyncio.Future[End] = self._loop.create_future()
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: dict[int, asyncio.Task[Any]] = {}  # By reply port.
        self._cancelled: set[int] = set()
        self._urgent = asyncio.Lock()
        life = self._loop.create_task(self._live())
        while not life.done():
            try:
                self._loop.run_until_complete(life)
            except (SystemExit, KeyboardInterrupt) as error:  # From a task of the actor's own.
                self._end(End.of("a task", error))
        self._leave(life.result().cause)
        for task in (leftovers := asyncio.all_tasks(self._loop)):
            task.cancel()
        if leftovers:
            self._loop.run_until_complete(asyncio.wait(leftovers, timeout=config.seconds("cleanup_timeout")))
        self._loop.close()

    def _end(self, end: End) -> None:
        if not self._ended.done():
            self._ended.set_result(end)

    def _start(self, function: Callable[..., Any], *args: Any) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await function(*args)
            except BaseException as error:
                self._end(End.of("the actor", error))

        task = self._loop.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _live(self) -> End:
        try:
            self._construct()
            servers = [self._start(self._serve), self._start(self._serve_urgent)]
        except End as failure:
            servers = []
            self._end(failure)
        end = await self._ended
        for task in servers:
            task.cancel()
        for stopping in self._stop_owned(end):
            with contextlib.suppress(Exception):
                await stopping
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=config.seconds("cleanup_timeout"))
        if cleanup := getattr(self._actor, "__cleanup__", None):
            with self._cleaning_up(end):
                await cleanup(end.error)
        return end

    async def _serve(self) -> None:
        in_a_row = 0
        while not self._ended.done():
            if self._urgent.locked():
                async with self._urgent:
                    continue
            message = self._mailbox.pop(ANY) if in_a_row < 16 else None
            if message is None:
                # A full mailbox must not starve the actor's tasks.
                await (until_ready(self._mailbox, ANY) if in_a_row < 16 else asyncio.sleep(0))
                in_a_row = 0
                continue
            in_a_row += 1
            if message.kind is not _CALL:
                await self._handle_urgent(message)
            elif (handler := self._handler(message)).concurrent:
                self._start(self._handle, message, handler)
                await asyncio.sleep(0)  # It runs to its first suspension before the next message is taken.
            else:
                await self._handle(message, handler)
            del message

    async def _serve_urgent(self) -> None:
        while not self._ended.done():
            await until_ready(self._mailbox, URGENT)
            if message := self._mailbox.pop(URGENT):
                await self._handle_urgent(message)

    async def _handle_urgent(self, message: Message) -> None:
        if message.kind is Kind.CANCEL:
            if task := self._running.pop(message.port, None):
                self._cancelled.add(message.port)
                task.cancel()
            return
        async with self._urgent:
            if message.kind is not Kind.DIRECTIVE:
                return self._control(message)
            failure = failure_of(message.directive())
            hook = getattr(self._actor, "__supervise__", None)
            with self._supervising(failure):
                handled = hook and hook(failure)
                if not (await handled if inspect.isawaitable(handled) else handled):
                    raise self._escalate(failure)

    @handles_message
    async def _handle(self, message: Message, handler: Handler) -> None:
        port, started, key, task = None, False, message.port, asyncio.current_task()
        assert task is not None
        self._running[key] = task
        try:
            args, kwargs, port = message.load()
            started = True
            if handler.takes_port:
                args = self._reply_port(message, port), *args
            result = handler.function(*args, **kwargs)
            if inspect.iscoroutine(result):
                result = await result
            if not handler.takes_port:
                self._succeed(message, port, result)
        except BaseException as error:
            if not (
                self._ended.done() or (key in self._cancelled and isinstance(error, asyncio.CancelledError))
            ):
                self._fail(message, port, handler, error, started)
        finally:
            self._running.pop(key, None)
            if key in self._cancelled:
                self._cancelled.discard(key)
                task.uncancel()
