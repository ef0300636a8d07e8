"""The actor in each proc. It only hands out messages; each stream runs on a thread of its own."""

from __future__ import annotations

import contextvars
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from viceroy import config, gpu
from viceroy.actor import Actor, Port, context, endpoint

from ._exchange import Exchange, exchanges
from ._executor import Executor, Op
from ._failures import Failure
from ._groups import Groups
from ._meta import anchor_fake_device
from ._random import Generators


class Worker(Actor):
    """The tensor engine's actor in one proc."""

    def __init__(self, engine: int, hosts: int) -> None:
        anchor_fake_device()
        point = context().actor_instance.rank
        self._engine, self._rank, size = engine, point.rank, point.extent.nelements
        self._threads = max(1, len(os.sched_getaffinity(0)) * hosts // size)
        self._groups = Groups(f"{engine:x}", self._rank, size, hosts)
        self._exchange = exchanges[engine] = Exchange()
        self._generators = Generators(self._rank)
        # The controller's window bounds these queues.
        self._streams: dict[int, tuple[queue.SimpleQueue[Any], threading.Thread, Executor]] = {}

    @endpoint
    def ready(self) -> None:
        pass

    @endpoint(explicit_response_port=True)
    def hold(self, port: Port[None]) -> None:
        """Never answers, so the call ends when any worker does."""

    @endpoint
    def open_store(self) -> tuple[str, int, tuple[bytes, bytes] | None]:
        return self._groups.open_store()

    @endpoint
    def join(self, host: str, port: int, credentials: tuple[bytes, bytes] | None) -> None:
        self._groups.join(host, port, credentials)

    @endpoint(explicit_response_port=True)
    def run(self, port: Port[None], batch: list[tuple[int, list[Op | int]]]) -> None:
        """Answers when every stream has run its part."""
        turns = list(range(len(batch)))

        def work(executor: Executor, ops: list[Op | int]) -> None:
            executor.run(ops)
            if turns.pop() == 0:
                port.send(None)

        for stream, ops in batch:
            self._queue(stream).put((work, ops))

    @endpoint(explicit_response_port=True)
    def ask(self, port: Port[Any], stream: int, site: int, question: Callable[[Executor], Any]) -> None:
        """Answers with a value or a Failure, once the stream has run all that came before."""

        def work(executor: Executor, _: None) -> None:
            try:
                port.send(question(executor))
            except BaseException as error:
                port.send(Failure.of(error, "A remote call", self._rank, site))

        self._queue(stream).put((work, None))

    @endpoint
    def deliver(self, token: int, errors: dict[int, Exception]) -> None:
        """Releases a stream that waits for an endpoint which will not give a result."""
        if self._rank in errors:
            self._exchange.put(token, errors[self._rank])

    def _queue(self, stream: int) -> queue.SimpleQueue[Any]:
        if stream not in self._streams:
            jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
            executor = Executor(stream, self._rank, self._groups, self._exchange, self._generators)
            arguments = self._serve, executor, jobs
            thread = threading.Thread(
                target=contextvars.copy_context().run, args=arguments, name=f"stream-{stream}", daemon=True
            )
            self._streams[stream] = jobs, thread, executor
            thread.start()
        return self._streams[stream][0]

    def _serve(self, executor: Executor, jobs: queue.SimpleQueue[Any]) -> None:
        try:
            if "OMP_NUM_THREADS" not in os.environ:
                torch.set_num_threads(self._threads)
            if torch.cuda.is_available():
                torch.cuda.set_device(gpu.my_device())
                if executor.stream:
                    torch.cuda.set_stream(torch.cuda.Stream())
            while job := jobs.get():
                job[0](executor, job[1])
                del job
                if jobs.empty():
                    executor.finish_sends()
        except BaseException as error:
            if not executor.stopped:
                context().actor_instance.abort(f"the tensor engine's stream raised {error!r}")
        executor.values.clear()

    def __cleanup__(self, error: Exception | None) -> None:
        for jobs, _, _ in self._streams.values():
            jobs.put(None)
        self._wait_for_streams()
        for _, _, executor in self._streams.values():
            executor.stopped = True
        exchanges.pop(self._engine).close()
        self._groups.close()
        self._wait_for_streams()

    def _wait_for_streams(self) -> None:
        """Waits briefly. A stream that is stuck in a collective with a dead proc is left behind."""
        deadline = time.monotonic() + config.seconds("cleanup_timeout") / 4
        for _, thread, _ in self._streams.values():
            thread.join(max(deadline - time.monotonic(), 0))
