"""A trainer's part in `--eval-every`. It copies its weights, and never waits for the result."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from viceroy import ft
from viceroy._base.tensors import corner_of, local, sum_over_ranks
from viceroy.actor import ActorError, Future, this_proc
from viceroy.rdma import RDMABuffer
from viceroy.runlog.events import EvaluationFailed, EvaluationSkipped, Event
from viceroy.train.config import Config
from viceroy.train.data import Corpus
from viceroy.train.evaluator import Block, Copy, EvaluatorOwner


class Evaluations:
    """A step is evaluated by the first replica in its commit, so all know whose turn it is without asking."""

    def __init__(
        self, config: Config, corpus: Corpus, job: ft.Job, device: torch.device, tell: Callable[[Event], None]
    ) -> None:
        self._config, self._corpus, self._job, self._device, self._tell = config, corpus, job, device, tell
        self._values = torch.empty(0)
        self._copy: Copy | None = None
        self._last_due = 0
        self._owner: EvaluatorOwner | None = None  # Only rank 0 has these two.
        self._running: tuple[int, Future[Event]] | None = None

    def after(self, step: ft.Step) -> None:
        """All of the replica's ranks call it, after each update."""
        self._collect()
        config, seat, commit = self._config, self._job.seat, self._job.commit
        number = commit["step"]
        due = 0 < config.eval_every <= number and number % config.eval_every < config.steps_in_round
        if not due or step.healing or number in (self._last_due, config.steps):
            return
        self._last_due = number
        if min(commit["replicas"], default=None) != seat.replica:
            return
        if sum_over_ranks([self._running is not None], seat.ranks, self._device)[0]:
            return self._report(EvaluationSkipped("an earlier one was still running", number, seat.replica))
        copies = self._from_all_ranks()
        if seat.rank:
            return
        if errors := [each for each in copies if isinstance(each, str)]:
            return self._report(EvaluationFailed(errors[0], number, seat.replica))
        if self._owner is None:
            threads = torch.get_num_threads()
            self._owner = this_proc().spawn(
                "evaluations", EvaluatorOwner, config, self._corpus, threads, self._tell
            )
        self._running = number, self._owner.evaluate.call_one(copies, number, seat.replica)

    def finish(self) -> None:
        """Reports the last evaluation. One that still runs is skipped, and its proc ends with the trainer."""
        self._collect()
        if self._running:
            self._report(EvaluationSkipped("training ended first", self._running[0], self._job.seat.replica))

    def _report(self, event: Event) -> None:
        if self._job.seat.rank == 0:
            self._tell(event)

    def _collect(self) -> None:
        if not self._running:
            return
        step, result = self._running
        try:
            outcome = result.get(timeout=0)
        except TimeoutError:
            return
        except ActorError as error:
            outcome = EvaluationFailed(str(error), step, self._job.seat.replica)
        self._running = None
        self._report(outcome)

    def _from_all_ranks(self) -> list[Any]:
        """On rank 0, each rank's copy or else why it has none."""
        try:
            mine: Copy | str = self._copy_weights()
        except (RuntimeError, MemoryError, OSError, ValueError) as error:  # No reason to stop training.
            mine = f"the weights could not be copied: {error}"
        seat = self._job.seat
        copies = [mine] * seat.ranks
        if seat.ranks > 1:
            dist.gather_object(mine, None if seat.rank else copies)
        return copies

    def _copy_weights(self) -> Copy:
        weights: dict[str, Tensor] = {n: w for n, w in self._job.weights().items() if local(w).numel()}
        parts = [local(weight) for weight in weights.values()]
        sizes = [part.numel() for part in parts]
        if self._copy is None:
            self._values = torch.empty(sum(sizes))
            blocks = [Block(name, corner_of(w), local(w).shape) for name, w in weights.items()]
            self._copy = Copy(RDMABuffer(self._values), blocks)
        for values, part in zip(self._values.split(sizes), parts, strict=True):
            values.view(part.shape).copy_(part)
        return self._copy
