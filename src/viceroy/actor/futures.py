"""One future type for threads and for asyncio, which is imported only by a program that uses it."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from viceroy._core import Call, Message, Notifier, Waitable

if TYPE_CHECKING:
    import asyncio

R = TypeVar("R")
S = TypeVar("S")
P = ParamSpec("P")
Wait = tuple[Waitable, int]

_tokens = itertools.count(1)


def running_loop() -> asyncio.AbstractEventLoop | None:
    """This thread's running event loop, if any. Asking does not import asyncio."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return find() if find else None


class _Waker:
    """Brings the core's news to one asyncio loop, whose thread alone touches its futures."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = Notifier()
        self.waiting: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.notifier.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.notifier.take_tokens():
            if (future := self.waiting.get(token)) and not future.done():
                future.set_result(None)


_wakers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Waker] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_wakers.clear)


async def until_ready(waitable: Waitable, want: int) -> None:
    """Suspends the calling task until the core says that `waitable` has what is wanted."""
    if (loop := running_loop()) is None:
        raise RuntimeError("a Future can be awaited only under asyncio")
    waker = _wakers.get(loop) or _wakers.setdefault(loop, _Waker(loop))
    token = next(_tokens)
    if not waitable.watch(want, waker.notifier, token):
        return
    waker.waiting[token] = woken = loop.create_future()
    try:
        await woken
    except BaseException:
        waitable.unwatch(token)
        raise
    finally:
        del waker.waiting[token]


def _check_timeout(timeout: float) -> None:
    if not (math.isfinite(timeout) and timeout >= 0):
        raise ValueError(f"a timeout must be finite and not negative, not {timeout}")


class Future(Generic[R]):
    """A result to `get()` or to `await`, any number of times. Giving up on it cancels nothing."""

    _outcome: tuple[Any, BaseException | None] | None = None

    def __init__(self) -> None:
        raise TypeError("a Future comes from a call, and cannot be made directly")

    def _advance(self) -> Wait | None:
        """Sets the outcome, or says what it waits for."""
        raise NotImplementedError

    def _result(self) -> R:
        assert self._outcome is not None
        value: R
        value, error = self._outcome
        if error is not None:
            raise error
        return value

    def _block(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._outcome is None and (wait := self._advance()):
            if not wait[0].wait(wait[1], None if deadline is None else deadline - time.monotonic()):
                return False
        return True

    def get(self, timeout: float | None = None) -> R:
        """Waits for the value, or raises its error. After `timeout` seconds it raises TimeoutError."""
        if timeout is not None:
            _check_timeout(timeout)
        if self._outcome is None and running_loop() is not None:
            warnings.warn("Future.get() blocks the running event loop; use `await` instead", stacklevel=2)
        if not self._block(timeout):
            raise TimeoutError(f"no result after {timeout} s")
        return self._result()

    result = get

    def wait(self, timeout: float | None = None) -> bool:
        """Blocks, even under an event loop, and says whether the result or its error is there."""
        if timeout is not None:
            _check_timeout(timeout)
        return self._block(timeout)

    def exception(self, timeout: float | None = None) -> Exception | None:
        """Waits, and returns what `get` would raise, or None."""
        try:
            self.get(timeout)
        except Exception as error:
            return error
        return None

    def __await__(self) -> Generator[Any, None, R]:
        while self._outcome is None and (wait := self._advance()):
            yield from until_ready(*wait).__await__()
        return self._result()

    def map(self, function: Callable[[R], S]) -> Future[S]:
        """The future of `function(result)`, which is computed by whoever waits for it."""
        return _Mapped(self, function)

    def as_asyncio(self) -> asyncio.Future[R]:
        """The same result, as a future of the running loop."""
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Future cannot be pickled; send its result")


class Replies(Future[R]):
    """The result that `finish` makes of a call's replies, or of the message that says why there are none."""

    def __init__(self, call: Call, count: int, finish: Callable[[list[Message]], R], first: int = 0) -> None:
        self._call, self._count, self._finish, self._first = call, count, finish, first

    def _block(self, timeout: float | None) -> bool:
        if self._outcome is None:
            if not self._call.wait(self._first + self._count, timeout):
                return False
            self._settle()
        return True

    def _advance(self) -> Wait | None:
        return None if self._block(0) else (self._call, self._first + self._count)

    def _settle(self) -> None:
        try:
            self._outcome = self._finish(self._call.replies(self._first, self._count)), None
        except Exception as error:
            self._outcome = None, error


class _Mapped(Future[S]):
    def __init__(self, source: Future[Any], function: Callable[[Any], S]) -> None:
        self._source, self._function = source, function

    def _block(self, timeout: float | None) -> bool:
        if self._outcome is None and self._source._block(timeout):
            try:
                self._outcome = self._function(self._source._result()), None
            except Exception as error:
                self._outcome = None, error
        return self._outcome is not None

    def __await__(self) -> Generator[Any, None, S]:
        yield from self._source.__await__()
        self._block(0)
        return self._result()


class Joined(Future[R]):
    """Waits for all its parts, then gives `finish()` or the first part's error."""

    def __init__(self, parts: Iterable[Future[Any]], finish: Callable[[], R]) -> None:
        self._parts, self._finish = list(parts), finish

    def _advance(self) -> Wait | None:
        for part in self._parts:
            if part._outcome is None and (wait := part._advance()):
                return wait
        try:
            for part in self._parts:
                part._result()
            self._outcome = self._finish(), None
        except Exception as error:
            self._outcome = None, error
        return None


def join(parts: Iterable[Future[Any]] = ()) -> Future[None]:
    """A future that is ready when all of these are. It raises the first one's error."""
    return Joined(parts, lambda: None)


def failed(error: Exception) -> Future[Any]:
    """A future that raises this error."""
    future: Future[Any] = join()
    future._outcome = None, error
    return future


class _Computed(Future[R]):
    """Set by Python code on some thread, and not by a message."""

    def __init__(self) -> None:
        import concurrent.futures

        self._done: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._done.set_running_or_notify_cancel()  # So that no awaiter can cancel it.

    def _block(self, timeout: float | None) -> bool:
        with contextlib.suppress(TimeoutError):
            self._done.result(timeout)
        return self._done.done()

    def __await__(self) -> Generator[Any, None, R]:
        import asyncio

        yield from asyncio.wrap_future(self._done)
        return self._result()


def in_background(function: Callable[[], R]) -> Future[R]:
    """Runs the function on a thread, so that it goes on whether or not anyone waits for its future."""
    future = _Computed[R]()

    def run() -> None:
        try:
            future._outcome = function(), None
        except Exception as error:
            future._outcome = None, error
        future._done.set_result(None)

    threading.Thread(target=run, daemon=True).start()
    return future


class _Deferred(_Computed[R]):
    """A coroutine that runs once, for whoever waits first."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, R]]) -> None:
        super().__init__()
        self._start, self._context = start, contextvars.copy_context()
        self._claim = threading.Lock()

    async def _run(self, timeout: float | None) -> None:
        import asyncio

        try:
            async with asyncio.timeout(timeout):
                self._outcome = await self._start(), None
        except BaseException as error:
            self._outcome = None, error
        self._done.set_result(None)

    def _block(self, timeout: float | None) -> bool:
        import asyncio

        if self._claim.acquire(blocking=False):
            arguments: Any = asyncio.run, self._run(timeout)
            if running_loop() is None:
                self._context.run(*arguments)
            else:
                threading.Thread(target=self._context.run, args=arguments, daemon=True).start()
        return super()._block(timeout)

    def __await__(self) -> Generator[Any, None, R]:
        if (loop := running_loop()) and self._claim.acquire(blocking=False):
            self._task = loop.create_task(self._run(None), context=self._context)
        return super().__await__()


def returns_future(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Future[R]]:
    """Makes an `async def` serve both `get()` and `await`. Its body starts when first waited on."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return _Deferred(functools.partial(function, *args, **kwargs))

    return wrapper
