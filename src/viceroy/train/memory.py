"""Whether a job fits in memory, and what to change if it does not."""

import torch

from viceroy._base import linux
from viceroy.train.config import Config

_GIB = 2**30
_FOR_ACTIVATIONS = 0.25


class TooLarge(Exception):
    """The model's state does not fit in a rank's memory."""


def _capacity(device: torch.device) -> int:
    if device.type != "cpu":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return linux.memory_limit()


def state_bytes(config: Config, solo: bool) -> int:
    """The least that a rank holds at once."""
    exchanged = 8 if config.exact else 2 if config.reduce_dtype == "bf16" else 4
    own = 12 if exchanged == 4 else 16  # Weights, two moments, and the gradient unless it is the result.
    if config.sync == "diloco":  # Also the gradient, the global weights, their momentum and the change.
        own, exchanged = 28, 1 if config.diloco.quantise else exchanged
    copies = 1 if solo else 2  # The result, and the unreduced sum.
    trained, frozen = config.sizes.parameters, 0
    if config.lora:
        trained, frozen = config.architecture.trained, trained * (4 if config.precision == "fp32" else 2)
    return int(((own + copies * exchanged) * trained + frozen) / config.procs_per_replica)


def must_go_solo(config: Config, replica: int, device: torch.device, sharers: int) -> bool:
    """Whether a lone replica needs the room of the copies that let others join. Raises if nothing fits."""
    capacity = _capacity(device)
    alone = config.replicas + config.spares == 1 and replica == 0 and config.sync != "diloco"
    solo = alone and sharers * state_bytes(config, solo=False) > (1 - _FOR_ACTIVATIONS) * capacity
    if (needed := sharers * state_bytes(config, solo)) > capacity:
        cure = "Use fewer --replicas or more hosts" if sharers > config.procs_per_replica else ""
        cure = cure or "Spread a replica over more devices with --procs-per-replica"
        cure += ", train with --lora" * (config.is_fine_tuning and not config.lora)
        raise TooLarge(
            f"The state of {sharers} trainer{'s' * (sharers > 1)} takes {needed / _GIB:,.1f} GiB, and"
            f" {'this host' if device.type == 'cpu' else 'the GPU'} has {capacity / _GIB:,.1f} GiB."
            f" {cure}, or choose a smaller --model."
        )
    return solo


def explain(error: Exception, config: Config) -> str | None:
    """Says what needs the room and what to change, if the error is a lack of memory."""
    if isinstance(error, TooLarge):
        return str(error)
    if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not any(
        sign in str(error).lower() for sign in ("allocate memory", "out of memory", "out_of_memory")
    ):
        return None
    cures = {
        "a smaller --micro-batch": config.micro_batch > config.procs_per_replica,
        "--recompute": not config.recompute,
        "--precision bf16": config.precision == "fp32",
        "a shorter --seq-len": True,
    }
    return (
        f"A trainer ran out of memory. Try {', '.join(cure for cure, fits in cures.items() if fits)},"
        f" or more devices for each replica. It was told: {str(error).partition(chr(10))[0][:200]}"
    )
