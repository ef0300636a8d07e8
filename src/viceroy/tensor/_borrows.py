"""Using a tensor on a stream other than its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from ._engine import Place, new_id
from ._meta import Outcome, Output, Slot
from ._plans import Plan, check_writes, place_of, plans, remember, state_of
from ._scope import Stream
from ._tensor import FROZEN, KNOWN, LENT, RETURNED, Handle, Tensor, placeholder
from ._transfers import Give, Take


def give(place: Place, handles: Sequence[Handle], ranks: Sequence[int], **options: bool) -> int:
    """Leaves the values in the exchange of these procs, under the token that it returns."""
    if (plan := plans.get(key := ("give", place, len(handles), *options.items()))) is None:
        step = Give(grid=place.mesh.grid, count=len(handles), **options)  # type: ignore[arg-type]
        plan = remember(key, Plan(place, step))
    plan.issue(handles, (token := new_id(), ranks))
    return token


def _take(place: Place, inputs: Sequence[Tensor], outcome: Outcome, state: int, token: int) -> Any:
    if (plan := plans.get(key := ("take", place, len(inputs), outcome, state))) is None:
        plan = remember(
            key, Plan(place, Take(grid=place.mesh.grid, count=len(inputs), outcome=outcome), state)
        )
    return plan.issue(inputs, (token,))


def move(tensor: Tensor, stream: Stream) -> Tensor:
    """An alias of the tensor on another stream. It waits until the tensor's own stream has got this far."""
    home = tensor._ref.place
    there, outcome = home.mesh.on(stream), Outcome(Slot(0), (Output(tensor._ref.meta),))
    alias: Tensor = _take(there, [], outcome, state_of([tensor]), give(home, [tensor], home.mesh.grid.ranks))
    return alias


class Borrow:
    """Lasts until `drop()`, or to the end of a `with` block."""

    def __init__(self, tensor: Tensor, alias: Tensor, mutable: bool) -> None:
        # It holds placeholders of its own, since the caller may drop or reshape those that it has.
        self._pair: tuple[Tensor, Tensor] | None = placeholder(tensor._ref), placeholder(alias._ref)
        self._mutable = mutable
        home = tensor._ref.storage
        if mutable:
            home.state = (home.state | LENT) & ~KNOWN
        else:
            home.readers += 1
            home.state |= FROZEN
            alias._ref.storage.readers += 1
            alias._ref.storage.state |= FROZEN

    def drop(self) -> None:
        """Ends the borrow. The tensor's own stream waits until the borrowing stream has got this far."""
        if self._pair is None:
            return
        tensor, alias = self._pair
        home, lent = tensor._ref.storage, alias._ref.storage
        if lent.state & LENT or lent.readers > (not self._mutable):
            raise TypeError("the alias of this borrow is itself borrowed; drop that borrow first")
        self._pair = None
        place, written = tensor._ref.place, self._mutable
        token = give(alias._ref.place, [alias] if written else [], place.mesh.grid.ranks)
        _take(place, [tensor], Outcome(writes=(0,) if written else ()), state_of([alias]), token)
        lent.state |= RETURNED
        home.readers -= not written
        home.state &= ~LENT if home.readers else ~(LENT | FROZEN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.drop()


def borrow(tensor: Tensor, stream: Stream, mutable: bool) -> tuple[Tensor, Borrow]:
    if not isinstance(tensor, Tensor):
        raise TypeError("only a distributed tensor can be borrowed")
    place_of("borrow", [tensor], any_stream=True)
    if tensor.sharding is not None:
        raise TypeError("a sharded tensor cannot be borrowed: its collectives belong to its own stream")
    if stream is tensor.stream:
        raise TypeError(f"this tensor already belongs to {stream}")
    check_writes("a mutable borrow", [tensor], [0] * mutable)
    alias = move(tensor, stream)
    return alias, Borrow(tensor, alias, mutable)
