"""The built-in Llama as a plain module, for programs that have a loop of their own."""

import torch

from viceroy.train.config import Shape
from viceroy.train.models.llama import Llama
from viceroy.train.models.weights import fill, random_rows


def build_model(shape: Shape, seed: int, device: torch.device | str, initialise: bool = True) -> Llama:
    """Unsharded. The same weights for a seed on any device or, for a replica that will heal, zeros."""
    model = Llama(shape)
    fill(model, torch.device(device), random_rows(shape, seed) if initialise else None)
    return model
