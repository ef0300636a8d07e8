"""The steps that move tensors: between procs, between streams, and to and from actors."""

from __future__ import annotations

import dataclasses
import functools
import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ._calls import conform
from ._executor import Op, Step
from ._failures import Failure, Tainted
from ._meta import Meta, observe

REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "stack")

_SENDS_IN_FLIGHT = 16


def _plain(tensor: torch.Tensor, copy: bool) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return tensor.clone(memory_format=torch.contiguous_format) if copy else tensor.contiguous()


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as bytes, since backends can send only some dtypes."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


@dataclasses.dataclass(kw_only=True, eq=False)
class Reduce(Step):
    """With no output, the result goes into the last input."""

    dims: tuple[str, ...]
    reduction: str
    scatter: bool
    source: Meta

    @functools.cached_property
    def peers(self) -> tuple[int, ...]:
        return self.grid.along(self.dims, self.executor.rank)

    def run(self, op: Op) -> None:
        values, failure = self.executor.values, self.executor.failure_of(self.inputs(op))
        target = None if self.outcome.outputs else op[1 + self.count]
        result = self.reduce(
            self.source.blank(zeroed=True) if failure else values[op[2]], in_place=target == op[2]
        )
        if failure:
            raise Tainted(failure)
        if target is None:
            values[op[3]] = result
        elif result is not values[target]:
            values[target].copy_(result)

    def reduce(self, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        group, size = self.executor.group(self.peers), len(self.peers)
        tensor = _plain(tensor, copy=not (in_place or self.scatter or self.reduction == "stack"))
        if self.reduction == "stack":
            result = tensor.new_empty(tensor.shape if self.scatter else (size, *tensor.shape))
            if tensor.numel() and self.scatter:
                dist.all_to_all_single(_bytes(result), _bytes(tensor), group=group)
            elif tensor.numel():
                dist.all_gather(list(_bytes(result).chunk(size)), _bytes(tensor), group=group)
            return result
        operation = getattr(dist.ReduceOp, "SUM" if self.reduction == "avg" else self.reduction.upper())
        if self.scatter:
            result = tensor.new_empty(tensor.shape[1:])
            dist.reduce_scatter(
                result.view(-1), list(tensor.view(size, result.numel())), operation, group=group
            )
        else:
            dist.all_reduce(result := tensor, operation, group=group)
        return result.div_(size) if self.reduction == "avg" else result


@dataclasses.dataclass(kw_only=True, eq=False)
class Send(Step):
    """`grid` is the source's mesh. Each pair first passes a header: the length of a Failure, or 0."""

    routes: tuple[tuple[int, int], ...]
    agrees: bool

    @functools.cached_property
    def members(self) -> tuple[int, ...]:
        return tuple(sorted({rank for route in self.routes for rank in route}))

    def involves(self, rank: int) -> bool:
        return rank in self.members or (self.agrees and rank in self.grid.ranks)

    def run(self, op: Op) -> None:
        executor, rank = self.executor, self.executor.rank
        failure = executor.failure_of(op[2:3])
        if self.agrees and rank in self.grid.ranks:
            try:
                executor.agree(self.grid, failure)
            except Tainted as tainted:
                failure = tainted.failure
        if rank not in self.members:
            return
        group, payload = executor.group(self.members), None
        # All procs take the routes in one order, since NCCL's send may wait for its receive.
        for source, target in self.routes:
            if source == rank:
                # A send may outlast this op, and a later one may write to the tensor.
                payload = failure or (_plain(executor.values[op[2]], True) if payload is None else payload)
                if target == rank:
                    self.keep(op, failure or _plain(executor.values[op[2]], True))
                else:
                    self.send(payload, target, group)
            elif target == rank:
                self.keep(op, self.receive(source, group))
        executor.finish_sends(keep=_SENDS_IN_FLIGHT)

    def keep(self, op: Op, value: torch.Tensor | Failure) -> None:
        if isinstance(value, Failure):
            self.executor.values.pop(op[3], None)
            self.executor.failures[op[3]] = value
        else:
            self.executor.values[op[3]] = value

    def send(self, payload: torch.Tensor | Failure, target: int, group: dist.ProcessGroup) -> None:
        if isinstance(payload, Failure):
            body = torch.frombuffer(bytearray(pickle.dumps(payload)), dtype=torch.uint8)
            header = torch.tensor([len(body)])
        else:
            header, body = torch.tensor([0]), _bytes(payload)
        for part in (header, body):
            if part.numel():
                self.executor.sends.append((dist.isend(part, target, group), part))

    def receive(self, source: int, group: dist.ProcessGroup) -> torch.Tensor | Failure:
        dist.recv(header := torch.tensor([0]), source, group)
        if length := int(header):
            dist.recv(torch.frombuffer(data := bytearray(length), dtype=torch.uint8), source, group)
            failure: Failure = pickle.loads(data)
            return failure
        meta = self.outcome.outputs[0].meta
        assert meta is not None
        if (tensor := meta.blank()).numel():
            dist.recv(_bytes(tensor), source, group)
        return tensor


def _on_gpu(values: list[Any]) -> list[torch.Tensor]:
    return [v for v in values if isinstance(v, torch.Tensor) and v.is_cuda]


def hand_over(values: list[Any], written: Sequence[Any] = ()) -> tuple[list[Any], Any]:
    """Values for another thread, with the event after which its GPU stream may use them."""
    on_gpu = _on_gpu([*values, *written])
    return values, torch.cuda.current_stream(on_gpu[0].device).record_event() if on_gpu else None


def take_over(received: tuple[list[Any], Any] | Failure | Exception) -> list[Any]:
    if isinstance(received, Failure):
        raise Tainted(received)
    if isinstance(received, Exception):
        raise received
    values, event = received
    if event is not None:
        (stream := torch.cuda.current_stream(event.device)).wait_event(event)
        for tensor in _on_gpu(values):
            tensor.record_stream(stream)
    return values


@dataclasses.dataclass(kw_only=True, eq=False)
class Give(Step):
    """Puts the inputs in the proc's exchange. An op's values are a token, and the ranks that will take it."""

    copies: bool = False
    agrees: bool = False

    def run(self, op: Op) -> None:
        if self.agrees:
            self.executor.agree(self.grid, self.executor.failure_of(self.inputs(op)))
        values = self.executor.read(self.inputs(op))
        if self.executor.rank in op[-1]:
            copied = [v.clone() if self.copies and isinstance(v, torch.Tensor) else v for v in values]
            self.executor.exchange.put(op[-2], hand_over(copied))

    def fail(self, op: Op, error: BaseException) -> None:
        if self.executor.rank in op[-1]:
            self.executor.exchange.put(op[-2], Failure.of(error, self.name, self.executor.rank, op[1]))


@dataclasses.dataclass(kw_only=True, eq=False)
class Take(Step):
    """Waits for what another stream gives. An op's value is the token."""

    def run(self, op: Op) -> None:
        values = take_over(self.executor.exchange.take(op[-1]))
        self.executor.values.update(zip(self.outputs(op), values, strict=False))


@dataclasses.dataclass(kw_only=True, eq=False)
class TakeResult(Step):
    """Waits for the result of an endpoint that was given the inputs. An op's value is the token."""

    def run(self, op: Op) -> None:
        leaves = take_over(self.executor.exchange.take(op[-1]))
        found, made = observe(lambda _: leaves, self.executor.read(self.inputs(op)))
        outputs = conform(self.name, self.outcome, found, made) if self.outcome.outputs else []
        self.executor.values.update(zip(self.outputs(op), outputs, strict=True))
