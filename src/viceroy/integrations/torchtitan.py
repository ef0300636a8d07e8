"""TorchTitan's own trainer.

A snapshot is taken between two steps, so after the checkpoint and the validation of the step before. It holds
what TorchTitan's checkpoint would, and a restart loads it in that checkpoint's place.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torchtitan.components.metrics import TensorBoardLogger
from torchtitan.trainer import Trainer

from viceroy.ft import protection
from viceroy.ft.cursor import Cursor


def attach() -> None:
    """Protects every later call of `Trainer.train`."""
    train, open_log, logs = Trainer.train, TensorBoardLogger.__init__, itertools.count()

    @functools.wraps(train)
    def protected(self: Any) -> None:
        if protection.is_active():
            train(self)
            return
        with contextlib.ExitStack() as stack:
            training = _Training(self, stack)
            train(self)
        if training.stopped:  # TorchTitan's `train` swallows a SystemExit whose status is 0.
            raise training.stopped

    def in_one_folder(self: Any, log_dir: str, *rest: Any, **more: Any) -> None:
        open_log(self, protection.remember(f"TorchTitan's log {next(logs)}", lambda: log_dir), *rest, **more)

    Trainer.train, TensorBoardLogger.__init__ = protected, in_one_folder


class _Training:
    """One call of `train`. What it replaces in the trainer is put back when `stack` closes."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._stack = trainer, stack
        self._start: Any = None
        self._loss: float | None = None
        self.stopped: SystemExit | None = None
        kinds = {type(module) for part in trainer.model_parts for module in part.modules()}
        quantized = {
            base.__name__
            for kind in kinds
            for base in kind.__mro__
            if base.__module__.startswith("torchtitan.components.quantization")
        }
        lacks = sorted(quantized - {"Float8Linear"})
        lacks += ["CPU offload"] * trainer.config.training.enable_cpu_offload
        if lacks:
            protection.unprotected(
                f"Viceroy cannot restore TorchTitan with {lacks[0]}. "
                "Do without it, or save checkpoints and give --max-restarts."
            )
        else:
            self._wrap(trainer.checkpointer, "load", self._load)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def _load(self, load: Callable[..., bool], **options: Any) -> bool:
        trainer, training = self._trainer, self._trainer.config.training
        loaded = protection.will_restore() or load(**options)
        batch = f"{training.local_batch_size} samples of {training.seq_len} tokens"
        dataset = getattr(trainer.config.dataloader, "dataset", None)
        try:
            self._protection = protection.Protection(
                "TorchTitan",
                trainer.model_parts,
                list(trainer.optimizers),
                state={"schedule": trainer.lr_schedulers, "counters": trainer},
                data=f"batches of {batch} from {dataset}, {trainer.gradient_accumulation_steps} to a step",
                roots={"loader": trainer.dataloader},
                known=[trainer.optimizers, trainer.checkpointer],
            )
        except protection.Unsupported:
            return loaded
        self._stack.callback(self._protection.close)
        self._wrap(trainer, "batch_generator", lambda generate, loader: generate(self._batches(loader)))
        self._wrap(trainer, "should_continue_training", self._go_on)
        self._wrap(trainer, "train_step", self._step)
        self._wrap(trainer.metrics_processor, "log", self._log)
        self._wrap(trainer.checkpointer, "maybe_wait_for_staging", self._wait)
        if resumed := self._protection.restore():
            self._start = resumed.position
            self._protection.restore_again()
        return loaded

    def _batches(self, loader: Any) -> Iterator[Any]:
        self._cursor = Cursor(loader, self._start)
        yield from self._cursor

    def _go_on(self, go_on: Callable[[], bool]) -> bool:
        if not go_on():
            return False
        try:
            self._protection.snapshot(lambda: self._cursor.position(), self._has_saved())
        except SystemExit as stop:
            self.stopped = stop
            raise
        return True

    def _has_saved(self) -> bool:
        """No snapshot is kept while a checkpoint is being written, so that a restart would write it again."""
        checkpointer = self._trainer.checkpointer
        if not (saving := getattr(checkpointer, "save_future", None)):
            return True
        if (self._trainer.step + 1) % checkpointer.interval == 0:  # The next step would wait for it anyway.
            checkpointer.maybe_wait_for_saving()
        return bool(saving.done())

    def _step(self, step: Callable[[Any], None], batches: Any) -> None:
        trainer, self._loss = self._trainer, None
        seen = trainer.ntokens_seen
        step(batches)
        dims = trainer.parallel_dims
        shares = dims.world_size // dims.tp // dims.pp
        self._protection.step_ended(trainer.step, self._loss, (trainer.ntokens_seen - seen) * shares)

    def _log(self, log: Callable[..., None], step: int, loss: float, *rest: Any, **more: Any) -> None:
        """TorchTitan adds up the loss only at the steps that it logs."""
        # Only a pipeline's last stage has it.
        self._loss = loss if getattr(self._trainer, "pp_has_last_stage", True) else None
        log(step, loss, *rest, **more)

    def _wait(self, wait: Callable[[], None]) -> None:
        """The experts' biases change before any optimizer steps."""
        self._protection.wait()
        wait()
