"""TorchTitan's trainer, with an `ft.Job` to hand out its work."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torchtitan.trainer
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torchtitan.components.dataloader import BaseDataLoader
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed import utils as collectives

from viceroy import ft
from viceroy._base.tensors import local, sum_over_ranks
from viceroy.titan.overrides import adapt, unrecorded
from viceroy.titan.stream import MicroBatch, Stream


class _NoLoader(BaseDataLoader):
    """Takes the place of the loader that TorchTitan would build, with a fixed share for each rank."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config: Config, **_: object) -> None:
        pass

    def __iter__(self) -> Iterator[MicroBatch]:
        return iter(())

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def _check(config: Any) -> None:
    if "RANK" not in os.environ:
        raise ValueError("TorchTitan needs a launcher: start the script with `viceroy run --replicas N`")
    if hasattr(config, "fault_tolerance"):
        raise ValueError("this config is for TorchFT: use viceroy.titan.torchft.Trainer, or a plain config")
    for kind in ("pipeline", "context", "expert"):
        if getattr(config.parallelism, f"{kind}_parallel_degree") > 1:
            raise ValueError(f"viceroy.titan.Trainer has no {kind} parallelism")
    if config.training.local_batch_size % config.parallelism.tensor_parallel_degree:
        raise ValueError("--training.local_batch_size must be a multiple of the tensor parallel degree")
    if config.training.enable_cpu_offload:
        raise ValueError("viceroy.titan.Trainer cannot offload parameters to the CPU")
    if config.checkpoint.enable and not config.checkpoint.load_only:
        raise ValueError(
            "TorchTitan's checkpoints do not follow the commits: save with `viceroy run --checkpoint-every`, "
            "and add --checkpoint.load_only to load first weights"
        )


class Trainer(torchtitan.trainer.Trainer):
    """TorchTitan's trainer, with its steps and micro-batches assigned by an `ft.Job`.

    `training.global_batch_size` is that of all replicas together, by default a micro-batch for each.
    `samples(first, end)` gives the tokens at those positions, as [end - first, seq_len + 1], in place of the
    config's loader. The other options are those of `ft.Job`, such as `diloco`.
    """

    train = unrecorded(torchtitan.trainer.Trainer.train)

    def __init__(self, config: Any, samples: Callable[[int, int], Any] | None = None, **options: Any) -> None:
        _check(config)
        adapt(config)
        if options.get("exact") or options.get("diloco"):  # A graph's replay would skip their gradient hooks.
            config.training.disable_cuda_graphs = True
        config.dump_folder = os.path.join(
            config.dump_folder, f"replica-{os.environ.get('VICEROY_REPLICA', 0)}"
        )
        loader, config.dataloader = config.dataloader, _NoLoader.Config()
        super().__init__(config)
        config.dataloader = loader

        training, dims = config.training, self.parallel_dims
        self._shares: int = dims.dp_replicate * dims.dp_shard
        self._share: int = dims.get_mesh("batch").get_local_rank() if dims.dp_enabled else 0
        self._micro_batch: int = training.local_batch_size * self._shares
        self._global_batch: int = training.global_batch_size
        if self._global_batch < 0:
            # Spares count, but not replicas that are added later, which must agree with the others.
            self._global_batch = self._micro_batch * int(os.environ.get("NUM_REPLICA_GROUPS", 1))
        self._samples, self._options, self._validates = samples, options, config.validator.enable
        self._stream: Stream | None = None
        if not samples:
            whole = loader.build(
                dp_world_size=1,
                dp_rank=0,
                tokenizer=self.tokenizer,
                seq_len=training.seq_len,
                local_batch_size=self._micro_batch,
            )
            self._stream = Stream(whole, self._global_batch // self._micro_batch)
        self._steps: Iterator[ft.Step] | None = None

    def _join(self) -> Iterator[ft.Step]:
        """Makes the job. This must wait until TorchTitan has loaded any initial weights."""
        if self.step:
            raise ValueError("a job can start from a checkpoint's weights, but not from its step")
        config = self.config
        state = {"schedule": self.lr_schedulers} | ({"data": self._stream} if self._stream else {})
        self._options.setdefault("seed", config.debug.seed or 0)
        self.job = ft.Job(
            self.model_parts[0],
            list(self.optimizers),
            steps=config.training.steps,
            global_batch=self._global_batch,
            micro_batch=self._micro_batch,
            tokens_per_sample=config.training.seq_len,
            graphed=self.fwd_bwd_fn != self._forward_backward_body,
            state=state | self._options.pop("state", {}),
            **self._options,
        )
        return self.job.steps()

    def should_continue_training(self) -> bool:
        """Takes the job's next step, if it has one. The first call makes the job."""
        self._steps = self._steps or self._join()
        for module in self.model_parts[0].modules() if self._validates else ():
            if isinstance(module, FSDPModule):  # With no backward pass, the last layers stay gathered.
                module.reshard()
        if (step := next(self._steps, None)) is None:
            return False
        self._current = step
        self.step: int = step.number - 1  # TorchTitan's loop adds one.
        return True

    def train_step(self, _data: object) -> None:
        """Computes the micro-batches that the job assigns, and applies the committed gradient."""
        step, rates = self._current, self.lr_schedulers.get_metrics()
        if self._stream:
            self._stream.forget_before(self.job.committed_samples() // self._micro_batch)
        losses = [self._compute(batch) for batch in step]
        norm = collectives.clip_grad_norm_(
            list(self.model_parts[0].parameters()), self.config.training.max_norm, foreach=True
        )
        self.optimizers.step()
        self.lr_schedulers.step()
        self.config.validator.enable = self._validates and not step.healing
        if losses and not step.healing and self.metrics_processor.should_log(step.number):
            loss = self._loss(losses)
            self.metrics_processor.log(step.number, loss, loss, norm.item(), extra_metrics=rates)

    def _loss(self, losses: list[Tensor]) -> float:
        """The loss of all replicas. In DiLoCo, this replica's."""
        if not self._options.get("diloco"):
            return float(self.job.commit["loss"])
        ranks = self.job.seat.ranks
        return sum_over_ranks([torch.stack(losses).mean().item()], ranks, self.device)[0] / ranks

    def _own_rows(self, number: int) -> MicroBatch:
        count = self._micro_batch // self._shares
        first = self._share * count
        if self._stream:
            inputs, labels = self._stream[number]
            rows = slice(first, first + count)
            return {k: v[rows] if isinstance(v, Tensor) else v for k, v in inputs.items()}, labels[rows]
        assert self._samples
        first += number * self._micro_batch
        tokens = torch.as_tensor(self._samples(first, first + count)).long()
        length = self.config.training.seq_len
        if tokens.shape != (count, length + 1):
            raise ValueError(f"`samples` gave the shape {list(tokens.shape)}, not {[count, length + 1]}")
        inputs = {"input": tokens[:, :-1].contiguous(), "positions": torch.arange(length).repeat(count, 1)}
        return inputs, tokens[:, 1:].contiguous()

    def _compute(self, batch: ft.Batch) -> Tensor:
        """Returns this rank's mean loss."""
        started = time.perf_counter()
        inputs, labels = self._own_rows(batch.number)
        self.metrics_processor.data_loading_times.append(time.perf_counter() - started)
        self.metrics_processor.ntokens_since_last_log += labels.numel()
        # TorchTitan's ranks add their gradients up, so each divides by the whole micro-batch's usual tokens.
        usual, tokens = labels.numel() * self._shares, int((labels != IGNORE_INDEX).sum())
        loss: Tensor = self.forward_backward_step(
            input_dict={k: v.to(self.device) if isinstance(v, Tensor) else v for k, v in inputs.items()},
            labels=labels.to(self.device),
            global_valid_tokens=torch.tensor(usual, device=self.device),
        )
        loss = local(loss.detach()) * (usual / max(tokens, 1))
        # Ranks that are tensor parallel have the same tokens, and count a part each.
        twins = self.parallel_dims.tp
        batch.report(loss, (tokens + self.job.seat.rank % twins) // twins)
        return loss
