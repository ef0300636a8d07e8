"""Teaches a language model to sort four digits, by GRPO. Kill any process that it names, and it goes on.

    generators --> scorer --> replay buffer --> learners
        ^                                          |
        +-------------- weights, by RDMA ----------+--> evaluator

docs/reinforcement-learning.md explains it.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import random
import statistics
import sys
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from viceroy import actor, ft
from viceroy.actor import Actor, Channel, Port, concurrent_endpoint, current_rank, endpoint
from viceroy.rdma import RDMABuffer, RDMAError
from viceroy.train.config import Shape
from viceroy.train.model import build_model

A = TypeVar("A")
T = TypeVar("T")

LENGTH = 4  # Digits in a problem, and in an answer.
GROUP = 8  # Answers to each problem.
CLIP = 0.2  # An answer stops counting once its odds have moved by this much since it was drawn.
ENTROPY_BONUS = 0.05
MOST_LAG = 4  # Answers from weights that are more steps old are thrown away.
TRIES = 5  # Restarts in a row of one process, with no result between them.
PATIENCE = 600.0  # Seconds without a step.


def split_problems() -> tuple[list[str], list[str]]:
    """Those that are held out, and those to train on."""
    problems = [f"{number:0{LENGTH}}" for number in range(10**LENGTH)]
    random.Random(0).shuffle(problems)
    return problems[:200], problems[200:]


def reward(problem: str, answer: list[int]) -> float:
    """The share of digits that are in the right place."""
    return statistics.fmean(int(right) == given for right, given in zip(sorted(problem), answer, strict=True))


@dataclass(frozen=True)
class Weights:
    """A handle to a copy that never changes. So a read gives all of one version, or fails."""

    version: int  # The steps that they have taken.
    buffer: RDMABuffer


class Policy:
    """A causal language model that may answer only in digits."""

    def __init__(self, name: str) -> None:
        self.version = 0
        self.published: deque[Weights] = deque()
        self.model: nn.Module
        self._encode: Callable[[str], list[int]]
        if name == "tiny":
            self.model = build_model(Shape(dim=64, layers=2, heads=4, kv_heads=4, hidden_dim=128), 0, "cpu")
            self._encode, self._digits = lambda text: list(text.encode()), list(b"0123456789")
        else:
            from transformers import AutoModelForCausalLM, AutoTokenizer

            tokenizer: Any = AutoTokenizer.from_pretrained(name)
            self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            self._encode, self._digits = tokenizer.encode, tokenizer.convert_tokens_to_ids([*"0123456789"])
            if len(set(self._digits)) < 10:
                raise ValueError(f"{name} does not have a token for each digit")

    def log_odds(self, problems: Sequence[str], begun: Tensor) -> Tensor:
        """Of each digit, after the prompt and after each digit of `begun`: [problems, digits + 1, 10]."""
        rows = [
            torch.tensor(self._encode(f"Sort {problem}: ") + [self._digits[digit] for digit in digits])
            for problem, digits in zip(problems, begun.tolist(), strict=True)
        ]
        output = self.model(nn.utils.rnn.pad_sequence(rows, batch_first=True))
        logits: Tensor = getattr(output, "logits", output)[..., self._digits]
        places = torch.tensor([range(len(row) - begun.shape[1] - 1, len(row)) for row in rows])
        return logits.take_along_dim(places[..., None], 1).log_softmax(-1)

    @torch.no_grad()
    def answer(self, problems: Sequence[str], greedy: bool = False) -> tuple[Tensor, Tensor]:
        """The digits, and the logarithm of the odds that each had."""
        digits, odds = torch.empty(len(problems), 0, dtype=torch.long), torch.empty(len(problems), 0)
        for _ in range(LENGTH):
            choices = self.log_odds(problems, digits)[:, -1]
            digit = choices.argmax(-1, keepdim=True) if greedy else choices.exp().multinomial(1)
            digits, odds = torch.cat([digits, digit], 1), torch.cat([odds, choices.gather(1, digit)], 1)
        return digits, odds

    @torch.no_grad()
    def publish(self, version: int) -> Weights:
        if len(self.published) == 2:  # The one before the newest stays, for those who are reading it.
            self.published.popleft().buffer.drop()
        self.published.append(Weights(version, RDMABuffer(parameters_to_vector(self.model.parameters()))))
        return self.published[-1]

    def catch_up(self, offers: Sequence[Weights]) -> None:
        """Takes the newest that can be read. The model is not touched until the last byte has come."""
        for weights in sorted(offers, key=lambda weights: -weights.version):
            if weights.version > self.version:
                values = torch.empty(weights.buffer.size() // 4)
                with contextlib.suppress(RDMAError, TimeoutError):  # Dropped, or its learner is gone.
                    weights.buffer.read_into(values, timeout=10).get()
                    vector_to_parameters(values, self.model.parameters())
                    self.version = weights.version


@dataclass(frozen=True)
class Group:
    """Several answers to one problem."""

    problem: str
    digits: Tensor  # [GROUP, LENGTH], like the next.
    log_odds: Tensor
    version: int
    generator: int
    rewards: tuple[float, ...] = ()


class Worker(Actor):
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.rank = options, current_rank().rank
        torch.set_num_threads(options.threads)
        print(f"{type(self).__name__.lower()} {self.rank} has pid {os.getpid()}", flush=True)


class Generator(Worker):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.policy = Policy(options.model)
        _, self.problems = split_problems()

    @endpoint
    def generate(self, offers: list[Weights]) -> list[Group]:
        self.policy.catch_up(offers)
        problems = random.sample(self.problems, max(1, self.options.problems // self.options.generators))
        digits, odds = self.policy.answer([problem for problem in problems for _ in range(GROUP)])
        groups = zip(problems, digits.split(GROUP), odds.split(GROUP), strict=True)
        return [Group(name, d.clone(), o.clone(), self.policy.version, self.rank) for name, d, o in groups]


class Scorer(Worker):
    @endpoint
    def score(self, groups: list[Group]) -> list[Group]:
        return [replace(g, rewards=tuple(reward(g.problem, a) for a in g.digits.tolist())) for g in groups]


class ReplayBuffer(Actor):
    """Deals a whole step's groups to every learner, so that a survivor can take over a dead one's share."""

    def __init__(self, size: int, report_every: int) -> None:
        self.size, self.report_every, self.step = size, report_every, 0
        self.waiting: list[Group] = []
        self.dealt: list[Group] = []
        self.rewards: list[float] = []  # Each step's mean, and who has generated, since the last report.
        self.generators: set[int] = set()
        self.changed = asyncio.Condition()

    @concurrent_endpoint
    async def put(self, groups: list[Group]) -> None:
        """Returns when more are needed, so that generators do not run ahead of the learners."""
        async with self.changed:
            self.waiting += self.fresh(groups)
            self.changed.notify_all()
            await self.changed.wait_for(lambda: len(self.waiting) < self.size)

    @concurrent_endpoint
    async def take(self, step: int) -> list[Group]:
        """A learner that asks for an old step has been left out of it, and its work will not count."""
        async with self.changed:
            await self.changed.wait_for(lambda: step <= self.step or len(self.waiting) >= self.size)
            if step > self.step:
                self.step, self.dealt = step, self.waiting[: self.size]
                self.waiting = self.fresh(self.waiting[self.size :])
                self.changed.notify_all()
                self.report()
            return self.dealt

    def fresh(self, groups: list[Group]) -> list[Group]:
        return [group for group in groups if self.step - group.version <= MOST_LAG]

    def report(self) -> None:
        self.rewards.append(statistics.fmean(each for group in self.dealt for each in group.rewards))
        self.generators |= {group.generator for group in self.dealt}
        if self.step % self.report_every == 0:
            mean, generators = statistics.fmean(self.rewards), sorted(self.generators)
            print(f"step {self.step}: reward {mean:.3f}, generators {generators}", flush=True)
            self.rewards, self.generators = [], set()


def grpo_loss(policy: Policy, groups: list[Group]) -> Tensor:
    """An answer's advantage is how far it beats the others in its group, so there is no critic."""
    rewards = torch.tensor([group.rewards for group in groups])
    spread, mean = torch.std_mean(rewards, 1, keepdim=True)
    advantages = ((rewards - mean) / (spread + 1e-4)).view(-1, 1)
    digits = torch.cat([group.digits for group in groups])
    choices = policy.log_odds([group.problem for group in groups for _ in range(GROUP)], digits[:, :-1])
    ratios = (choices.gather(2, digits[..., None])[..., 0] - torch.cat([g.log_odds for g in groups])).exp()
    gains = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
    entropy = -(choices.exp() * choices).sum(-1)
    return -(gains + ENTROPY_BONUS * entropy).mean()


class Learner(Worker):
    @endpoint
    def train(self, seat: ft.Seat, buffer: ReplayBuffer, offers: Port[tuple[int, Weights]]) -> None:
        """A replacement gets the weights and the optimizer's state from the other learners."""
        options, policy = self.options, Policy(self.options.model)
        optimizer = torch.optim.AdamW(policy.model.parameters(), options.lr, weight_decay=0, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, options.steps)
        size, share = options.problems, options.problems // options.learners
        job = ft.Job(
            policy.model,
            optimizer,
            seat=seat,
            steps=options.steps,
            global_batch=size,
            micro_batch=share,
            state={"schedule": schedule},
        )
        try:
            for step in job.steps():
                if not step.healing:  # Its weights would be partly copied.
                    if not policy.published:
                        print(f"learner {self.rank} joins at step {step.number}", flush=True)
                    offers.send((self.rank, policy.publish(step.number - 1)))
                for batch in step:
                    groups = buffer.take.call_one(step.number).get(PATIENCE)
                    batch.backward(grpo_loss(policy, [groups[place % size] for place in batch.samples]))
                clip_grad_norm_(policy.model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
        except ft.Stopped:  # It came back after the end.
            return
        except ft.Excluded:  # It was silent for too long, and must start again.
            os._exit(1)
        offers.send((self.rank, policy.publish(options.steps)))


class Evaluator(Worker):
    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self.policy = Policy(options.model)
        self.problems, _ = split_problems()

    @endpoint
    def evaluate(self, offers: list[Weights]) -> int:
        """Returns the version that it has tried."""
        self.policy.catch_up(offers)
        answers, _ = self.policy.answer(self.problems, greedy=True)
        rewards = list(map(reward, self.problems, answers.tolist()))
        scores = f"reward {statistics.fmean(rewards):.3f}, {rewards.count(1) / len(rewards):.1%} all right"
        print(f"held out, after step {self.policy.version}: {scores}", flush=True)
        if self.options.save and self.policy.version == self.options.steps:
            torch.save(self.policy.model.state_dict(), self.options.save)
        return self.policy.version


async def surviving(member: Any, call: Callable[[A], Awaitable[T]], argument: A) -> T:
    """Makes the call again, to a replacement, if that member of a mesh dies."""
    for _ in range(TRIES):
        with contextlib.suppress(actor.SupervisionError):
            return await call(argument)
        await actor.replace(member)
    return await call(argument)


class Controller:
    """Runs a loop for each generator, each learner and the evaluator. Weights never pass through it."""

    def __init__(self, options: argparse.Namespace) -> None:
        def procs(count: int) -> actor.ProcMesh:
            imports = ["torch._dynamo", "viceroy.ft.job", "viceroy.train.models.llama"]
            imports += ["transformers.modeling_utils"] * (options.model != "tiny")
            return actor.this_host().spawn_procs({"ranks": count}, preload=imports)

        self.options = options
        self.generators = procs(options.generators).spawn("generator", Generator, options)
        self.scorer = procs(1).spawn("scorer", Scorer, options)
        self.buffer = actor.this_proc().spawn("buffer", ReplayBuffer, options.problems, options.report_every)
        self.learners = procs(options.learners).spawn("learner", Learner, options)
        self.evaluator = procs(1).spawn("evaluator", Evaluator, options)
        self.lighthouse = ft.Lighthouse("grpo", options.learners)
        self.port, self.receiver = Channel[tuple[int, Weights]].open()
        self.offers: dict[int, Weights] = {}  # Each learner's newest.
        self.tries: Counter[int] = Counter()  # Each learner's, since its last commit.
        self.evaluation_due = asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            loops = [self.collect_offers(), self.follow_commits()]
            loops += [self.generate(rank) for rank in range(self.options.generators)]
            loops += [self.learn(rank) for rank in range(self.options.learners)]
            tasks = [group.create_task(loop) for loop in loops]
            await self.evaluate()
            for task in tasks:
                task.cancel()

    async def generate(self, rank: int) -> None:
        generator = self.generators.slice(ranks=rank)
        while True:
            groups = await surviving(generator, generator.generate.call_one, [*self.offers.values()])
            groups = await surviving(self.scorer, self.scorer.score.call_one, groups)
            await self.buffer.put.call_one(groups)

    async def learn(self, rank: int) -> None:
        learner = self.learners.slice(ranks=rank)
        for incarnation in itertools.count():
            with contextlib.suppress(actor.SupervisionError):
                seat = self.lighthouse.seat(rank, incarnation)
                return await learner.train.call_one(seat, self.buffer, self.port)
            self.lighthouse.declare_dead(rank, incarnation)
            self.tries[rank] += 1
            if self.tries[rank] > TRIES:
                raise RuntimeError(f"learner {rank} keeps failing")
            await actor.replace(learner)

    async def evaluate(self) -> None:
        """Until it has seen the final weights. Those that come while it is busy are passed over."""
        call = self.evaluator.evaluate.call_one
        while await surviving(self.evaluator, call, [*self.offers.values()]) < self.options.steps:
            await self.evaluation_due.wait()
            self.evaluation_due.clear()

    async def collect_offers(self) -> None:
        while True:
            try:
                async with asyncio.timeout(PATIENCE):  # On Python 3.11, `wait_for` can lose a cancellation.
                    rank, weights = await self.receiver.recv()
            except TimeoutError:
                raise RuntimeError(f"there have been no new weights for {PATIENCE:g} s") from None
            new = weights.version > max((each.version for each in self.offers.values()), default=0)
            self.offers[rank] = weights
            if weights.version == self.options.steps or (
                new and weights.version % self.options.report_every == 0
            ):
                self.evaluation_due.set()

    async def follow_commits(self) -> None:
        learners: list[int] = []
        while True:
            for event in await asyncio.to_thread(self.lighthouse.take_events, 0.2):
                if event["event"] == "lost":
                    raise RuntimeError("every learner that held the weights is gone")
                if event["event"] == "commit":
                    self.lighthouse.logged(event["round"])
                    for rank in event["replicas"]:
                        del self.tries[rank]
                    if learners != event["replicas"]:
                        learners = event["replicas"]
                        print(f"from step {event['step']}: learners {learners}", flush=True)


def read_options() -> argparse.Namespace:
    def count(text: str) -> int:
        if not text.isdecimal() or int(text) < 1:
            raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="tiny", help="tiny, or a Hugging Face name or folder")
    parser.add_argument("--steps", type=count, default=400)
    parser.add_argument("--problems", type=count, default=16, help=f"in a step, with {GROUP} answers to each")
    parser.add_argument("--lr", type=float, help="by default 1e-3 for tiny, and else 1e-5")
    parser.add_argument("--generators", type=count, default=2)
    parser.add_argument("--learners", type=count, default=2)
    parser.add_argument("--threads", type=count, default=1, help="of each process")
    parser.add_argument("--report-every", type=count, default=50, metavar="STEPS")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for the final state_dict")
    options = parser.parse_args()
    if options.lr is None:
        options.lr = 1e-3 if options.model == "tiny" else 1e-5
    if not 0 < options.lr <= 1:
        parser.error("--lr must be above 0 and at most 1")
    if options.problems % options.learners or options.problems > 4096:
        parser.error("--problems must be a multiple of --learners, and at most 4096")
    if options.save and (options.save.is_dir() or not os.access(options.save.parent, os.W_OK)):
        parser.error(f"--save cannot write to {options.save}")
    return options


if __name__ == "__main__":
    actor.unhandled_fault_hook = lambda failure: print(f"{failure.mesh_name}: {failure.cause}", flush=True)
    try:
        asyncio.run(Controller(read_options()).run())
    except ExceptionGroup as errors:
        sys.exit(f"grpo: {errors.exceptions[0]}")
    except KeyboardInterrupt:
        sys.exit(130)
