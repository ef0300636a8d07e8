"""The process that evaluates a copy of the weights on a CPU, and the actor that owns it."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from viceroy._base import linux
from viceroy.actor import Actor, ActorError, MeshFailure, SupervisionError, endpoint, this_host
from viceroy.rdma import RDMABuffer
from viceroy.runlog.events import Evaluated, EvaluationFailed, EvaluationSkipped, Event, proc_started
from viceroy.train.config import Config
from viceroy.train.data import Corpus, Samples
from viceroy.train.models.choice import make_model
from viceroy.train.models.passes import mean_loss
from viceroy.train.preload import preload_for

HELD_OUT_TOKENS = 16_384
_NICENESS = 10


@dataclass(frozen=True)
class Block:
    """A rank's part of one parameter."""

    name: str
    corner: tuple[int, ...]
    size: torch.Size


@dataclass(frozen=True)
class Copy:
    """A rank's blocks, end to end in fp32."""

    buffer: RDMABuffer
    blocks: list[Block]


def held_out_samples(config: Config, corpus: Corpus) -> Samples:
    """The samples on which every evaluation of the run takes its loss."""
    return corpus.held_out(max(1, HELD_OUT_TOKENS // config.seq_len))


class Evaluator(Actor):
    """Evaluates in a proc of its own, at a low priority."""

    def __init__(self, threads: int, tell: Callable[[Event], None]) -> None:
        tell(proc_started("evaluator"))
        # Where cores or memory run short, the trainers come first.
        os.nice(_NICENESS)
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        torch.set_num_threads(threads)

    @endpoint
    def loss(self, config: Config, corpus: Corpus, copies: list[Copy]) -> float:
        """Reads the ranks' copies into a whole model, and returns its held-out loss."""
        model = make_model(dataclasses.replace(config, precision="fp32", compile=False, recompute=False))
        model.load(torch.device("cpu"), blank=True)
        weights = model.module.state_dict()
        for copy in copies:
            offset = 0
            for block in copy.blocks:
                values = torch.empty(block.size)
                copy.buffer.read_into(values, offset=offset).get()
                offset += values.nbytes
                place = tuple(slice(at, at + n) for at, n in zip(block.corner, block.size, strict=True))
                weights[block.name][place] = values
        return mean_loss(
            model.network.eval(),
            held_out_samples(config, corpus),
            config.micro_batch // config.procs_per_replica,
        )


class EvaluatorOwner(Actor):
    """Shares a trainer's proc but not its thread. Each evaluation gets a new proc, which frees its memory."""

    def __init__(self, config: Config, corpus: Corpus, threads: int, tell: Callable[[Event], None]) -> None:
        self._config, self._corpus, self._threads, self._tell = config, corpus, threads, tell

    @endpoint
    def evaluate(self, copies: list[Copy], step: int, replica: int) -> Event:
        """By the time that it returns, nothing reads the copies."""
        config = self._config
        if (needed := 4 * config.sizes.parameters) > linux.memory_available():
            return EvaluationSkipped(
                f"the host lacks {needed / 2**30:,.1f} GiB of free memory", step, replica
            )
        procs = this_host().spawn_procs(name="evaluator", preload=preload_for(config))
        try:
            evaluator = procs.spawn("evaluator", Evaluator, self._threads, self._tell)
            loss = evaluator.loss.call_one(config, self._corpus, copies).get(config.patience)
        except TimeoutError:
            return EvaluationFailed(f"it took over {config.patience:g} s", step, replica)
        except (ActorError, SupervisionError) as error:
            return EvaluationFailed(str(error), step, replica)
        finally:
            procs.kill().get(config.patience)
        return Evaluated(loss, step, replica)

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # The call has failed too.
