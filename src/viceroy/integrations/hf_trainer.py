"""Hugging Face's `Trainer` and its subclasses.

A snapshot is taken just before a step's batches are fetched, so after the logging, evaluation and saving of
the step before. A restart runs `train` from its start, and enters the snapshot's epoch as Trainer does when
it resumes from a checkpoint.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import transformers.trainer
from torch import Tensor, nn
from transformers.integrations.integration_utils import TensorBoardCallback, default_logdir
from transformers.trainer_callback import ExportableState, TrainerCallback

from viceroy.ft import packing, protection
from viceroy.ft.cursor import Cursor, digest
from viceroy.ft.seat import refuse
from viceroy.integrations import _deepspeed
from viceroy.integrations._attributes import Attributes, by_class

_Trainer = transformers.trainer.Trainer
_TESTED_OF_TRL = {"BaseTrainer", "_BaseTrainer", "SFTTrainer", "DPOTrainer"}
# The script's settings and data, which may be large, and which may differ under --resume.
_SETTINGS = ("args", "train_dataset", "eval_dataset", "data_collator", "max_steps", "num_train_epochs")
_DO_WITHOUT = "Do without it, or save checkpoints and give --max-restarts."


def attach() -> None:
    """Protects every later call of `Trainer.train`."""
    train, on_train_begin = _Trainer.train, TensorBoardCallback.on_train_begin

    @functools.wraps(train)
    def protected(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *rest: Any, **more: Any
    ) -> Any:
        with contextlib.ExitStack() as stack:
            if protection.is_active():
                pass
            elif lack := _lack(self, trial):
                _unprotected(lack)
            else:
                if protection.will_restore():  # The script's newest checkpoint may be half written.
                    resume_from_checkpoint = None
                _Training(self, stack)
            return train(self, resume_from_checkpoint, trial, *rest, **more)

    def in_one_folder(self: Any, args: Any, state: Any, *rest: Any, **more: Any) -> Any:
        if self.logging_dir is None and state.is_world_process_zero:
            folder = protection.remember(f"TensorBoard in {args.output_dir}", default_logdir)
            self.logging_dir = os.path.join(args.output_dir, folder)
        return on_train_begin(self, args, state, *rest, **more)

    _Trainer.train, TensorBoardCallback.on_train_begin = protected, in_one_folder


def _unprotected(lack: str) -> None:
    protection.unprotected(f"Viceroy cannot restore a Trainer with {lack}. {_DO_WITHOUT}")


def _lack(trainer: Any, trial: object) -> str | None:
    args, kind, accelerator = trainer.args, type(trainer), trainer.accelerator
    of_trl = {each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")}
    loop = ("_inner_training_loop", "_run_epoch")
    lacks = {
        f"a device of the kind {args.device.type}": args.device.type not in ("cpu", "cuda"),
        "tensor or context parallelism": accelerator.parallelism_config is not None
        or (getattr(trainer.model, "tp_size", None) or 1) > 1,
        "a model that is sharded as it is loaded": getattr(
            trainer, "is_distributed_loading_by_transformers", 0
        ),
        "a training loop of its own": any(
            getattr(kind, name) is not getattr(_Trainer, name) for name in loop
        ),
        f"TRL's {' and '.join(sorted(of_trl - _TESTED_OF_TRL))}": of_trl - _TESTED_OF_TRL,
        "a search for hyperparameters": trial is not None,
        "auto_find_batch_size": args.auto_find_batch_size,
        "dataloader_in_order=False": not getattr(args, "dataloader_in_order", True),
        "an optimizer that steps in the backward pass": args.optim.endswith(("lomo", "layerwise")),
    }
    return next((name for name, found in lacks.items() if found), None)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class _Pass:
    """Stands for the loader during one epoch. Trainer's own resuming may have `skipped` its first batches."""

    def __init__(self, loader: Any, position: dict[str, Any] | None, begun: Callable[[], object]) -> None:
        self._loader, self._position, self._begun = loader, position, begun
        self.skipped = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def skip(self, count: int, skip: Callable[[Any, int], Any]) -> "_Pass":
        self.skipped = self._position["skipped"] if self._position else count
        if self.skipped:
            self._loader = skip(self._loader, self.skipped)
        return self

    def __iter__(self) -> Iterator[Any]:
        self._begun()
        self.rewind()
        return self

    def __next__(self) -> Any:
        return next(self.cursor)

    def rewind(self) -> None:
        self.cursor = Cursor(self._loader, self._position and self._position["cursor"])


class _Training(TrainerCallback):
    """One call of `train`. What it replaces in the trainer is put back when `stack` closes."""

    def __init__(self, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._stack = trainer, stack
        self._resumed: Any = None
        self._expected: int | None = None  # The digest of the first batch after a restore.
        self._history: list[str] = []
        self._zero: _deepspeed.Zero | None = None
        self._until_resumed = stack.enter_context(contextlib.ExitStack())
        trainer.add_callback(self)
        stack.callback(trainer.remove_callback, self)

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The other callbacks have set themselves up by now, as they did at the first start."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        callbacks = [each for each in handler.callbacks if each is not self]
        # The others of Hugging Face's are loggers and progress bars, which hold only what they have opened.
        kept = [each for each in callbacks if isinstance(each, ExportableState) or not _is_stock(type(each))]
        scaler = trainer.accelerator.scaler
        named = {"schedule": trainer.lr_scheduler} | ({"scaler": scaler} if scaler else {})
        optimizer, inner, shards = trainer.optimizer, getattr(trainer.optimizer, "optimizer", None), {}
        if trainer.is_deepspeed_enabled:
            if lack := _deepspeed.lack(trainer.model_wrapped):
                return _unprotected(lack)
            zero = self._zero = named["ZeRO"] = _deepspeed.Zero(trainer.model_wrapped)
            optimizer, shards = zero.optimizer, zero.shards
        reference = _frozen_reference(trainer, kept)
        self._attributes = Attributes(
            trainer.model_wrapped,
            {"trainer": trainer, "state": state, "control": control, **by_class(kept)},
            [trainer.model, trainer.optimizer, inner, *named.values(), *reference],
            (*_SETTINGS, "log_history", "is_local_process_zero", "is_world_process_zero"),
        )
        loader = handler.train_dataloader
        length = len(loader) if transformers.trainer.has_length(loader) else None
        batch = f"{args.train_batch_size} samples, {args.gradient_accumulation_steps} to a step"
        try:
            self._protection = protection.Protection(
                "Hugging Face's Trainer",
                trainer.model_wrapped,
                [optimizer, *self._attributes.optimizers],
                state=named | self._attributes.modules,
                shards=shards,
                data=f"{length or 'a stream of'} batches of {batch}",
                roots={"loader": loader, "trainer": trainer, **by_class(callbacks)},
                known=[state, control, args, trainer.optimizer, inner, *reference],
                frozen={name: each for model in reference for name, each in _tensors_of(model)},
            )
        except protection.Unsupported:
            return
        self._stack.callback(self._protection.close)
        self._wrap(trainer, "_run_epoch", self._run_epoch)
        self._wrap(trainer, "get_batch_samples", self._fetch)
        self._wrap(handler, "on_step_end", self._end_step)
        self._wrap(trainer, "_load_best_model", self._load_best_model)
        if hasattr(trainer, "get_resumed_dataloader"):
            self._wrap(trainer, "get_resumed_dataloader", self._skip)
        else:
            self._wrap(transformers.trainer, "skip_first_batches", self._skip)
        self._resumed = self._protection.restore()
        if self._resumed:
            self._load()
            if self._zero:
                self._is_first_pass = True
                self._wrap(trainer, "floating_point_ops", self._count_operations)
            self._begin_epoch = handler.on_epoch_begin
            for owner, name, value in (
                (args, "eval_on_start", False),
                (args, "ignore_data_skip", False),
                (handler, "on_epoch_begin", lambda args, state, control: control),
                (trainer, "_load_rng_state", lambda checkpoint: None),
            ):
                stack = self._stack if owner is trainer else self._until_resumed
                stack.enter_context(patch.object(owner, name, value))

    def _load(self) -> None:
        position = self._resumed.position
        self._attributes.load(position["attributes"])
        self._trainer.state.log_history[:] = json.loads(position["history"])
        if self._zero:
            self._zero.gather_again()

    def _count_operations(self, count: Callable[[Any], int], inputs: Any) -> int:
        """Under ZeRO's stage 3, Trainer counts only the parameters that are gathered after a pass."""
        if self._zero and self._is_first_pass:
            self._is_first_pass = False
            self._zero.gather_small()
        return count(inputs)

    def _run_epoch(self, run_epoch: Callable[..., None], **options: Any) -> None:
        trainer, self._epoch, position = self._trainer, options["epoch"], None
        if self._resumed:
            position = self._resumed.position
            if self._epoch < position["epoch"]:
                return
            # The hook may set up the data for this epoch. What it does to the state, it has done once before.
            trainer.control = self._begin_epoch(trainer.args, trainer.state, trainer.control)
            self._protection.restore_again()
            self._load()
            options |= {
                "resume_from_checkpoint": "a snapshot",
                "epochs_trained": self._epoch,
                "steps_trained_in_current_epoch": position["batches"],
            }
            self._resumed, self._expected = None, position["digest"]
        self._pass = _Pass(options["train_dataloader"], position, self._until_resumed.close)
        run_epoch(**options | {"train_dataloader": self._pass})

    def _skip(self, skip: Callable[[Any, int], Any], loader: Any, count: int) -> Any:
        return loader.skip(count, skip) if isinstance(loader, _Pass) else skip(loader, count)

    def _position(self) -> dict[str, Any]:
        # The history grows throughout the run, so each entry is encoded only once.
        new = self._trainer.state.log_history[len(self._history) :]
        self._history += [json.dumps(entry, default=_plain) for entry in new]
        return {
            "epoch": self._epoch,
            "skipped": self._pass.skipped,
            "batches": self._pass.skipped + self._pass.cursor.count,
            "cursor": self._pass.cursor.position(),
            "attributes": self._attributes.state(),
            "history": f"[{','.join(self._history)}]",
        }

    def _fetch(self, fetch: Callable[..., Any], *arguments: Any) -> Any:
        finish = self._protection.prepare(self._position) if self._protection.due() else None
        self._loss_before = self._trainer._tr_loss.clone()
        fetched = fetch(*arguments)
        if self._expected is not None:
            fetched = self._check_data(fetched, functools.partial(fetch, *arguments))
        if finish:
            finish({"digest": digest(fetched[0][:1], waits=True)}, True)
        ids = [batch.get("input_ids") for batch in fetched[0] if hasattr(batch, "get")]
        self._tokens = sum(each.numel() for each in ids if isinstance(each, Tensor))
        return fetched

    def _check_data(self, fetched: Any, fetch: Callable[[], Any]) -> Any:
        """A batch that differs each time has transforms that no run repeats. Any other is of other data."""
        first, expected, self._expected = digest(fetched[0][:1], waits=True), self._expected, None
        if any(self._protection.gather(first != expected)):
            self._pass.rewind()
            fetched = fetch()
            if expected != first == digest(fetched[0][:1], waits=True):
                refuse(
                    f"The data differs from that of the run up to step {self._trainer.state.global_step}. "
                    "Seed whatever chooses or splits it, or start a new run."
                )
        return fetched

    def _end_step(self, end_step: Callable[..., Any], args: Any, state: Any, control: Any) -> Any:
        loss = self._trainer._tr_loss - self._loss_before
        self._protection.step_ended(state.global_step, loss, self._tokens * args.world_size)
        return end_step(args, state, control)

    def _load_best_model(self, load: Callable[[], None]) -> None:
        self._protection.wait()
        load()


def _is_stock(kind: type) -> bool:
    return kind.__module__.startswith("transformers.")


def _frozen_reference(trainer: Any, callbacks: list[Any]) -> list[object]:
    """TRL's reference model, which each start loads anew, unless a callback has it to move it."""
    reference = vars(trainer).get("ref_model")
    return [] if any(vars(each).get("ref_model") is reference for each in callbacks) else [reference]


def _tensors_of(reference: object) -> Iterator[tuple[str, Tensor]]:
    """This rank's own memory of each. FSDP and ZeRO point a parameter elsewhere while it is gathered."""
    if not isinstance(reference, nn.Module) or "ref_model" in packing.left_out:
        return
    moves = any(type(each).__name__ == "FullyShardedDataParallel" for each in reference.modules())
    for name, tensor in (*reference.named_parameters(), *reference.named_buffers()):
        yield f"trainer.ref_model.{name}", tensor.detach() if moves else getattr(tensor, "ds_tensor", tensor)
