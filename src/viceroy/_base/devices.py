"""The device that a rank trains on: a short test of it, its name, and deterministic kernels."""

import os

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


def pin_kernels(device: torch.device) -> object:
    """Makes torch deterministic. Returns all else that the bits depend on, which the replicas must share."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    if device.type != "cpu":
        return torch.__version__, torch.cuda.get_device_name(device)
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", "1").split(",")[0]))
    return torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
