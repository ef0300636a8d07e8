"""The registry of all that a heal or a checkpoint must carry."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from viceroy._base import linux, torch_private
from viceroy._base.tensors import PLAIN, describe, export, is_sharded, local, parts_of, shaped_like
from viceroy._core import PieceKind
from viceroy.ft._state import format1, snapshot
from viceroy.ft._state.buffers import Buffers
from viceroy.ft._state.forms import address_of, alias
from viceroy.ft._state.immutable import Immutable
from viceroy.ft._state.optimizers import Optimizers
from viceroy.ft._state.outer import Outer
from viceroy.ft._state.tuning import Tuning
from viceroy.ft.seat import refuse

_BUFFER = "buffer/"  # In a checkpoint, those outside the `state_dict`.


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def _state_of(other: Stateful) -> Any:
    if not isinstance(other, nn.Module):
        return other.state_dict()
    return {k: v for k, v in other.state_dict(keep_vars=True).items() if not isinstance(v, nn.Parameter)}


def _load_into(other: Stateful, saved: Any) -> None:
    other.load_state_dict(other.state_dict() | saved if isinstance(other, nn.Module) else saved)


def _is_quantised(tensor: Tensor) -> bool:
    """Whether its values are not simply those of a plain tensor, or of one that it wraps."""
    whole = local(tensor)
    return all((part.shape, part.dtype) != (whole.shape, whole.dtype) for _, part in parts_of(tensor))


def _stored_parts(name: str, tensor: Tensor, owner: Any) -> dict[str, Tensor]:
    """If `owner` is sharded, the parts are this rank's alone."""
    by_rank = owner is not None and is_sharded(owner) and owner.device_mesh.size() > 1
    rank = f"@{torch.distributed.get_rank()}/{owner.device_mesh.size()}" if by_rank else ""
    return {each + rank * bool(part.dim()): part for each, part in parts_of(tensor, name)}


class State:
    """Parameters, optimizer tensors and buffers are read in place, piece by piece. So are the parameters of a
    module among the `others`, such as an averaged model. The rest is copied into a snapshot at each step.

    `on_change` is called when the pieces have other tensors, with whether some hold nothing yet.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Optimizer],
        others: Mapping[str, Stateful],
        buffers: Buffers,
        device: torch.device,
        outer: Outer | None = None,
        immutable: Immutable | None = None,
    ) -> None:
        self._model, self._others, self.buffers, self.outer = model, dict(others), buffers, outer
        self._immutable = immutable or Immutable(model, (), device)
        self._parameters: dict[str, Tensor] = {
            name: parameter
            for name, parameter in model.named_parameters()
            if parameter not in self._immutable
        }
        self.optimizers = Optimizers(optimizers, self._parameters, device, scalars_in_place=not outer)
        self._weights = dict(self._parameters)
        known: set[Tensor] = set(model.parameters())
        for prefix, other in self._others.items():
            for name, parameter in other.named_parameters() if isinstance(other, nn.Module) else ():
                if parameter not in known:
                    self._weights[f"{prefix}/{name}"] = parameter
                    known.add(parameter)
        self._homes = [alias(local(weight)) for weight in self._weights.values()]
        self._addresses = [address_of(weight) for weight in self._weights.values()]
        self._first_trained = [parameter.requires_grad for parameter in self._parameters.values()]
        self._modules = [(name, module, module.training) for name, module in model.named_modules()]
        self._shared: dict[Tensor, list[Tensor]] = {}
        if outer:
            self._shared = {
                t: [w, m] for t, w, m in zip(outer.tensors, outer.weights, outer.momentum, strict=True)
            }
        self._changed_in_steps = {
            name: other
            for name, other in self._others.items()
            if not isinstance(other, LRScheduler | GradScaler) and not hasattr(other, "shadow_params")
        }
        self._exported: list[Tensor] = []
        self._tuning: Tuning | None = None
        self.on_change: Callable[[bool], object] = lambda blank: None
        self.snapshot()  # Refuse at once, before joining, what cannot be encoded.

    def _pieces(self) -> list[tuple[str, list[Tensor], PieceKind]]:
        """Their number and their names never change."""
        moments: dict[Tensor | None, list[Tensor]] = defaultdict(list)
        for each in self.optimizers.homes.values():
            moments[each.parameter] += [part for _, part in parts_of(each.tensor)]
        own = PieceKind.local if self.outer else PieceKind.trained  # In DiLoCo it differs between replicas.
        pieces = []
        for (name, weight), home in zip(self._weights.items(), self._homes, strict=True):
            parts = [part for _, part in parts_of(home)]
            if weight in self._shared:
                pieces += [(name, self._shared[weight], PieceKind.trained), (name, moments[weight], own)]
            elif name not in self._parameters:
                pieces.append((name, parts, own))
            else:
                kind = PieceKind.trained if weight.requires_grad or moments[weight] else PieceKind.frozen
                pieces.append((name, parts + moments[weight], kind))
        for index, buffer in self.outer.statistics.items() if self.outer else ():
            assert self.outer
            pieces.append((buffer.name, self._shared[self.outer.tensors[index]], PieceKind.trained))
        pieces += [(buffer.name, [buffer.committed], own) for buffer in self.buffers.all]
        return [*pieces, ("an optimizer's own tensors", moments[None], own)]

    def pieces(self) -> list[tuple[list[Any], PieceKind]]:
        pieces = self._pieces()
        self._exported = [t for _, tensors, kind in pieces if kind != PieceKind.local for t in tensors]
        return [([export(t, name) for t in tensors], kind) for name, tensors, kind in pieces]

    def tensors(self) -> list[Tensor]:
        """Those of the pieces, in their order."""
        return [tensor for _, tensors, _ in self._pieces() for tensor in tensors]

    def version(self) -> int:
        """Rises whenever torch changes one of the pieces' tensors in place."""
        return sum(map(torch_private.version_of, self._exported))

    def names(self) -> list[str]:
        return [name for name, _, _ in self._pieces()]

    def whole_bytes(self) -> int:
        """Over all ranks."""
        tensors = [*self._weights.values(), *(home.tensor for home in self.optimizers.homes.values())]
        return sum(t.numel() * t.itemsize for t in tensors) + sum(8 * t.numel() for t in self._shared)

    def expected_bytes(self) -> int:
        """On this rank, once the optimizers have their state."""
        size = sum(tensor.nbytes for tensor in self.tensors())
        if not self.optimizers.homes:  # Most optimizers will make two moments.
            size += sum(2 * local(p).nbytes for p in self._parameters.values() if p.requires_grad)
        return size

    def fits_a_backup(self, device: torch.device, ranks: int) -> bool:
        """Whether the host has ample room for a copy, even if all its trainers make one at once."""
        # On the CPU the host also holds the state itself, and perhaps other replicas'.
        copies = 8 * ranks if device.type == "cpu" else 4 * torch.cuda.device_count()
        return copies * self.expected_bytes() <= linux.memory_available()

    def shared_weights(self) -> list[Tensor]:
        return [
            self._shared.get(p, [home])[0].data
            for p, home in zip(self._parameters.values(), self._homes, strict=False)
        ]

    def model_tensors(self) -> dict[str, Tensor]:
        """The `state_dict`. In DiLoCo it has the global weights."""
        tensors = {
            name: t for name, t in self._model.state_dict(keep_vars=True).items() if isinstance(t, Tensor)
        }
        for name, parameter in self._model.named_parameters(remove_duplicate=False):
            # Activation checkpointing's wrapper is in a parameter's name, and not in its key.
            tensors[name.replace("_checkpoint_wrapped_module.", "")] = parameter
        return {
            name: shaped_like(t, self._shared[t][0]) if t in self._shared else t
            for name, t in tensors.items()
            if t not in self._immutable
        }

    def stored_tensors(self, ranked: bool = True) -> dict[str, Tensor]:
        """What a checkpoint holds besides the snapshot, under names that do not depend on the sharding.

        With `ranked`, a tensor that only one rank can use has that rank in its name, and a quantised weight
        is stored as its parts. The first format did neither.
        """
        committed = {}
        tensors = {}
        for buffer in self.buffers.all:
            if buffer.live() is not None:
                live: Any = buffer.module._buffers[buffer.key]
                committed[live] = shaped_like(live, buffer.committed)
                if not buffer.persistent:
                    tensors[_BUFFER + buffer.name] = committed[live]
        tensors |= {f"model/{name}": committed.get(t, t) for name, t in self.model_tensors().items()}
        for name, weight in self._weights.items():
            if weight in self._shared:
                tensors[f"outer/{name}"] = shaped_like(weight, self._shared[weight][1])
            elif name not in self._parameters:
                tensors[f"state/{name}"] = weight
        for name in [name for name, tensor in tensors.items() if ranked and _is_quantised(tensor)]:
            tensors |= _stored_parts(name, weight := tensors.pop(name), weight)
        any_sharded = next((p for p in self._parameters.values() if is_sharded(p)), None)
        for path, home in self.optimizers.homes.items():
            name = "/".join(map(str, path))
            if type(local(home.tensor)) in PLAIN and is_sharded(home.tensor):
                tensors[name] = home.tensor
                continue
            owner = any_sharded if home.parameter is None else home.parameter
            tensors |= _stored_parts(name, home.tensor, owner if ranked else None)
        return {name: tensor.detach() for name, tensor in tensors.items()}

    def description(self) -> str:
        weights = [(name, describe(weight)) for name, weight in self._weights.items()]
        buffers = [(buffer.name, describe(buffer.committed)) for buffer in self.buffers.all]
        optimizers = [(name, type(each).__name__) for name, each in self.optimizers.all.items()]
        checksums = self._immutable.checksums.items()
        return repr((weights, self._first_trained, buffers, optimizers, list(self._others), *checksums))

    @torch.no_grad()
    def _return_weights_home(self) -> None:
        """After `parameter.data = ...`."""
        if [address_of(weight) for weight in self._weights.values()] == self._addresses:
            return
        for (name, weight), home, address in zip(
            self._weights.items(), self._homes, self._addresses, strict=True
        ):
            if address_of(weight) == address:
                continue
            if is_sharded(weight) or (weight.shape, weight.dtype, weight.device) != (
                home.shape,
                home.dtype,
                home.device,
            ):
                refuse(
                    f"{name} was replaced by a tensor of another shape, type, device or sharding. Make that "
                    "change before the job, or begin a new job after it."
                )
            weight.data = home.copy_(weight)

    def return_home(self) -> None:
        """After an update that no snapshot follows."""
        self._return_weights_home()
        self.optimizers.return_home()

    def settle(self) -> dict[str, Any]:
        """After an update: puts all that it has made where peers find it."""
        self._return_weights_home()
        self.buffers.commit()
        saved, changed = self.optimizers.capture()
        if changed:
            self.on_change(False)
        return saved

    def snapshot(self) -> bytes:
        """It settles the state first."""
        saved = {
            "optimizers": self.settle(),
            "others": {name: _state_of(o) for name, o in self._others.items()},
        }
        # Only what the run has changed, so that the script may freeze other parameters for a resume.
        saved["trained"] = {
            name: not first
            for (name, parameter), first in zip(self._parameters.items(), self._first_trained, strict=True)
            if parameter.requires_grad != first
        }
        saved["training"] = {name: not first for name, each, first in self._modules if each.training != first}
        if self._immutable.checksums:
            saved["immutable"] = self._immutable.checksums
        return snapshot.encode(saved | {"given": self._tuning and self._tuning.given})

    @torch.no_grad()
    def load(self, data: bytes) -> None:
        """The tensors that are read in place keep their values, or are new."""
        saved: dict[str, Any] = snapshot.decode(data)
        self._return_weights_home()
        for name, other in self._others.items():
            _load_into(other, saved["others"][name])
        for (name, parameter), first in zip(self._parameters.items(), self._first_trained, strict=True):
            parameter.requires_grad = saved["trained"].get(name, first)
        for name, module, first in self._modules:
            module.training = saved["training"].get(name, first)
        changed, blank = self.optimizers.load(saved["optimizers"])
        if changed:
            self.on_change(blank)

    def mark(self) -> bytes:
        """Notes what micro-batches may change."""
        self.buffers.mark()
        others = self._changed_in_steps
        return snapshot.encode({name: _state_of(other) for name, other in others.items()}) if others else b""

    def return_to(self, mark: bytes) -> None:
        self.buffers.return_to_mark()
        for name, saved in snapshot.decode(mark).items() if mark else ():
            _load_into(self._others[name], saved)

    def note_settings(self) -> None:
        """Before the first step, and before anything is loaded."""
        self._tuning = self._tuning or Tuning(self.optimizers.all, self._others)

    def restore(self, path: str, on_progress: Callable[[], None] = lambda: None) -> list[dict[str, Any]]:
        """Loads a checkpoint, and returns events about settings that the script has changed since."""
        from viceroy.storage import checkpoint_files

        data = checkpoint_files.read_snapshot(path)
        saved = snapshot.decode(data)
        first_format = isinstance(saved, tuple)
        on_change, self.on_change = self.on_change, lambda blank: None
        try:
            if first_format:
                format1.load(saved, self._model, self.optimizers.all, self._others, not self.outer)
                self.settle()
            elif lacking := {*self._others, *self.optimizers.all} - {
                *saved["others"],
                *saved["optimizers"]["state"],
            }:
                raise ValueError(f"it has no state for {', '.join(sorted(lacking))}")
            else:
                self._immutable.check(saved.get("immutable", {}))
                self.load(data)
        except (KeyError, ValueError) as error:
            refuse(f"{path} does not fit this job: {error}")
        finally:
            self.on_change = on_change
        shapes = checkpoint_files.shapes(path)
        tensors = {
            name: tensor
            for name, tensor in self.stored_tensors(ranked=not first_format).items()
            # The first format has all other state in its snapshot.
            if name.startswith(("model/", "outer/", "optimizer/") if first_format else "")
            and (not name.startswith(_BUFFER) or shapes.get(name) == tensor.shape)
        }
        checkpoint_files.load(path, tensors, on_progress)
        self.buffers.restore()
        on_change(False)
        return self._tuning.reconcile(None if first_format else saved["given"]) if self._tuning else []
