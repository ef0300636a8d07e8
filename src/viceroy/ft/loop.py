"""Three lines with which a loop that was written for torchrun goes on from its last step after a fault."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from viceroy._base.text import say
from viceroy.ft._restore import enumeration
from viceroy.ft._restore.boundaries import Boundaries
from viceroy.ft._restore.state import holders_of_state
from viceroy.ft._step.discovery import Discovery
from viceroy.ft.cursor import Cursor, digest
from viceroy.ft.protection import Protection, Resumed, Unsupported
from viceroy.ft.seat import launcher, refuse

T = TypeVar("T")

_SEARCHED_AFTER = {1, 2, 16, 256}  # Steps. Each search looks at every object of the process.
_SEARCHED_EPOCHS = 2
_MOST_NOT_WHOLE = 32
_END: Any = object()

# Those of loops that have been collected. That may happen while an optimizer goes through its hooks, so they
# do nothing from then on, and the next loop removes them.
_spent_hooks: list[RemovableHandle] = []


def _refuse_unnamed(names: list[str], why: str = "ft.Loop was not told of it") -> NoReturn:
    refuse(
        f"{' and '.join(names)} has a part in the training, and {why}, so a restart would lose its state. "
        "Make it before the loop, and name it there: ft.Loop(..., state={'name': it})."
    )


def _as_hook(method: Callable[[Optimizer], None]) -> Any:
    """It does not keep the method's loop alive, which the optimizer may outlive."""
    weak = weakref.WeakMethod(method)
    return torch.compiler.disable(lambda optimizer, *_: alive(optimizer) if (alive := weak()) else None)


def _size_of(loader: object) -> list[int | None]:
    """Its batches and its samples, where it knows them."""
    sizes: list[int | None] = []
    for each in (loader, getattr(loader, "dataset", None)):
        try:
            sizes.append(len(each) if isinstance(each, Sized) else None)
        except TypeError:  # A DataLoader of a stream.
            sizes.append(None)
    return sizes


class _Batches(Generic[T]):
    """It has the loader's length, for a progress bar."""

    def __init__(self, loader: Any, batches: Callable[[], Iterator[T]]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> Iterator[T]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._loader)


class Loop:
    """Says where a training loop stands. Outside `viceroy run --nproc-per-node` it only counts.

    `model` and `optimizer` may be lists. `state` names further things that the loop changes: dicts, lists,
    random generators, and objects with a `state_dict`. Schedulers, further optimizers, averaged models and
    a GradScaler are found without that. After a restart, all of them are restored when this returns. What
    the loop changes in the script's other variables is restored when the loop begins.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        models = list(model) if isinstance(model, list | tuple) else [model]
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        if not models or not all(isinstance(each, nn.Module) for each in models):
            raise TypeError("ft.Loop takes a module, or a list of them, as its model")
        if not given or not all(isinstance(each, Optimizer) for each in given):
            raise TypeError("ft.Loop takes an optimizer, or a list of them, after its model")
        self.step = 0
        """How many steps the optimizer has taken. Of several optimizers, the first counts."""
        self.epoch = 0
        """The present one, from 0."""
        self.loss: float | Tensor | None = None
        """Set it before the optimizer's step to have it in the run's log and on the dashboard."""
        self._protection: Protection | None = None
        self._resumed: Resumed | None = None
        self._optimizers = holders_of_state(given)
        self._counted = self._optimizers[0]
        self._in_epochs = self._has_had_batches = False
        self._not_whole = self._steps_here = self._epochs_here = 0
        self._around: list[Any] = []  # The iterators that the script has put around its batches.
        while _spent_hooks:
            _spent_hooks.pop().remove()
        if launcher.group:
            with contextlib.suppress(Unsupported):
                self._protect(models, given, dict(state or {}))
        self._boundaries = Boundaries(self._optimizers)
        hooks = [each.register_step_post_hook(_as_hook(self._after_step)) for each in self._optimizers]
        if self._protection:
            hooks.append(register_optimizer_step_pre_hook(_as_hook(self._before_any_step)))
        weakref.finalize(self, _spent_hooks.extend, hooks)

    def _protect(self, models: list[Any], given: list[Any], state: dict[str, Any]) -> None:
        given += [each for each in state.values() if isinstance(each, Optimizer)]
        others = {name: each for name, each in state.items() if not isinstance(each, Optimizer)}
        # A scheduler may have been made for a wrapper or for the optimizer inside it.
        known = {id(each): each for each in (*given, *holders_of_state(given))}.values()
        optimizers = {f"optimizer{index or ''}": each for index, each in enumerate(known)}
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self._discovery = Discovery(model, optimizers, others, _refuse_unnamed)
        self._discovery.adopt(scaler=True)
        self._optimizers = holders_of_state(optimizers.values())
        self._known = {id(each) for each in (*optimizers.values(), *self._optimizers)}
        self._protection = Protection(
            "ft.Loop", models, self._optimizers, state=others, known=optimizers.values()
        )
        if resumed := self._protection.restore(watch_later=True):
            self._resumed, self.step, self.epoch = resumed, resumed.step, resumed.position["epoch"]

    def _before_any_step(self, optimizer: Optimizer) -> None:
        if self._protection and id(optimizer) not in self._known and self._discovery.lasts(optimizer):
            _refuse_unnamed([f"An optimizer, {type(optimizer).__name__},"])

    def _after_step(self, optimizer: Optimizer) -> None:
        self.step += optimizer is self._counted
        if not self._protection:
            return
        if self._resumed:
            refuse("The optimizer steps before the first of loop.batches. Do that before ft.Loop is made.")
        self._boundaries.on_step(optimizer)
        if optimizer is self._counted:
            self._protection.step_ended(self.step, self.loss)
            self.loss = None

    def _close(self) -> None:
        if protection := self._protection:
            self._protection = None
            protection.close()

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """As `range(count)`, from the restored epoch on. With no count it goes on until the script breaks."""
        if self._protection and (self._in_epochs or self._has_had_batches):
            refuse("loop.epochs was called a second time. Make a new ft.Loop for each training.")
        self._in_epochs = True
        try:
            if self._protection:
                self._protection.watch()
            for epoch in itertools.count(self.epoch) if count is None else range(self.epoch, count):
                self.epoch, self._has_had_batches = epoch, False
                yield epoch
                self._epochs_here += 1
                if self._protection and self._epochs_here <= _SEARCHED_EPOCHS:
                    self._search()
        finally:
            self.epoch = 0
            self._close()

    def batches(self, loader: Iterable[T]) -> Iterable[T]:
        """The loader's batches, from the restored one on. Give it the training loader, once in each epoch."""
        if not self._protection:
            return loader

        def begin() -> Iterator[T]:
            if self._has_had_batches:
                refuse(
                    "loop.batches was read twice in one epoch, and a restart could not tell which is meant. "
                    "Put it inside `for epoch in loop.epochs(...)`, and give it only the training loader."
                )
            self._has_had_batches = True
            return self._hand_out(loader)

        return _Batches(loader, begin)

    def _search(self) -> None:
        self._discovery.check_copies()
        self._discovery.search_again()

    def _hand_out(self, loader: Iterable[T]) -> Generator[T, None, None]:
        try:
            if self._protection:
                self._protection.watch()
            if self._resumed:
                cursor, batch = self._resume(loader, self._resumed.position)
                enumeration.count_on(cursor.count - 1)
                self._resumed = None
            else:
                batch = self._fetch(loader, cursor := Cursor(loader))
            while batch is not _END:
                yield batch
                del batch  # Its memory may be needed for the next.
                batch = self._fetch(loader, cursor)
        finally:
            if not self._in_epochs:
                self._close()

    def _fetch(self, loader: Iterable[T], cursor: Cursor) -> T:
        """The snapshot is of the moment before, and is kept only if there is a batch to come back to."""
        protection, boundaries, finish = self._protection, self._boundaries, None
        if protection and boundaries.stepped and protection.due():
            where = {"epoch": self.epoch, "size": _size_of(loader), "cursor": cursor.position()}
            finish = protection.prepare(lambda: where)
        batch = next(cursor, _END)
        if batch is _END or not boundaries.stepped:
            return batch  # type: ignore[no-any-return]
        self._steps_here += 1
        if protection and self._steps_here in _SEARCHED_AFTER:
            self._search()
        if protection and self._steps_here <= 2:
            around = enumeration.refuse_other_counters(self._around)
            self._around = around if self._steps_here == 1 else []
        if protection and finish:
            whole = boundaries.is_whole()
            finish({"batch": digest(batch)}, whole)
            self._not_whole = 0 if whole else self._not_whole + 1
            if self._not_whole == _MOST_NOT_WHOLE:
                refuse(
                    "The loop always has gradients that no step has used when it asks for a batch, and a "
                    "restart would lose them. Step each optimizer after its backward passes."
                )
        boundaries.stepped.clear()
        return batch  # type: ignore[no-any-return]

    def _resume(self, loader: Iterable[T], position: Mapping[str, Any]) -> tuple[Cursor, T]:
        """Returns the cursor and its first batch, which must be the one that the snapshot was taken for."""
        protection = self._protection
        assert protection

        def reopen() -> tuple[Cursor, T]:
            protection.restore_again()  # The code at the top of the epoch has run a second time.
            cursor = Cursor(loader, position["cursor"])
            protection.restore_again()  # And so has that of the loader.
            return cursor, next(cursor, _END)

        def differs(what: str) -> NoReturn:
            refuse(
                f"The data differs from that of the run up to step {self.step}: {what}. Seed whatever "
                "chooses or splits it, or start a new run."
            )

        if (size := _size_of(loader)) != position["size"]:
            differs(f"the loader had {position['size']} batches and samples, and now has {size}")
        cursor, batch = reopen()
        wrong = batch is _END or (first := digest(batch)) != position["batch"]
        if any(protection.gather(wrong)):
            what = f"batch {position['cursor']['count']} of epoch {self.epoch} is another"
            if batch is _END or not cursor.knows_samples:
                differs(what)
            cursor, batch = reopen()
            if wrong and digest(batch) == first:
                differs(what)
            if wrong:  # They are the same samples, and no two runs would have made the same of them.
                say("the loader's transforms are random beyond any generator")
        return cursor, batch
