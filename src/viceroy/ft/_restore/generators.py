"""The states of random number generators, as plain data."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

States = dict[str, Any]


def defaults() -> dict[str, Any]:
    """Those of torch, NumPy and Python. The last two are modules, which have a generator's methods."""
    found = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    if torch.cuda.is_initialized():
        found["gpu"] = torch.cuda.default_generators[torch.cuda.current_device()]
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


def capture(others: Mapping[str, Any] | None = None) -> States:
    """Of the default generators, and of those others."""
    return {name: state_of(each) for name, each in {**defaults(), **(others or {})}.items()}


def put_back(states: States, others: Mapping[str, Any] | None = None) -> None:
    """One that `states` lacks was made later, and is left as it is."""
    for name, each in {**defaults(), **(others or {})}.items():
        if name in states:
            load(each, states[name])
