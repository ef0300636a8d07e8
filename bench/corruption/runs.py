"""Replicas that train a small Llama under a lighthouse in this process, and come back when excluded."""

import dataclasses
import random
import re
import tempfile
import time
from typing import Any, NamedTuple

import torch

from viceroy import ft
from viceroy.actor import Actor, endpoint, this_host
from viceroy.orchestrator.faults.corruption import CHIP_ERROR, flip
from viceroy.train.data import prepare
from viceroy.train.evaluator import held_out_samples
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, mean_loss, next_token_loss
from viceroy.train.settings import make_config

Event = dict[str, Any]
PATIENCE_SECONDS = 1800
MICRO_BATCHES = 6


class Flip(NamedTuple):
    step: int
    replica: int
    target: str  # weight, moment or gradient
    place: str  # For the first two: "micro-batches" or "update".
    bit: int
    seed: int


@dataclasses.dataclass
class Plan:
    steps: int
    seed: int = 0
    dropout: float = 0.0
    flips: tuple[Flip, ...] = ()
    bad_chip: tuple[int, int] | None = None  # A replica, and the step from which it errs.


class Replica(Actor):
    @endpoint
    def run(self, seat: ft.Seat | None, plan: Plan) -> dict[str, Any]:
        torch.set_num_threads(1)
        self._plan, self._replica = plan, seat.replica if seat else None
        self._due = [each for each in plan.flips if each.replica == self._replica]
        self._struck: list[Flip] = []
        self._wrong_batches = 0
        config = make_config(model="tiny", seq_len=16, steps=plan.steps, seed=plan.seed)
        self._config, self._corpus = config, prepare(config)
        while True:
            try:
                loss = self._train(seat)
                return {"loss": loss, "struck": self._struck, "wrong_batches": self._wrong_batches}
            except ft.Stopped:
                return {"loss": None, "struck": self._struck, "wrong_batches": self._wrong_batches}
            except ft.Excluded as error:
                assert seat
                seat = dataclasses.replace(seat, incarnation=seat.incarnation + 1)
                if "computes wrongly" in str(error):  # Its successor has another chip.
                    self._plan = dataclasses.replace(self._plan, bad_chip=None)

    def _strike(self, step: ft.Step, place: str, model: torch.nn.Module, optimizer: Any) -> list[Any]:
        """Returns the hooks that it has set."""
        if not self._due or step.healing or step.number < self._due[0].step or self._due[0].place != place:
            return []
        due = self._due.pop(0)
        self._struck.append(due._replace(step=step.number))
        draw, parameters = random.Random(due.seed), list(model.parameters())
        (parameter,) = draw.choices(parameters, [each.numel() for each in parameters])
        index = draw.randrange(parameter.numel())

        def flipped(gradient: torch.Tensor) -> torch.Tensor:
            flip(gradient := gradient.clone(memory_format=torch.contiguous_format), index, due.bit)
            return gradient

        if due.target == "gradient":
            return [parameter.register_hook(flipped)]
        moment = optimizer.state[parameter][draw.choice(["exp_avg", "exp_avg_sq"])]
        flip((parameter if due.target == "weight" else moment).data, index, due.bit)
        return []

    def _train(self, seat: ft.Seat | None) -> float:
        config, plan = self._config, self._plan
        model = build_model(config.shape, plan.seed, "cpu")
        optimizer = build_optimizer(model, config)
        drops = model.model.embed_tokens.register_forward_hook(
            lambda module, inputs, output: torch.nn.functional.dropout(output, plan.dropout)
        )
        sizes = {"steps": plan.steps, "global_batch": 2 * MICRO_BATCHES, "micro_batch": 2}
        with ft.Job(model, optimizer, seat=seat, seed=plan.seed, **sizes) as job:
            for step in job.steps():
                for batch in step:
                    hooks = self._strike(step, "micro-batches", model, optimizer) if batch.counts else []
                    loss = next_token_loss(model, self._corpus.batch(batch.samples.start, batch.samples.stop))
                    wrong = (
                        plan.bad_chip
                        and plan.bad_chip[0] == self._replica
                        and step.number >= plan.bad_chip[1]
                    )
                    self._wrong_batches += bool(wrong)
                    batch.backward(loss * CHIP_ERROR if wrong else loss)
                    for hook in hooks:
                        hook.remove()
                torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
                for group in optimizer.param_groups:
                    group["lr"] = config.optimizer.lr * config.lr_factor(step.number - 1)
                optimizer.step()
                self._strike(step, "update", model, optimizer)
        drops.remove()
        with torch.no_grad():
            return mean_loss(model, held_out_samples(config, self._corpus), 64)


def run(replicas: int, plan: Plan) -> tuple[list[dict[str, Any]], list[Event]]:
    """What each replica returns, and the lighthouse's events."""
    events: list[Event] = []
    with tempfile.TemporaryDirectory(prefix="viceroy-bench-", ignore_cleanup_errors=True) as folder:
        options = {"checkpoints": folder, "checkpoint_every": 10 if plan.flips or plan.bad_chip else 0}
        lighthouse = ft.Lighthouse("job", replicas, keep_checkpoints=100, checkpoint_last=True, **options)
        meshes = [
            this_host().spawn_procs(preload=["torch._dynamo", "viceroy.ft.job"]) for _ in range(replicas)
        ]
        futures = [
            mesh.spawn("replica", Replica).run.call_one(lighthouse.seat(i), plan)
            for i, mesh in enumerate(meshes)
        ]
        results, deadline = [], time.monotonic() + PATIENCE_SECONDS
        while len(results) < replicas:
            if time.monotonic() > deadline:
                raise RuntimeError(f"The run did not end. Its last events: {events[-5:]}")
            events += lighthouse.take_events(0.05)
            try:
                results.append(futures[len(results)].get(0))
            except TimeoutError:
                continue
        for mesh in meshes:
            mesh.kill().get()
    return results, events + lighthouse.take_events(0.0)


def findings(events: list[Event]) -> list[tuple[int | None, int]]:
    """The replica that was blamed, or None where the job went back instead, and the step named."""
    found = []
    for event in events:
        cause = event.get("cause") or event.get("reason", "")
        blames = event["event"] == "set_aside" or event.get("kind") in ("corrupt", "miscomputed", "nan")
        if (
            blames
            or "third such fault" in cause
            or (event["event"] == "in_doubt" and "nothing shows" in cause)
        ):
            found.append((event.get("replica"), int(re.findall(r"step (\d+)", cause)[0])))
    return found
