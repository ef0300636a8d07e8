"""One stream on one worker.

The controller describes each distinct operation once, as a Step. After that an op is a flat tuple:
(step, site, *inputs, *outputs, *values), in which all but the values are numbers. A bare number frees that
value or step.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from ._failures import Failure, Tainted, first_failure
from ._meta import Grid, Outcome, storage_of

if TYPE_CHECKING:
    from ._exchange import Exchange
    from ._groups import Groups
    from ._random import Generators

Op = tuple[Any, ...]

# Steps that every stream has. Their ops are (DEFINE, id, step), (RECORD, id or None) and
# (REPLAY, id, what the last run left behind, new tickets by recorded ones, whether it is a recomputation).
DEFINE, RECORD, REPLAY = 0, 1, 2
FIRST_ID = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass(kw_only=True, eq=False)
class Step:
    """One distinct operation, which the controller describes once and each of its ops then runs."""

    grid: Grid
    count: int  # Of inputs.
    outcome: Outcome = dataclasses.field(default_factory=Outcome)
    name: str = "An operation"
    executor: Executor = dataclasses.field(init=False, repr=False)

    def involves(self, rank: int) -> bool:
        return rank in self.grid.ranks

    def run(self, op: Op) -> None:
        raise NotImplementedError

    def inputs(self, op: Op) -> Op:
        return op[2 : 2 + self.count]

    def outputs(self, op: Op) -> Op:
        return op[2 + self.count : 2 + self.count + len(self.outcome.outputs)]

    def fail(self, op: Op, error: BaseException) -> None:
        executor = self.executor
        inherited = executor.failure_of(self.inputs(op))
        failure = inherited or Failure.of(error, self.name, executor.rank, op[1])
        for id in self.outputs(op):
            executor.values.pop(id, None)
            executor.failures[id] = failure
        executor.taint([op[2 + index] for index in self.outcome.writes], failure)
        if not (self.outcome.outputs or self.outcome.writes or inherited or isinstance(error, Tainted)):
            _log.error("%s", failure.error)  # No fetch will ever report it.


class Executor:
    """Runs one stream's ops on one worker, and holds that stream's values."""

    def __init__(
        self, stream: int, rank: int, groups: Groups, exchange: Exchange, generators: Generators
    ) -> None:
        self.stream, self.rank, self.groups, self.exchange = stream, rank, groups, exchange
        self.generators = generators
        self.tickets: dict[int, int] = {}  # These two apply to the replay in progress.
        self.recomputing = False
        # A tainted tensor is in `failures` alone, so reading it raises and a healthy op checks nothing.
        self.values: dict[int, Any] = {}
        self.failures: dict[int, Failure] = {}
        self.sends: collections.deque[tuple[Any, torch.Tensor]] = collections.deque()
        self.device_meshes: dict[tuple[Grid, str], Any] = {}
        self.generations: collections.Counter[Grid] = collections.Counter()  # Of remote functions' groups.
        self.stopped = False
        self._tape: list[tuple[Step | None, Any]] | None = None

    def run(self, ops: Iterable[Op | int]) -> None:
        values = self.values
        for op in ops:
            if isinstance(op, int):
                step = None
            elif op[0] < FIRST_ID:
                self._control(op)
                continue
            elif (step := values[op[0]]) is None:  # It is for other procs.
                continue
            if self._tape is not None:
                self._tape.append((step, op))
            self._perform(step, op)

    def _perform(self, step: Step | None, op: Any) -> None:
        if step is None:
            if self.values.pop(op, None) is None:
                self.failures.pop(op, None)
        elif not self.stopped:
            try:
                step.run(op)
            except BaseException as error:
                step.fail(op, error)

    def _control(self, op: Op) -> None:
        if op[0] == DEFINE:
            op[2].executor = self
            self.values[op[1]] = op[2] if op[2].involves(self.rank) else None
        elif op[0] == RECORD and op[1] is None:
            self._tape = None
        elif op[0] == RECORD:
            self._tape = self.values[op[1]] = []
        else:
            tape, perform = self.values[op[1]], self._perform
            for id in op[2]:  # They outlived the last run, and are about to be made again.
                self.failures.pop(id, None)
            self.tickets, self.recomputing = op[3:]
            for step, recorded in tape:
                perform(step, recorded)
            self.tickets, self.recomputing = {}, False

    def ticket(self, ticket: int, recomputing: bool) -> tuple[int, bool]:
        return self.tickets.get(ticket, ticket), recomputing or self.recomputing

    def failure_of(self, ids: Iterable[int]) -> Failure | None:
        return first_failure(map(self.failures.get, ids)) if self.failures else None

    def read(self, ids: Sequence[int]) -> list[Any]:
        if failure := self.failure_of(ids):
            raise Tainted(failure)
        return [self.values[id] for id in ids]

    def taint(self, ids: Iterable[int], failure: Failure) -> None:
        """Marks every view of these values as failed, because a write to them has failed."""
        if storages := {storage_of(self.values[id]) for id in ids if id in self.values} - {None}:
            for id in [id for id, value in self.values.items() if storage_of(value) in storages]:
                del self.values[id]
                self.failures[id] = failure

    def group(self, ranks: tuple[int, ...]) -> dist.ProcessGroup:
        return self.groups.get(str(self.stream), ranks)

    def agree(self, grid: Grid, failure: Failure | None) -> None:
        """Raises on every proc of the mesh if any has a failure.

        A proc takes part in a collective even when its input is tainted, and tells nobody, so that healthy
        collectives cost nothing extra. Its peers then hold a wrong value. They learn of that here, before
        such a value leaves the mesh or reaches the user's code.
        """
        if len(grid.ranks) > 1:
            group = self.group(grid.ranks)
            dist.all_reduce(failed := torch.tensor([int(failure is not None)]), group=group)
            if failed.item():
                everyone: list[Any] = [None] * len(grid.ranks)
                dist.all_gather_object(everyone, failure, group=group)
                failure = first_failure(everyone)
        if failure:
            raise Tainted(failure)

    def finish_sends(self, keep: int = 0) -> None:
        while len(self.sends) > keep:
            try:
                self.sends.popleft()[0].wait()
            except RuntimeError as error:  # The receiver has died, and the engine is about to stop.
                _log.debug("a send failed: %s", error)
