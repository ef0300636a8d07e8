"""The paced workload: the tiny Llama, where a micro-batch takes a fixed time, as on a device of its own.

`viceroy run --replicas` runs this file. TorchFT's trainers share its two helpers.
"""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

STEP_SECONDS = 0.25  # With 4 replicas and 12 micro-batches.


@contextlib.contextmanager
def micro_batch() -> Iterator[None]:
    end = time.monotonic() + STEP_SECONDS / 3
    yield
    time.sleep(max(0, end - time.monotonic()))


def add_ballast(model: torch.nn.Module, fill: bool) -> None:
    """Frozen weights, which a heal must carry. Two cores could not train so many at this pace."""
    make = torch.ones if fill else torch.empty
    tensors = [make(4 << 20) for _ in range(int(os.environ.get("BALLAST_MIB", 0)) // 16)]
    model.ballast = torch.nn.ParameterList(torch.nn.Parameter(t, requires_grad=False) for t in tensors)


def main() -> None:
    from viceroy import ft
    from viceroy.train.data import prepare
    from viceroy.train.model import build_model
    from viceroy.train.models.passes import build_optimizer, next_token_loss
    from viceroy.train.settings import make_config

    config, seat = make_config(), ft.Seat.current()
    corpus = prepare(config)
    initial_holder = seat.incarnation == 0 and seat.replica < int(os.environ["INITIAL_HOLDERS"])
    model = build_model(config.shape, config.seed, "cpu", initialise=initial_holder)
    optimizer = build_optimizer(model, config)
    add_ballast(model, initial_holder)
    Path(os.environ["TRACE"]).write_text(str(time.time()))
    job = ft.Job(
        model,
        optimizer,
        steps=10**6,
        global_batch=config.global_batch,
        micro_batch=config.micro_batch,
        tokens_per_sample=config.seq_len,
        heal_rate=float(os.environ.get("HEAL_RATE", 0)),
        initialised=initial_holder,
    )
    for step in job.steps():
        for batch in step:
            with micro_batch():
                batch.backward(next_token_loss(model, corpus.batch(batch.samples.start, batch.samples.stop)))
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
        optimizer.step()


if __name__ == "__main__":
    main()
