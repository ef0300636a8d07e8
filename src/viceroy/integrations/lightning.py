"""Lightning's `Trainer.fit`.

A snapshot is taken just before a step's first batch is fetched, so after the validation, checkpoints and
hooks of the step before. Lightning's own resuming neither skips batches nor keeps an epoch's metrics. So a
restart enters the snapshot's epoch as if it were new, and all is put back before its first batch.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from torch import Tensor

from viceroy._base.tensors import is_sharded
from viceroy.ft import protection
from viceroy.ft.cursor import Cursor
from viceroy.integrations import _lightning_files
from viceroy.integrations._attributes import Attributes, by_class, merge, pack

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
# These add parameters or optimizer groups during training, or run `fit` inside `fit`.
_CALLBACKS = {
    *("BaseFinetuning", "ModelPruning", "StochasticWeightAveraging", "WeightAveraging"),
    *("BatchSizeFinder", "LearningRateFinder"),
}
_OF_A_METRIC = ("value", "cumulated_batch_size", "has_reset", "_forward_cache", "_update_count")
_OF_A_LOG = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


def attach(package: str = "lightning.pytorch") -> None:
    """Protects every later call of `Trainer.fit`."""
    pl = importlib.import_module(package)
    fit = pl.Trainer.fit

    @functools.wraps(fit)
    def protected(self: Any, *arguments: Any, **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            if not protection.is_active():
                _Fit(pl, self, stack)
            fit(self, *arguments, **options)

    pl.Trainer.fit = protected
    _lightning_files.keep_log_folders(pl)


class _Loader:
    """Stands for one of the training loaders. `position` is where its next pass begins."""

    def __init__(self, loader: Any, position: Any) -> None:
        self._loader, self._position = loader, position
        self.is_read_ahead = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        cursor, epoch = self._position or (None, None)
        sampler = getattr(self._loader, "sampler", None)
        if epoch is not None:
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
        self._cursor, self._position = Cursor(self._loader, cursor), None
        # Workers take their order now. After a checkpoint is loaded, that is before Lightning sets the epoch.
        early = getattr(self._loader, "num_workers", 0) and hasattr(sampler, "set_epoch")
        self._epoch = getattr(sampler, "epoch", None) if early else None
        return self

    def __next__(self) -> Any:
        if self.is_read_ahead:
            self._before = self._cursor.position()
        return next(self._cursor)

    def position(self) -> Any:
        return self._before if self.is_read_ahead else self._cursor.position(), self._epoch


class _Fit:
    """One call of `fit`. What it replaces in the trainer is put back when `stack` closes."""

    def __init__(self, pl: Any, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._pl, self._trainer, self._stack = pl, trainer, stack
        self._loop, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._resumed: Any = None
        self._loaders: list[_Loader] = []
        self._positions: list[Any] = []
        self._loss: Any = None
        if protection.will_restore():  # The script's newest checkpoint may be half written.
            self._wrap(trainer._checkpoint_connector, "_select_ckpt_path", lambda *_, **__: None)
        self._wrap(self._loop, "on_run_start", self._begin)
        combined = importlib.import_module(f"{pl.__name__}.utilities.combined_loader").CombinedLoader
        iterate = combined.__iter__
        stack.enter_context(patch.object(combined, "__iter__", lambda each: self._iterate(iterate, each)))

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def _iterate(self, iterate: Callable[[Any], Any], combined: Any) -> Any:
        if combined is not self._loop._combined_loader:
            return iterate(combined)
        positions, self._positions = self._positions or [None] * len(combined.flattened), []
        self._loaders = [_Loader(*pair) for pair in zip(combined.flattened, positions, strict=True)]
        with patch.object(combined, "_flattened", self._loaders):
            iterate(combined)
        for each in self._loaders:
            each.is_read_ahead = _length(combined) is None  # Lightning finds a stream's last batch that way.
        return combined

    def _lack(self) -> str | None:
        trainer, module = self._trainer, self._trainer.lightning_module
        strategy, fetcher = type(trainer.strategy), self._loop._data_fetcher
        stock = next(each.__name__ for each in strategy.__mro__ if self._is_stock(each))
        callbacks = _CALLBACKS & {base.__name__ for each in trainer.callbacks for base in type(each).__mro__}
        sharded = stock == "FSDPStrategy" or any(map(is_sharded, module.parameters()))
        lacks = {
            stock: stock not in _STRATEGIES,
            f"a device of the kind {module.device.type}": module.device.type not in ("cpu", "cuda"),
            " and ".join(sorted(callbacks)): callbacks,
            "no optimizer": not any(
                group["params"] for each in trainer.optimizers for group in each.param_groups
            ),
            "reload_dataloaders_every_n_epochs": trainer.reload_dataloaders_every_n_epochs,
            "a training_step that takes dataloader_iter": not hasattr(fetcher, "batches"),
            "several loaders of unknown length": len(self._loaders) > 1 and fetcher.length is None,
            "manual optimization of a sharded model": sharded and not module.automatic_optimization,
            "a loader that an earlier fit has begun": not self._loaders,
        }
        return next((name for name, found in lacks.items() if found), None)

    def _is_stock(self, kind: type) -> bool:
        return kind.__module__.startswith(f"{self._pl.__name__}.")

    def _begin(self, begin: Callable[[], None]) -> None:
        """After `on_train_start`, in which the script has set itself up as it did at the first start."""
        begin()
        trainer, module = self._trainer, self._trainer.lightning_module
        if lack := self._lack():
            protection.unprotected(
                f"Viceroy cannot restore Lightning with {lack}. "
                "Do without it, or save checkpoints and give --max-restarts."
            )
            return
        self._files = _lightning_files.Checkpoints(trainer, self._wrap)
        # Lightning's other callbacks declare their state. What else they hold is of clocks and terminals.
        kept = [
            each
            for each in trainer.callbacks
            if not self._is_stock(type(each)) or hasattr(each, "best_k_models")
        ]
        self._declared = by_class(
            [*trainer.callbacks, trainer.precision_plugin, *filter(None, [trainer.datamodule])]
        )
        named = {f"schedule {i}": each.scheduler for i, each in enumerate(trainer.lr_scheduler_configs)}
        self._attributes = Attributes(
            module,
            {"module": module, "metrics": trainer._logger_connector, **by_class(kept)},
            [trainer, trainer.datamodule, *trainer.optimizers, *named.values()],
            {*vars(self._pl.LightningModule()), "_hparams", "_hparams_initial", "_last_time_checked"},
        )
        batches = trainer.num_training_batches
        loaders = {"loaders": self._loop._combined_loader.flattened, "validation": trainer.val_dataloaders}
        try:
            self._protection = protection.Protection(
                "Lightning",
                trainer.model,
                [*trainer.optimizers, *self._attributes.optimizers],
                state=named | self._attributes.modules,
                data=f"{batches if batches < float('inf') else 'a stream of'} batches in an epoch",
                roots={**loaders, "trainer": trainer, **self._declared},
                known=[module, trainer.strategy, *trainer.loggers],
            )
        except protection.Unsupported:
            return
        self._stack.callback(self._protection.close)
        self._wrap(self._epoch, "advance", self._advance)
        self._wrap(self._epoch.automatic_optimization, "run", self._optimize)
        self._wrap(self._loop, "on_run_end", self._end)
        self._resumed = self._protection.restore()
        if self._resumed:
            self._load()
            # The loop counts the epoch as begun once more. Hooks that run now must not meet its metrics.
            self._epoch._results.clear()
            trainer.should_stop = False

    def _step(self) -> int:
        automatic = self._trainer.lightning_module.automatic_optimization
        return int(self._trainer.global_step if automatic else self._epoch.batch_progress.total.completed)

    def _counters(self) -> dict[str, Any]:
        epoch = self._epoch
        loops = (self._loop, epoch, epoch.val_loop, epoch.automatic_optimization, epoch.manual_optimization)
        return {
            f"{type(loop).__name__}.{name}": each
            for loop in loops
            for name, each in vars(loop).items()
            if name.endswith("progress")
        }

    def _fields(self) -> list[tuple[Any, str]]:
        trainer, epoch = self._trainer, self._epoch
        return [
            *(
                (trainer, "should_stop"),
                (trainer, "accumulate_grad_batches"),
                (epoch, "_batches_that_stepped"),
            ),
            *((epoch.val_loop, "_has_run"), (epoch.val_loop, "_seen_batches_per_dataloader")),
        ]

    def _position(self) -> dict[str, Any]:
        module, fetcher = self._trainer.lightning_module, self._loop._data_fetcher
        manual = not module.automatic_optimization  # Such a step may leave gradients for the next.
        return {
            "counters": {name: each.state_dict() for name, each in self._counters().items()},
            "fields": [pack(getattr(*field)) for field in self._fields()],
            "declared": {name: pack(each.state_dict()) for name, each in self._declared.items()},
            "attributes": self._attributes.state(),
            "logged": [_describe(each) for each in self._epoch._results.values() if each.is_tensor],
            "gradients": [each.grad for each in module.parameters()] if manual else [],
            "files": self._files.written,
            "loaders": [each.position() for each in self._loaders],
            "fetched": fetcher.fetched,
            "consumed": getattr(fetcher.combined_loader._iterator, "_consumed", None),
        }

    def _load(self) -> None:
        position, module = self._resumed.position, self._trainer.lightning_module
        for name, each in self._counters().items():
            each.load_state_dict(position["counters"][name])
        for (owner, name), packed in zip(self._fields(), position["fields"], strict=True):
            setattr(owner, name, merge(getattr(owner, name), packed))
        for name, each in self._declared.items():
            if name in position["declared"] and (
                state := merge(each.state_dict(), position["declared"][name])
            ):
                each.load_state_dict(state)
        self._attributes.load(position["attributes"])
        for parameter, gradient in zip(module.parameters(), position["gradients"], strict=False):
            parameter.grad = None if gradient is None else gradient.to(parameter.device, copy=True)
        self._files.written = list(position["files"])

    def _resume(self, fetcher: Any) -> None:
        """The epoch's hooks may have set up its data. What they did to the state, they had done before."""
        position, results = self._resumed.position, self._epoch._results
        self._protection.restore_again()
        self._load()
        results.clear()
        for names, options, packed in position["logged"]:
            values = merge({}, packed)
            results.log(*names, values["value"], sync_dist_fn=self._trainer.strategy.reduce, **options)
            vars(results[".".join(names)]).update(values)
        self._positions = position["loaders"]
        iter(fetcher)
        fetcher.fetched = position["fetched"]
        if position["consumed"]:
            fetcher.combined_loader._iterator._consumed = list(position["consumed"])
        self._resumed.set_generators()
        self._resumed = None

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        if self._resumed:
            self._resume(fetcher)
        self._protection.snapshot(self._position)
        before = self._step()
        advance(fetcher)
        if self._step() > before:
            self._protection.step_ended(self._step(), self._loss)
            self._loss = None

    def _optimize(self, optimize: Callable[..., Any], *arguments: Any) -> Any:
        """Lightning has divided each batch's loss by the number of batches in a step."""
        output = optimize(*arguments)
        if isinstance(loss := output.get("loss"), Tensor) and not is_sharded(loss):
            self._loss = loss if self._loss is None else self._loss + loss
        return output

    def _end(self, end: Callable[[], None]) -> None:
        self._protection.wait()
        end()


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _describe(metric: Any) -> Any:
    """The call of `self.log` that made this, and what it has added up in this epoch."""
    meta = metric.meta
    options = {name: getattr(meta, name) for name in _OF_A_LOG} | {"reduce_fx": meta.reduce_fx.__name__}
    options |= {"sync_dist": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only}
    values = {name: each for name, each in vars(metric).items() if name in _OF_A_METRIC}
    return (meta.fx, meta.name), options, pack(values)
