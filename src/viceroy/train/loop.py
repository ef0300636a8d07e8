"""One rank of `viceroy train`: an ordinary loop on the public API of `viceroy.ft`."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch

from viceroy import ft
from viceroy._base.devices import pin_kernels
from viceroy._base.usage import UsageError
from viceroy.orchestrator import process_groups
from viceroy.orchestrator.workload import RankPlacement
from viceroy.train import memory, result
from viceroy.train.config import Config
from viceroy.train.data import Corpus
from viceroy.train.evaluations import Evaluations
from viceroy.train.evaluator import held_out_samples
from viceroy.train.models import fp8, parallel
from viceroy.train.models.choice import make_model
from viceroy.train.models.model import DTYPES, Model
from viceroy.train.models.passes import build_optimizer, next_token_loss
from viceroy.train.weight_files import Contents, Places


def _for_device(config: Config, device: torch.device) -> Config:
    """With the precision that this device will use."""
    if config.precision == "fp8":
        fp8.check_card(device)
    if config.precision != "auto":
        return config
    has_bf16 = device.type != "cpu" and torch.cuda.is_bf16_supported(including_emulation=False)
    return dataclasses.replace(config, precision="bf16" if has_bf16 else "fp32")


class Training:
    """One rank's model, optimizer and job."""

    def __init__(
        self, config: Config, corpus: Corpus, seat: ft.Seat, placement: RankPlacement, gpus: int, hosts: int
    ) -> None:
        self._corpus = corpus
        self._rank = seat.rank
        process_groups.share_cores(math.ceil(config.replicas / hosts) * placement.local_ranks)
        self._device = torch.device("cpu")
        if gpus:
            self._device = torch.device("cuda", placement.gpu(seat.rank, gpus))
            torch.cuda.set_device(self._device)
            process_groups.stay_near(self._device.index)
            process_groups.prepare_nccl(seat, placement, math.ceil(config.replicas / hosts))
        self._config = config = _for_device(config, self._device)
        on_host = max(1, config.replicas // hosts) * placement.local_ranks
        solo = memory.must_go_solo(config, seat.replica, self._device, max(1, on_host // (gpus or 1)))
        self._model = self._build(seat, placement)
        if config.compile:
            self._warm_up(seat)
        self._optimizer = build_optimizer(self._model.module, config)
        self._decays = [group["weight_decay"] for group in self._optimizer.param_groups]
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: config.lr_factor(step)
        )
        diloco = config.diloco.every(config.sync_every) if config.sync == "diloco" else None
        ft.launcher.runs_script = False
        self._job = ft.Job(
            self._model.module,
            self._optimizer,
            seat=seat,
            steps=config.steps,
            global_batch=config.global_batch,
            micro_batch=config.micro_batch,
            tokens_per_sample=config.seq_len,
            state={"schedule": self._schedule},
            seed=config.seed,
            exact=config.exact,
            diloco=diloco,
            reduce_dtype=DTYPES[config.reduce_dtype],
            settings=config,
            initialised=not placement.blank,
            solo=solo,
            immutable=self._model.frozen(),
        )
        self._evaluations = Evaluations(config, corpus, self._job, self._device, placement.tell)
        self.under_way = False

    def _build(self, seat: ft.Seat, placement: RankPlacement) -> Model:
        model = make_model(self._config)
        if seat.ranks > 1:
            process_groups.join_ranks(seat, self._device, placement)
            model.shard(self._device)
        try:
            model.load(self._device, placement.blank)
        except UsageError as error:
            # The controller has read the same files. So the fault is this host's, and the others may go on.
            raise OSError(str(error)) from error
        return model

    def _warm_up(self, seat: ft.Seat) -> None:
        """Compiles before the replica joins, so that no other waits for it."""
        if self._config.exact:
            pin_kernels(self._device)  # As the job will, which would call for other code.
        samples = self._corpus.batch(0, self._config.micro_batch // seat.ranks)
        with self._autocast():
            loss = next_token_loss(self._model.network, samples)
        loss.backward()
        self._model.network.zero_grad()

    def _autocast(self) -> torch.autocast:
        enabled = self._config.precision != "fp32"
        # The cache would hold every weight in bf16 through the forward pass, even with --recompute.
        return torch.autocast(self._device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _tune(self) -> None:
        """A checkpoint brings back the settings of its time, and the user may have changed them since."""
        values, groups = self._config.optimizer, self._optimizer.param_groups
        rate = values.lr * self._config.lr_factor(self._schedule.last_epoch)
        for group, decay in zip(groups, self._decays, strict=True):
            group.update(lr=rate, betas=values.betas, eps=values.eps, weight_decay=decay)

    def train(self) -> None:
        """Runs the steps that remain."""
        parameters = [each for each in self._model.module.parameters() if each.requires_grad]
        for step in self._job.steps():
            for batch in step:
                samples = self._corpus.batch(batch.samples.start, batch.samples.stop)
                with self._autocast():
                    loss = next_token_loss(self._model.network, samples)
                batch.backward(loss, samples.trained)
            parallel.clip(parameters, self._config.optimizer.clip_norm)
            self._tune()
            self._optimizer.step()
            self._schedule.step()
            self.under_way = True
            self._evaluations.after(step)
        self._evaluations.finish()

    # All of the replica's ranks call each of these together, after training.

    def digest(self) -> str:
        """A hash of the trained weights."""
        return result.digest(self._job.weights())

    def contents(self, adapter: bool) -> Contents:
        """What there is to export, of the whole model or of its adapter."""
        return result.contents(self._model, adapter)

    def export(self, adapter: bool, numbers: Sequence[int], places: Places | None) -> dict[str, bytes]:
        """Writes those parts of the contents to their places, or with no `places` returns their bytes."""
        return result.export(self._model, adapter, numbers, places, self._rank)

    def evaluate(self) -> dict[str, Any]:
        """The held-out loss, and a prompt and its continuation as tokens."""
        with self._autocast():
            return result.evaluate(
                self._model, self._config, held_out_samples(self._config, self._corpus), self._rank
            )
