"""All of one rank's state. The same layout comes back, so it holds this rank's bytes and no global shapes."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from viceroy._base import torch_private
from viceroy._base.tensors import describe, is_dense, is_sharded, local, parts_of
from viceroy.ft._restore import checksums
from viceroy.ft._state import generators
from viceroy.ft._state import snapshot as encoding
from viceroy.ft._state.buffers import Buffers
from viceroy.ft._state.optimizers import Optimizers


def holders_of_state(optimizers: Iterable[Any]) -> list[Any]:
    """Each once, with those inside them, and without wrappers that only show an inner one's groups."""
    found: dict[int, Any] = {}
    for optimizer in optimizers:
        inner = [each for each in vars(optimizer).values() if isinstance(each, Optimizer)]
        if not any(each.param_groups is optimizer.param_groups for each in inner):
            found[id(optimizer)] = optimizer
        found |= {id(each): each for each in holders_of_state(inner)}
    return list(found.values())


def _state_of(other: Any) -> Any:
    if isinstance(other, generators.KINDS):
        return generators.state_of(other)
    return other if isinstance(other, dict | list) else other.state_dict()


def _load_into(other: Any, saved: Any) -> None:
    if isinstance(other, generators.KINDS):
        generators.load(other, saved)
    elif isinstance(other, dict):
        other.clear()
        other.update(saved)
    elif isinstance(other, list):
        other[:] = saved
    else:
        other.load_state_dict(saved)


def _has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


class RankState:
    """Weights and the optimizers' tensors are copied from where they are, and buffers by way of a copy that
    forward passes leave alone. The rest is plain data. Raises ValueError for what it cannot hold."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[Any],
        others: Mapping[str, Any],
        shards: Mapping[str, Tensor],
    ) -> None:
        for name, other in others.items():
            if not isinstance(other, (dict, list, *generators.KINDS)) and not hasattr(other, "state_dict"):
                raise ValueError(f"{name} is no dict, list or generator, and has no state_dict")
        roots = {f"model{index or ''}": model for index, model in enumerate(models)}
        roots |= {name: other for name, other in others.items() if isinstance(other, nn.Module)}
        self.others = {name: other for name, other in others.items() if not isinstance(other, nn.Module)}
        root = nn.Module()
        vars(root)["_modules"].update(roots)  # A ModuleDict would refuse some names.
        self._modules = dict(root.named_modules())
        fsdp = sys.modules.get("torch.distributed.fsdp")
        for module in self._modules.values():
            if fsdp and isinstance(module, fsdp.FSDPModule):
                module.reshard()  # After a forward pass with no backward, it shows its gathered parameters.
        self._weights: dict[str, Tensor] = dict(root.named_parameters())
        if shards:
            gathered = set(map(id, models[0].parameters()))
            self._weights = {k: v for k, v in self._weights.items() if id(v) not in gathered} | dict(shards)
        optimizers = holders_of_state(optimizers)
        loose = {
            f"optimizer{index or ''}.{group}.{place}": parameter
            for index, optimizer in enumerate(optimizers)
            for group, settings in enumerate(optimizer.param_groups)
            for place, parameter in enumerate(settings["params"])
        }
        known = set(map(id, self._weights.values()))
        for name, tensor in loose.items():
            if id(tensor) not in known:
                known.add(id(tensor))
                self._weights[name] = tensor
        parts = dict(itertools.chain(*(parts_of(weight, name) for name, weight in self._weights.items())))
        for name, part in parts.items():
            if part.is_meta or part.layout != torch.strided or not is_dense(part):
                raise ValueError(f"{name} does not lie in one block of memory")
        self._part_names = set(parts)  # A subclass may add a cache to its parts later.
        devices = {part.device for part in parts.values()} - {torch.device("cpu")}
        if len(devices) > 1 or any(device.type != "cuda" for device in devices):
            raise ValueError(f"its model is on {' and '.join(sorted(map(str, devices)))}, and not on one GPU")
        self.device = devices.pop() if devices else torch.device("cpu")
        named = {f"optimizer{index or ''}": each for index, each in enumerate(optimizers)}
        self.optimizers = Optimizers(named, self._weights, self.device, scalars_in_place=True)
        self._buffers = Buffers(root, self.device)
        self._extra = {name: module for name, module in self._modules.items() if _has_extra_state(module)}
        self.loose: list[Tensor] = []
        """The large tensors in the script's own variables."""
        self._parallel = {
            name: m for name, m in self._modules.items() if isinstance(m, DistributedDataParallel)
        }
        self._buckets: dict[str, bytes] = {}
        self._has_waited = False
        self._of_homes: tuple[object, dict[str, Tensor]] = None, {}  # With the `homes` that they are of.
        self.is_plain = not any(map(is_sharded, self._weights.values()))
        self.is_replicated = bool(self._parallel)
        self.description = {name: describe(weight) for name, weight in self._weights.items()}
        self.description |= {buffer.name: describe(buffer.committed) for buffer in self._buffers.all}
        self.description |= {name: type(each).__name__ for name, each in (named | self.others).items()}

    def _in_place(self) -> dict[str, Tensor]:
        parts = (part for name, weight in self._weights.items() for part in parts_of(weight, name))
        found = {name: part for name, part in parts if name in self._part_names}
        if self._of_homes[0] is not (homes := self.optimizers.homes):  # Each snapshot comes here.
            named = (parts_of(home.tensor, "/".join(map(str, path))) for path, home in homes.items())
            self._of_homes = homes, dict(itertools.chain(*named))
        return found | self._of_homes[1]

    def live(self) -> dict[str, Tensor]:
        """The tensors that training itself uses, of which the script may hold views."""
        buffers = {f"buffer/{buffer.name}": buffer.live() for buffer in self._buffers.all}
        return self._in_place() | {name: each for name, each in buffers.items() if each is not None}

    def tensors(self, alike: bool) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """This rank's own, and those that should be the same on all ranks, if their models are `alike`."""
        own = {f"buffer/{buffer.name}": buffer.committed for buffer in self._buffers.all}
        own |= {f"variable/{index}": each for index, each in enumerate(self.loose)}
        rest = self._in_place()
        # The default process group sends them to the other ranks, and NCCL cannot send from the host.
        shared = {name: part for name, part in rest.items() if alike and part.device == self.device}
        return own | {name: part for name, part in rest.items() if name not in shared}, shared

    def changes(self) -> int:
        """Rises whenever torch changes a weight in place."""
        weights = [*self._weights.values(), *(each for each in self.loose if not each.is_inference())]
        return sum(torch_private.version_of(each) for weight in weights for each in (weight, local(weight)))

    def sums(self) -> list[int]:
        """They show a change through `.data`, which `changes` misses. It waits for the GPU."""
        parts = [part for name, part in self._in_place().items() if name in self._part_names]
        return checksums.of([*parts, *self.loose])

    def fingerprint(self) -> int:
        """It differs after a change to the weights by either way."""
        return hash((self.changes(), *self.sums()))

    def expected_bytes(self) -> int:
        """Once the optimizers have their state."""
        size = sum(tensor.nbytes for tensor in self.tensors(False)[0].values())
        if not self.optimizers.homes:  # Most optimizers will make two moments.
            groups = (group for each in self.optimizers.all.values() for group in each.param_groups)
            size += sum(2 * local(p).nbytes for group in groups for p in group["params"] if p.requires_grad)
        return size

    def _reshaped_buffers(self) -> dict[tuple[str, str], Tensor]:
        """Those in the `state_dict` that have got a value or another shape, as an observer's do."""
        if self._buffers.reshaped() is None:
            return {}
        copied = {(buffer.module, buffer.key) for buffer in self._buffers.all if buffer.live() is not None}
        return {
            (name, key): tensor
            for name, module in self._modules.items()
            for key, tensor in module.named_buffers(recurse=False)
            if (module, key) not in copied and torch_private.is_persistent(module, key)
        }

    def settle_buckets(self) -> bool:
        """On all ranks, after a step. Returns whether a restart could add the gradients in the same order.

        DDP arranges its buckets anew after its first backward pass. Among more than two ranks, an element's
        place in its bucket decides in which order the ranks' values are added.
        """
        for name, module in self._parallel.items():
            if name in self._buckets or module.process_group.size() <= 2:
                continue
            if buckets := torch_private.final_buckets(module):
                self._buckets[name] = encoding.encode(buckets)
            elif module.static_graph and not self._has_waited:  # It needs two backward passes for that.
                self._has_waited = True
                return False
        return True

    def capture(self) -> dict[str, Any]:
        """Makes `tensors` current, and returns the rest."""
        self._buffers.commit()
        return {
            "optimizers": self.optimizers.capture()[0],
            "others": {name: _state_of(other) for name, other in self.others.items()},
            "extra": {name: module.get_extra_state() for name, module in self._extra.items()},
            "reshaped": self._reshaped_buffers(),
            "buckets": self._buckets,
            "syncs": {name: each.require_forward_param_sync for name, each in self._parallel.items()},
            "trained": [weight.requires_grad for weight in self._weights.values()],
            "training": [module.training for module in self._modules.values()],
        }

    @torch.no_grad()
    def load(self, saved: dict[str, Any]) -> None:
        """Afterwards `tensors` are those to fill. Those that were there keep their values."""
        for weight, trained in zip(self._weights.values(), saved["trained"], strict=True):
            if weight.requires_grad != trained:
                weight.requires_grad = trained
        for module, training in zip(self._modules.values(), saved["training"], strict=False):
            module.training = training
        for name, parallel in self._parallel.items():
            parallel.require_forward_param_sync = saved["syncs"].get(name, True)
            if name in saved["buckets"] and name not in self._buckets:
                torch_private.set_buckets(parallel, encoding.decode(saved["buckets"][name]))
                self._buckets[name] = saved["buckets"][name]
        for name, module in self._extra.items():
            module.set_extra_state(saved["extra"][name])
        for (name, key), tensor in saved["reshaped"].items():
            setattr(self._modules[name], key, tensor.to(self.device))
        for name, other in self.others.items():
            _load_into(other, saved["others"][name])
        self.optimizers.load(saved["optimizers"])

    def filled(self) -> None:
        """After `tensors` have been filled."""
        self._buffers.restore()
        for module in self._modules.values():
            torch_private.drop_gathered_weights(module)
