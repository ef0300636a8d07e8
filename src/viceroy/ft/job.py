"""The training loop's side of fault tolerance."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from viceroy import _core
from viceroy._base import devices, torch_private
from viceroy._base.tensors import export, is_sharded, stream_of
from viceroy.ft._collective.backend import backend_for
from viceroy.ft._collective.layout import Layout
from viceroy.ft._collective.route import RouteReport
from viceroy.ft._fast_paths import check_fast_paths
from viceroy.ft._state.buffers import Buffers
from viceroy.ft._state.immutable import Immutable
from viceroy.ft._state.outer import Outer
from viceroy.ft._state.saver import Saver, writers_group
from viceroy.ft._state.state import State, Stateful
from viceroy.ft._step import discovery
from viceroy.ft._step.buffer_sync import STATISTICS, is_statistic
from viceroy.ft._step.contents import Catalogue, Contents
from viceroy.ft._step.diloco import Rounds
from viceroy.ft._step.exact import ExactGradients
from viceroy.ft._step.gradients import Gradients, GraphedGradients
from viceroy.ft._step.lockstep import Lockstep
from viceroy.ft._step.loop_checks import LoopChecks
from viceroy.ft._step.restore_points import RestorePoints
from viceroy.ft._step.result import Result
from viceroy.ft._step.scaling import Scaling
from viceroy.ft._step.session import Session
from viceroy.ft._step.work import Step, StepStats, hash_of
from viceroy.ft.checked_steps import CHECK_EVERY
from viceroy.ft.lighthouse import Lighthouse
from viceroy.ft.loader import Feed, Loader
from viceroy.ft.options import DiLoCo
from viceroy.ft.seat import Seat, Stopped, launcher
from viceroy.ft.snapshots import Snapshots

_FOREVER = 1e7  # Seconds.


def _tolerance(parameters: Sequence[Tensor], reduce_dtype: torch.dtype) -> float:
    """Two processes may choose other kernels, whose rounding shows in 16 bits, as under a CPU's autocast."""
    coarse = reduce_dtype.itemsize < 4 or any(p.itemsize < 4 or p.device.type != "cpu" for p in parameters)
    return 0.1 if coarse else 0.03


class Job:
    """One rank's part in a fault-tolerant training job.

    Without a `seat` it takes the one from `viceroy run` or the environment, or else trains alone. `state`
    names further objects to heal, such as a schedule or a GradScaler; optimizers, schedulers and averaged
    models are found without that. `data` gives each micro-batch its `data`.
    `settings` is any value whose `repr` all replicas must agree on.
    Pass `initialised=False` if the weights are blank and must come from peers.
    `reduce` is "nccl" or "gloo" for PyTorch's all-reduce between replicas, and by default the seat's.
    `solo` is for replica 0 of a job that no other will join. It then keeps no copies of the gradient.
    `graphed` lets the loop capture a micro-batch's passes in a CUDA graph, and replay it.
    `immutable` lists frozen parameters that every start loads for itself. No heal, snapshot or checkpoint
    carries them. Their checksum is taken once, and must be that of the other replicas and of a checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        steps: int,
        global_batch: int,
        micro_batch: int,
        data: Loader | None = None,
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
        immutable: Iterable[Tensor] = (),
    ) -> None:
        self._own_lighthouse: Lighthouse | None = None
        given_seat = seat
        self.seat = seat = seat or Seat.current() or self._sit_alone()
        model = torch_private.uncompiled(model)
        ddp = model if isinstance(model, DistributedDataParallel) else None
        self._model = model = ddp.module if ddp else model
        replicated = ddp is not None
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
        start = self._follow_earlier_job(given_seat)
        given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        optimizers, others = discovery.split(model, state or {})
        optimizers = {name: each for name, each in optimizers.items() if all(each is not o for o in given)}
        optimizers = {f"optimizer{index or ''}": each for index, each in enumerate(given)} | {
            f"state/{name}" if name.startswith("optimizer") else name: each
            for name, each in optimizers.items()
        }
        shared = not self._own_lighthouse
        self._checks: LoopChecks | None = None
        if launcher.runs_script:
            search = discovery.Discovery(model, optimizers, others)
            search.adopt() if shared else search.note()
            self._checks = LoopChecks(search, shared)
        self._scaling = scaling = Scaling.among(others.values(), optimizers.values())
        if exact and scaling:
            raise ValueError("an exact job cannot have a GradScaler")

        device = Layout.device_of(parameters)
        kernels = devices.pin_kernels(device) if exact else None
        if seat.incarnation:
            devices.check(device)
        buffers = Buffers(model, device)
        statistics = [each for each in buffers.all if is_statistic(each) and each.key in STATISTICS]
        outer = Outer(diloco, parameters, statistics, reduce_dtype) if diloco else None
        fixed = Immutable(model, immutable, device)
        self._registry = registry = State(model, optimizers, others, buffers, device, outer, fixed)
        dtype = outer.dtype if outer else torch.int64 if exact else reduce_dtype
        catalogue = Catalogue(model, fixed, buffers, syncs_buffers=exact or not solo, small_buffers=graphed)
        contents = outer or Contents(catalogue, [], dtype)
        micro_batches = global_batch // micro_batch
        period = micro_batches * (diloco.period if diloco else 1)
        feed = Feed(data, seat, global_batch, micro_batch, period, seed) if data else None
        if device.type != "cpu":
            torch.cuda.empty_cache()  # The all-reduce takes its buffers from the driver.
        sound = check_fast_paths(seat, device, solo)
        reduce = reduce or seat.reduce
        # NCCL connects in the background, which can invalidate the capture of a graph.
        suits_nccl = sound and not solo and not graphed and not (diloco and diloco.quantise)
        self._backend = backend = backend_for(reduce, seat, device, suits_nccl)
        writers = writers_group(seat)
        snapshots = None
        if launcher.snapshots and not self._own_lighthouse:
            snapshots = Snapshots(
                seat,
                launcher.snapshots,
                device,
                part_bytes=registry.expected_bytes() // (seat.ranks if replicated else 1),
                layout=hash_of(registry.description(), start),
                group=writers,
                on_event=launcher.on_event,
            )
        self._member = member = _core.Member(
            seat,
            start=start,
            steps=start + steps,
            micro_batches=micro_batches,
            micro_batch=micro_batch,
            sync_every=diloco.period if diloco else 0,
            # With no launcher, a loop may draw its data in a way that does not repeat.
            check_every=CHECK_EVERY if shared and not diloco else 0,
            tolerance=0 if exact else _tolerance(parameters, reduce_dtype),
            layout=hash_of(
                registry.description(),
                tokens_per_sample,
                seed,
                diloco,
                reduce,
                reduce_dtype,
                kernels,
                settings,
                feed and feed.settings,
                solo,
                graphed,
            ),
            initialised=initialised,
            like=export(torch.empty(1, dtype=dtype, device=device), "the gradient"),
            buckets=contents.bucket_bytes,
            tail=contents.tail_bytes,
            fragments=contents.layout.buckets_in_fragments() if outer else [],
            pieces=registry.pieces(),
            names=registry.names() if launcher.runs_script else [],
            heal_rate=heal_rate,
            backup=registry.fits_a_backup(device, seat.ranks),
            backend=backend.native if backend else None,
            solo=solo,
            stream=stream_of(device),
        )
        if backend:
            backend.use(member.send_buffer(), member.result())
        stats = StepStats(seat, device, micro_batch, tokens_per_sample, seed, scaling, feed)
        if self._checks:
            stats.after_batch = self._checks.after_batch
        saver = Saver(seat, member, registry, device, writers, snapshots)
        points = RestorePoints(snapshots, member, registry, seat, replicated) if snapshots else None
        self._session = Session(
            seat, member, registry, saver, points, stats, device, start, start + steps, not solo
        )
        self._result = Result(self._session)
        route = RouteReport(seat, backend)
        self._session.on_commit = lambda: route.update(member.route())

        def make_gradients(added: list[list[int]] | None) -> Gradients:
            room = contents if added is None else Contents(catalogue, added, dtype)
            assert isinstance(room, Contents)
            if added is not None:
                if device.type != "cpu":
                    torch.cuda.empty_cache()
                member.resize(added, room.bucket_bytes, room.tail_bytes)
            if backend:
                backend.use(member.send_buffer(), member.result())
            kind = ExactGradients if exact else GraphedGradients if graphed else Gradients
            return kind(room, member, micro_batch / global_batch, ddp)

        self._mode: Lockstep | Rounds = (
            Rounds(self._session, outer, catalogue)
            if outer
            else Lockstep(self._session, make_gradients, micro_batches, global_batch * tokens_per_sample)
        )
        if self._checks:
            self._checks.has_taken = self._mode.has_taken
        self._step: Step | None = None
        self._ended = self._outside = False
        launcher.jobs.append(self)
        if launcher.seat:
            place = {"replica": seat.replica, "rank": seat.rank}
            launcher.on_event({"event": "device", **place, "device": devices.name_of(device)})
        launcher.on_join()

    def _place(self) -> tuple[str, str, int, int]:
        return self.seat.lighthouse, self.seat.job, self.seat.replica, self.seat.rank

    def _follow_earlier_job(self, given_seat: Seat | None) -> int:
        """Closes any that this one takes the place of, and returns its last step."""
        for job in list(launcher.jobs):
            if self._own_lighthouse and job._own_lighthouse and job._model is self._model:
                job.close(failed=True)
            elif job._place() == self._place() and (job._ended or job._outside):
                job.close()
        incarnation, step = launcher.last_steps.get(self._place(), (0, 0))
        # Each seat from the environment has a new incarnation.
        return step if not given_seat or incarnation == given_seat.incarnation else 0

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
        if self._result.step is not None:
            return
        if launcher.runs_script:
            self._registry.note_settings()
        self._outside = False
        self._result.enter_loop()
        steps = self._mode.steps()
        try:
            while True:
                if self._step and not self._step._done:
                    raise RuntimeError(
                        f"step {self._step.number} was left early: iterate over all of its micro-batches"
                    )
                try:
                    self._step = step = next(steps)
                except StopIteration as end:
                    return self._end(end.value)
                if self._scaling:
                    step._batches = self._scaling.guard(step, step._batches)
                if self._checks:
                    self._checks.begin_step()
                yield step
                if self._checks and not step.healing:
                    self._checks.after_update(step)
                if self._own_lighthouse:
                    self._own_lighthouse.take_events(0.0)
                    self._own_lighthouse.logged(self._session.commit["round"])
        except GeneratorExit:
            if self in launcher.jobs and not sys.is_finalizing():
                self._leave_loop()
            raise
        finally:
            self._unhook()

    def _leave_loop(self) -> None:
        self._outside = True
        self._session.end_step()
        assert self._step
        stepped = self._step._done and (self._step.skipped or not self._checks or self._checks.stepped)
        self._mode.leave(stepped)
        self._session.before_change()
        if not self._own_lighthouse:
            self._result.leave_loop(stepped)
        self._session.stats.reseed("end")

    def _unhook(self) -> None:
        self._mode.close()
        if self._checks:
            self._checks.unhook()

    def _end(self, ending: _core.Finished) -> None:
        self._ended = True
        if feed := self._session.stats.feed:
            feed.close()
        try:
            self._result.take(ending)
        except Stopped:
            self.close()
            raise
        self._session.stats.reseed("end")  # So that what the script draws next is the same after a restart.

    @property
    def commit(self) -> Mapping[str, Any]:
        """The last commit that this rank has applied. It is its event, but `step` counts in this job."""
        commit, start = self._session.commit, self._session.start
        return commit | {"step": commit["step"] - start} if commit and start else commit

    def committed_samples(self) -> int:
        """How many samples from the stream's start are committed, so that no micro-batch will hold them."""
        return self._session.committed_samples()

    def weights(self) -> dict[str, Tensor]:
        """The `state_dict` less what is `immutable`, not copied. In DiLoCo it has the global weights."""
        return {name: tensor.detach() for name, tensor in self._registry.model_tensors().items()}

    def shards(self) -> list[Tensor]:
        """This rank's parts of the parameters in `weights`. Unlike that, it may be called from any thread."""
        return self._registry.shared_weights()

    def resign(self) -> None:
        """From any thread: this replica leaves at the next commit, as it does on SIGTERM."""
        self._member.resign()

    def close(self, *, failed: bool = False) -> None:
        """Leaves the job. Until then, even after the last step, peers may heal from this rank."""
        if self not in launcher.jobs:
            return
        whole = failed
        try:
            whole = failed or not self._outside or bool(self._own_lighthouse) or self._result.conclude()
        finally:
            self._close(leave=whole and not failed)
        if not whole:
            raise RuntimeError(
                "This replica left its loop while it was healing, and the others went on, so its script "
                "has had weights that were only partly copied. Leave the loop by step.number or step.loss."
            )

    def _close(self, leave: bool) -> None:
        launcher.jobs.remove(self)
        self._member.close(leave=leave)
        if self._session.points:
            self._session.points.close()
        self._session.saver.close()
        self._unhook()
        if feed := self._session.stats.feed:
            feed.close()
        if self._backend:
            self._backend.join()
        if leave and self._result.step is not None and not self._own_lighthouse:
            launcher.last_steps[self._place()] = self.seat.incarnation, self._result.step
        optimizers = self._registry.optimizers.all.values()
        discovery.earlier_optimizers.update(each for each in optimizers if isinstance(each, Optimizer))

    def __enter__(self) -> Job:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        exits = isinstance(error, SystemExit) and not error.code
        self.close(failed=error is not None and not exits)


@atexit.register
def _close_all() -> None:
    for job in () if launcher.seat else list(launcher.jobs):  # A supervisor keeps them for late replicas.
        job._close(
            leave=job._ended or not hasattr(sys, "last_value")
        )  # It is too late to start a checkpoint.
