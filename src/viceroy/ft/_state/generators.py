"""The states of random number generators, as plain data."""

import random
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

States = dict[str, Any]


def defaults() -> dict[str, Any]:
    """Those of torch, NumPy and Python. The last two are modules, which have a generator's methods."""
    found = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    if torch.cuda.is_initialized():
        # A script that never calls `set_device` trains on another GPU than the current one.
        found |= {f"gpu{index}": each for index, each in enumerate(torch.cuda.default_generators)}
        found["gpu"] = found.pop(f"gpu{torch.cuda.current_device()}")
    return found


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def load(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def make(kind: Any, device: torch.device | None, state: Any) -> Any:
    """One of KINDS that can load that state."""
    if kind is torch.Generator:
        return kind(device)
    if kind is random.Random:
        return kind(0)
    bits = getattr(np.random, name := state["bit_generator"])
    if not (isinstance(bits, type) and issubclass(bits, np.random.BitGenerator)):  # A checkpoint names it.
        raise ValueError(f"numpy.random.{name} is not a bit generator")
    return kind(bits(0))


def capture() -> States:
    """Of the default generators."""
    return {name: state_of(each) for name, each in defaults().items()}


def put_back(states: States) -> None:
    """One that `states` lacks was made later, and is left as it is."""
    for name, each in defaults().items():
        if name in states:
            load(each, states[name])
