"""The registry of all that a heal must carry."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from viceroy import _linux
from viceroy._core import PieceKind
from viceroy.ft import snapshot
from viceroy.ft.outer import Outer
from viceroy.ft.tensors import describe, export, local, shaped_like
from viceroy.ft.tuning import Tuning

_GIVEN = "viceroy: given settings"  # Among the others in a snapshot, where older releases pass it over.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _create_state(optimizer: Optimizer, parameters: Sequence[Tensor]) -> None:
    """Optimizers make their state at their first step. Take one that changes nothing."""
    fresh = [parameter for parameter in parameters if not optimizer.state.get(parameter)]
    if not fresh:
        return
    damped = any(group.get("momentum") and group.get("dampening") for group in optimizer.param_groups)
    if damped or isinstance(optimizer, torch.optim.NAdam | torch.optim.ASGD | torch.optim.Rprop):
        name = type(optimizer).__name__
        raise ValueError(
            f"{name}'s state does not start from zero, so it must take a step before the job starts"
        )
    rates = [group["lr"] for group in optimizer.param_groups]
    optimizer.zero_grad()
    for parameter in fresh:
        parameter.grad = torch.zeros_like(parameter)
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * 0
    optimizer.step()
    for parameter in fresh:
        parameter.grad = None
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    for parameter in fresh:
        for key, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, Tensor):  # Moments too: they may have seen weight decay.
                local(value).zero_()
            elif key == "step":
                optimizer.state[parameter][key] = 0


class State:
    """Parameters and optimizer tensors are read in place, piece by piece. The rest is copied each step."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        others: Mapping[str, Stateful],
        trained: Sequence[Tensor],
        outer: Outer | None,
    ) -> None:
        _create_state(optimizer, trained)
        self._optimizer = optimizer
        self._others = dict(others)
        self._parameters = dict(model.named_parameters())
        self._diloco = outer is not None
        # Forward changes buffers, so they differ between replicas. A healer takes one donor's.
        self._buffers = [
            (module._buffers, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        shared: dict[Tensor, list[Tensor]] = {}
        if outer:
            shared = {p: [w, m] for p, w, m in zip(trained, outer.weights, outer.momentum, strict=True)}
        self._model = model
        self._shared = shared
        self._pieces: list[tuple[str, list[Tensor], PieceKind]] = []
        for name, parameter in self._parameters.items():
            moments = self._moments(parameter)
            if parameter in shared:
                self._pieces += [
                    (name, shared[parameter], PieceKind.trained),
                    (name, moments, PieceKind.local),
                ]
            else:
                kind = PieceKind.trained if parameter.requires_grad else PieceKind.frozen
                self._pieces.append((name, [parameter, *moments], kind))
        self._addresses = self._current_addresses()
        self._tuning: Tuning | None = None
        self.guards_settings = True
        """False for a loop that sets all of the optimizer's settings at every step."""
        self.snapshot()  # Refuse at once, before joining, what cannot be encoded.

    def _in_place(self, value: object) -> bool:
        # DiLoCo's moments are read in mid-round, but its step counts must be those of the commit.
        return isinstance(value, Tensor) and (value.dim() > 0 or not self._diloco)

    def _moments(self, parameter: Tensor) -> list[Tensor]:
        return [value for value in self._optimizer.state.get(parameter, {}).values() if self._in_place(value)]

    def _current_addresses(self) -> list[list[int]]:
        return [[local(t).data_ptr() for t in (p, *self._moments(p))] for p in self._parameters.values()]

    def _loose(self) -> Iterator[tuple[MutableMapping[str, Any], str]]:
        yield from self._buffers
        for group in self._optimizer.param_groups:
            yield from ((group, key) for key in sorted(group) if key not in ("params", "param_names"))
        for parameter in self._parameters.values():
            state = self._optimizer.state.get(parameter, {})
            yield from ((state, key) for key, value in state.items() if not self._in_place(value))

    def pieces(self) -> list[tuple[list[Any], PieceKind]]:
        return [([export(t, name) for t in tensors], kind) for name, tensors, kind in self._pieces]

    def whole_bytes(self) -> int:
        """Over all ranks."""
        return sum(t.numel() * t.itemsize for _, tensors, _ in self._pieces for t in tensors)

    def fits_a_backup(self, device: torch.device, ranks: int) -> bool:
        """Whether the host has ample room for a copy, even if all its trainers make one at once."""
        size = sum(local(t).nbytes for _, tensors, _ in self._pieces for t in tensors)
        # On the CPU the host also holds the state itself, and perhaps other replicas'.
        copies = 8 * ranks if device.type == "cpu" else 4 * torch.cuda.device_count()
        return copies * size <= _linux.memory_available()

    def shared_weights(self) -> list[Tensor]:
        return [local(tensors[0]).data for _, tensors, kind in self._pieces if kind != PieceKind.local]

    def named_tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds besides the snapshot, under names that do not depend on the sharding."""
        tensors = {
            f"model/{name}": b for name, b in self._model.state_dict().items() if isinstance(b, Tensor)
        }
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            weights, *momentum = [shaped_like(parameter, t) for t in self._shared.get(parameter, ())] or [
                parameter
            ]
            # Activation checkpointing's wrapper is in a parameter's name, and not in its key.
            tensors[f"model/{name.replace('_checkpoint_wrapped_module.', '')}"] = weights.detach()
            tensors |= {f"outer/{name}": tensor for tensor in momentum}
            state = self._optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{name}/{key}": v for key, v in state.items() if self._in_place(v)}
        return tensors

    def description(self) -> str:
        pieces = [(name, [describe(t) for t in tensors]) for name, tensors, _ in self._pieces]
        return repr(
            (pieces, [key for _, key in self._loose()], list(self._others), type(self._optimizer).__name__)
        )

    def snapshot(self) -> bytes:
        if (addresses := self._current_addresses()) != self._addresses:
            moved = next(
                n for n, a, b in zip(self._parameters, addresses, self._addresses, strict=True) if a != b
            )
            raise RuntimeError(
                f"{moved} or its optimizer state was replaced; in a job, change tensors in place"
            )
        others = {name: other.state_dict() for name, other in self._others.items()}
        if self._tuning:
            others[_GIVEN] = self._tuning.given
        return snapshot.encode(([holder[key] for holder, key in self._loose()], others))

    def note_settings(self) -> None:
        """Before the first step, and before anything is loaded."""
        if self.guards_settings and not self._tuning:
            self._tuning = Tuning(self._optimizer, self._others)

    def restore(self, data: bytes) -> list[dict[str, Any]]:
        """Loads a checkpoint's snapshot, and returns events about settings that the script has changed."""
        self.load(data)
        return self._tuning.reconcile(snapshot.decode(data)[1].get(_GIVEN)) if self._tuning else []

    @torch.no_grad()
    def load(self, data: bytes) -> None:
        loose, others = snapshot.decode(data)
        for name, other in self._others.items():
            other.load_state_dict(others[name])
        for (holder, key), value in zip(list(self._loose()), loose, strict=True):
            if isinstance(holder[key], Tensor):
                holder[key].copy_(value)
            else:
                holder[key] = value
