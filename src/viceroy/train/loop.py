"""One rank of `viceroy train`: an ordinary loop on the public API of `viceroy.ft`."""

import hashlib
import math
from typing import Any

import torch
from safetensors.torch import save, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from viceroy import ft
from viceroy._base.devices import pin_kernels
from viceroy.orchestrator import process_groups
from viceroy.orchestrator.workload import RankPlacement
from viceroy.runlog.folder import model_path, write_model
from viceroy.train import hub, memory, parallel
from viceroy.train.config import Config
from viceroy.train.data import Corpus
from viceroy.train.evaluations import Evaluations
from viceroy.train.evaluator import held_out_samples
from viceroy.train.model import Llama, build_optimizer, generate, mean_loss, next_token_loss
from viceroy.train.weights import fill, random_rows, stored_rows

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
SAMPLE_BYTES = 160
PROMPT_TOKENS = 24


class Training:
    """One rank's model, optimizer and job."""

    def __init__(
        self, config: Config, corpus: Corpus, seat: ft.Seat, placement: RankPlacement, gpus: int, hosts: int
    ) -> None:
        self._config = config
        self._corpus = corpus
        self._rank = seat.rank
        process_groups.share_cores(math.ceil(config.replicas / hosts) * placement.local_ranks)
        self._device = torch.device("cpu")
        if gpus:
            self._device = torch.device("cuda", placement.gpu(seat.rank, gpus))
            torch.cuda.set_device(self._device)
            process_groups.stay_near(self._device.index)
            process_groups.prepare_nccl(seat, placement, math.ceil(config.replicas / hosts))
        on_host = max(1, config.replicas // hosts) * placement.local_ranks
        solo = memory.must_go_solo(config, seat.replica, self._device, max(1, on_host // (gpus or 1)))
        self._model = self._build(seat, placement)
        if config.compile:
            self._warm_up(seat)
        self._optimizer = build_optimizer(self._model, config)
        self._decays = [group["weight_decay"] for group in self._optimizer.param_groups]
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: config.lr_factor(step)
        )
        diloco = config.diloco.every(config.sync_every) if config.sync == "diloco" else None
        ft.launcher.runs_script = False
        self._job = ft.Job(
            self._model,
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
        )
        self._evaluations = Evaluations(config, corpus, self._job, self._device, placement.tell)
        self._weights: dict[str, Tensor] = {}
        self.under_way = False

    def _build(self, seat: ft.Seat, placement: RankPlacement) -> Llama:
        config = self._config
        model = Llama(config.shape, config.recompute)
        if config.compile:
            model.compile_parts()
        if seat.ranks > 1:
            process_groups.join_ranks(seat, self._device, placement)
            parallel.shard(model, self._device, config.tensor_parallel)
        if placement.blank:
            fill(model, self._device, None)
        elif config.pretrained:
            fill(model, self._device, stored_rows(hub.weight_files(config.model, config.shape)))
        else:
            fill(model, self._device, random_rows(config.shape, config.seed))
        return model

    def _warm_up(self, seat: ft.Seat) -> None:
        """Compiles before the replica joins, so that no other waits for it."""
        shape = self._config.micro_batch // seat.ranks, self._config.seq_len + 1
        if self._config.exact:
            pin_kernels(self._device)  # As the job will, which would call for other code.
        with self._autocast():
            loss = next_token_loss(self._model, torch.zeros(shape, dtype=torch.int64))
        loss.backward()
        self._model.zero_grad()

    def _autocast(self) -> torch.autocast:
        enabled = self._config.precision == "bf16"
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
        parameters = list(self._model.parameters())
        for step in self._job.steps():
            for batch in step:
                samples = self._corpus.samples(batch.samples.start, batch.samples.stop)
                with self._autocast():
                    loss = next_token_loss(self._model, samples)
                batch.backward(loss)
            parallel.clip(parameters, self._config.optimizer.clip_norm)
            self._tune()
            self._optimizer.step()
            self._schedule.step()
            self.under_way = True
            self._evaluations.after(step)
        self._evaluations.finish()

    def digest(self) -> str:
        """A hash of the whole weights, whatever their sharding. All ranks must call it; rank 0 keeps them."""
        digest = hashlib.sha256()
        for name, weight in self._model.state_dict().items():
            whole = weight.full_tensor().cpu() if isinstance(weight, DTensor) else weight
            digest.update(name.encode())
            digest.update(whole.cpu().contiguous().numpy().data)
            if self._rank == 0:
                self._weights[name] = whole
        return digest.hexdigest()

    def save(self) -> None:
        """On rank 0, after `digest`: writes the final weights into the run's folder."""
        write_model(
            model_path(self._config.out),
            lambda temporary: save_file(self._weights, temporary, {"format": "pt"}),
        )

    def weights_file(self) -> bytes:
        """On rank 0, after `digest`: the final weights, as the bytes of a safetensors file."""
        return save(self._weights, {"format": "pt"})

    @torch.no_grad()
    def evaluate(self) -> dict[str, Any]:
        """On rank 0, after `digest`: the held-out loss, and a prompt and its continuation as tokens."""
        config = self._config
        model = Llama(config.shape)
        model.load_state_dict(
            {name: each.to(self._device) for name, each in self._weights.items()}, assign=True
        )
        held_out = held_out_samples(config, self._corpus)
        prompt = held_out[0, :PROMPT_TOKENS].tolist()
        # Bytes leave most of a large preset's vocabulary unused.
        vocabulary = 256 if config.tokenizer == "bytes" and held_out.max() < 256 else config.shape.vocab_size
        with self._autocast():
            loss = mean_loss(model, held_out, config.micro_batch // config.procs_per_replica)
            count = SAMPLE_BYTES if vocabulary == 256 else SAMPLE_BYTES // 4
            sample = generate(model, prompt, count, config.seq_len, config.seed, vocabulary)
        return {"loss": loss, "prompt": prompt, "sample": sample}
