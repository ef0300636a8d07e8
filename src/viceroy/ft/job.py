"""The training loop's side of fault tolerance."""

from __future__ import annotations

import atexit
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from viceroy import _core
from viceroy.ft import block8, devices
from viceroy.ft.courier import courier_for
from viceroy.ft.diloco import Rounds
from viceroy.ft.exact import ExactGradients, pin_kernels
from viceroy.ft.flat import Layout
from viceroy.ft.gradients import Gradients, GraphedGradients
from viceroy.ft.lighthouse import Lighthouse
from viceroy.ft.lockstep import Lockstep
from viceroy.ft.options import DiLoCo
from viceroy.ft.outer import Outer
from viceroy.ft.saver import Saver, writers_group
from viceroy.ft.scaling import Scaling
from viceroy.ft.seat import Seat, Stopped, launcher
from viceroy.ft.session import Session
from viceroy.ft.state import State, Stateful
from viceroy.ft.tensors import export, is_sharded, stream_of
from viceroy.ft.work import Step, Tally, hash_of

AUDIT_EVERY = 64  # Steps.
_FOREVER = 1e7  # Seconds.


class Job:
    """One rank's part in a fault-tolerant training job.

    Without a `seat` it takes the one from `viceroy run` or the environment, or else trains alone. `state`
    names further objects to heal, such as a schedule or a GradScaler. `settings` is any value whose `repr`
    all replicas must agree on. Pass `initialised=False` if the weights are blank and must come from peers.
    `reduce` is "nccl" or "gloo" for PyTorch's all-reduce between replicas, and by default the seat's.
    `solo` is for replica 0 of a job that no other will join. It then keeps no copies of the gradient.
    `graphed` lets the loop capture a micro-batch's passes in a CUDA graph, and replay it.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        steps: int,
        global_batch: int,
        micro_batch: int,
        seat: Seat | None = None,
        tokens_per_sample: int = 1,
        state: Mapping[str, Stateful] | None = None,
        seed: int = 0,
        exact: bool = False,
        diloco: DiLoCo | None = None,
        reduce: str | None = None,
        reduce_dtype: torch.dtype = torch.float32,
        heal_rate: float = 0.0,
        settings: object = None,
        initialised: bool = True,
        solo: bool = False,
        graphed: bool = False,
    ) -> None:
        self._own_lighthouse: Lighthouse | None = None
        self.seat = seat = seat or Seat.current() or self._sit_alone()
        model = getattr(model, "_orig_mod", model)  # What torch.compile has wrapped.
        replicated = isinstance(model, DistributedDataParallel)
        parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        if min(steps, global_batch, micro_batch, tokens_per_sample) < 1 or not heal_rate >= 0:
            raise ValueError("steps, batch sizes, tokens_per_sample and heal_rate must be positive")
        if global_batch % micro_batch or micro_batch % seat.ranks:
            raise ValueError(
                "global_batch must be a multiple of micro_batch, and that of the replica's ranks"
            )
        if reduce_dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"the all-reduce takes float32 or bfloat16, not {reduce_dtype}")
        if not parameters:
            raise ValueError("the model has no parameter to train")
        if not {p for group in optimizer.param_groups for p in group["params"]} <= set(model.parameters()):
            raise ValueError(
                "the optimizer has parameters that are not the model's; make it after any sharding"
            )
        if seat.ranks > 1 and not replicated and not any(map(is_sharded, parameters)):
            raise ValueError("a replica of several ranks needs a model in DistributedDataParallel or FSDP2")
        if exact and (diloco or reduce_dtype != torch.float32):
            raise ValueError("an exact job can have neither diloco nor a reduce_dtype")
        if solo and (seat.replica or diloco):
            raise ValueError("a solo job has only replica 0, and no diloco")
        if graphed and (exact or diloco or replicated):
            raise ValueError("a graphed job cannot be exact, and has no diloco or DistributedDataParallel")
        solo = solo or bool(self._own_lighthouse and not diloco)
        if exact and replicated and seat.ranks > 2:
            raise ValueError(
                "DistributedDataParallel changes its order of summing, so an exact job needs FSDP2"
            )
        if not state and any("initial_lr" in group for group in optimizer.param_groups):
            warnings.warn(
                "the optimizer has a scheduler that is not in the job's `state`, so a restarted replica "
                "will have other learning rates than its peers",
                stacklevel=2,
            )
        self._scaling = scaling = Scaling.among((state or {}).values(), optimizer)
        if exact and scaling:
            raise ValueError("an exact job cannot have a GradScaler")

        quantised = diloco and diloco.quantise
        layout = Layout(parameters, diloco.fragments if diloco else 1, block8.VALUES if quantised else 1)
        device = layout.device
        kernels = pin_kernels(device) if exact else None
        if seat.incarnation:
            devices.check(device)
        outer = Outer(diloco, parameters, layout, reduce_dtype) if diloco else None
        self._registry = registry = State(
            model.module if isinstance(model, DistributedDataParallel) else model,
            optimizer,
            state or {},
            parameters,
            outer,
        )
        dtype = outer.dtype if outer else torch.int64 if exact else reduce_dtype
        if device.type != "cpu":
            torch.cuda.empty_cache()  # The all-reduce takes its buffers from the driver.
        reduce = reduce or seat.reduce
        self._courier = courier_for(reduce, seat, device)
        writers = writers_group(seat)
        self._member = _core.Member(
            seat,
            steps=steps,
            micro_batches=global_batch // micro_batch,
            micro_batch=micro_batch,
            sync_every=diloco.period if diloco else 0,
            audit_every=1 if exact else max(1, AUDIT_EVERY // (diloco.period if diloco else 1)),
            layout=hash_of(
                registry.description(),
                tokens_per_sample,
                seed,
                diloco,
                reduce,
                reduce_dtype,
                kernels,
                settings,
                *["solo"] * solo,
            ),
            initialised=initialised,
            like=export(torch.empty(1, dtype=dtype, device=device), "the gradient"),
            buckets=outer.bucket_bytes if outer else [size * dtype.itemsize for size in layout.bucket_sizes],
            fragments=layout.buckets_in_fragments(),
            pieces=registry.pieces(),
            heal_rate=heal_rate,
            backup=registry.fits_a_backup(device, seat.ranks),
            courier=self._courier.native if self._courier else None,
            solo=solo,
            stream=stream_of(device),
        )
        if self._courier:
            self._courier.start(self._member.sum())
        tally = Tally(seat, device, micro_batch, tokens_per_sample, seed, scaling)
        saver = Saver(seat, self._member, registry, device, writers)
        self._session = Session(seat, self._member, registry, saver, tally, device)
        self._mode: Lockstep | Rounds
        if outer:
            self._mode = Rounds(self._session, outer, parameters, steps)
        else:
            gradients = (ExactGradients if exact else GraphedGradients if graphed else Gradients)(
                parameters,
                layout,
                self._member,
                self._member.result(),
                micro_batch / global_batch,
                not replicated,
            )
            self._mode = Lockstep(self._session, gradients, global_batch * tokens_per_sample)
        self._ended = False
        launcher.jobs.append(self)
        launcher.on_join()

    def _sit_alone(self) -> Seat:
        if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
            raise ValueError(
                "a job of several processes needs `viceroy run --replicas` or VICEROY_LIGHTHOUSE"
            )
        # Nobody could take its place, so no pause is a reason to put it out.
        self._own_lighthouse = Lighthouse("alone", 1, step_timeout=_FOREVER)
        return self._own_lighthouse.seat(0)

    def steps(self) -> Iterator[Step]:
        """The steps that remain. They end with the final weights, or raise `Stopped` or `Excluded`."""
        self._registry.note_settings()
        steps = self._mode.steps()
        while True:
            try:
                step = next(steps)
            except StopIteration as end:
                return self._end(end.value)
            if self._scaling:
                step._batches = self._scaling.guard(step, step._batches)
            yield step
            if not step._done:
                raise RuntimeError(
                    f"step {step.number} was left early: iterate over all of its micro-batches"
                )
            if self._own_lighthouse:
                self._own_lighthouse.take_events(0.0)
                self._own_lighthouse.logged(self._session.commit["round"])

    def _end(self, ending: _core.Finished) -> None:
        self._session.saver.wait()
        self._ended = True
        if not ending.holds_state:
            self.close()
            raise Stopped(ending.released)

    @property
    def commit(self) -> Mapping[str, Any]:
        """The last commit that this rank has applied, with the fields of its event."""
        return self._session.commit

    def committed_samples(self) -> int:
        """How many samples from the stream's start are committed, so that no micro-batch will hold them."""
        return self._session.committed_samples()

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict` that the replicas share, not copied. In DiLoCo it has the global weights."""
        tensors = self._registry.named_tensors()
        return {name.removeprefix("model/"): t for name, t in tensors.items() if name.startswith("model/")}

    def shards(self) -> list[Tensor]:
        """This rank's parts of the parameters in `weights`. Unlike that, it may be called from any thread."""
        return self._registry.shared_weights()

    def resign(self) -> None:
        """From any thread: this replica leaves at the next commit, as it does on SIGTERM."""
        self._member.resign()

    def close(self, *, failed: bool = False) -> None:
        """Leaves the job. Until then, even after the last step, peers may heal from this rank."""
        if self in launcher.jobs:
            launcher.jobs.remove(self)
            self._member.close(leave=not failed)
            self._session.saver.close()
            self._mode.close()
            if self._courier:
                self._courier.join()

    def __enter__(self) -> Job:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(failed=error is not None)


@atexit.register
def _close_all() -> None:
    for job in list(launcher.jobs):
        job.close(failed=not job._ended and hasattr(sys, "last_value"))
