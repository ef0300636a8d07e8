"""The time that the checks add to a step. They cannot be switched off, so their passes are timed apart."""

import statistics
import time
from collections.abc import Callable

import torch

from viceroy import ft
from viceroy._base.tensors import stream_of
from viceroy.ft.checked_steps import CHECK_EVERY
from viceroy.train.config import Config
from viceroy.train.data import Samples
from viceroy.train.model import build_model
from viceroy.train.models.passes import build_optimizer, next_token_loss

_WARM_UP, _STEPS = 2, 5


def share_of_a_step(config: Config, device: torch.device) -> tuple[float, float]:
    """The seconds of the checks, and of the rest of one replica's step."""

    def seconds(function: Callable[[], object]) -> float:
        began = time.perf_counter()
        function()
        return time.perf_counter() - began

    model = build_model(config.shape, 0, device)
    optimizer, lighthouse = build_optimizer(model, config), ft.Lighthouse("job", 1)
    tokens = torch.randint(config.shape.vocab_size, (config.micro_batch, config.seq_len + 1))
    sizes = {"global_batch": config.global_batch, "micro_batch": config.micro_batch}
    starts, passes = [], []
    with ft.Job(model, optimizer, seat=lighthouse.seat(0), steps=_WARM_UP + _STEPS + 1, **sizes) as job:
        for step in job.steps():
            starts.append(time.perf_counter())
            member, stream = job._member, stream_of(device)
            for batch in step:
                with torch.autocast(device.type, torch.bfloat16, device.type != "cpu", cache_enabled=False):
                    loss = next_token_loss(model, Samples.of_tokens(tokens.roll(batch.number)))
                batch.backward(loss)
            # The state's digests after the update and before the vote; a sketch of the sum and of the result.
            passes.append(seconds(lambda: (member.digests(stream), member.fingerprint(0, stream))))  # noqa: B023
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    once = statistics.median(passes[_WARM_UP:])
    rest = (
        statistics.median(b - a for a, b in zip(starts[_WARM_UP:], starts[_WARM_UP + 1 :], strict=False))
        - 3 * once
    )
    return 2 * once + rest / CHECK_EVERY, rest
