"""A short test of a GPU, before a restarted replica trusts it."""

import torch

_SIZE = 512


def check(device: torch.device) -> None:
    """Raises if the GPU gets a matrix product wrong.

    Its numbers are whole, so every product and sum is exact.
    """
    if device.type == "cpu":
        return
    ramp = torch.arange(_SIZE, dtype=torch.float32) % 7
    matrix = (ramp[:, None] + ramp).to(device)
    expected = _SIZE * ramp[:, None] * ramp + ramp.sum() * (ramp[:, None] + ramp) + ramp.square().sum()
    if not torch.equal((matrix @ matrix).cpu(), expected):
        raise RuntimeError(f"{device} failed its test: a matrix product came out wrong")


def name_of(device: torch.device) -> str:
    """The device's name, by which the host's administrator can find it."""
    if device.type == "cpu":
        return "the CPU"
    properties = torch.cuda.get_device_properties(device)
    return f"GPU {device.index} ({properties.name}, {properties.uuid})"
