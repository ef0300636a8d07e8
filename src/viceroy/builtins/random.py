"""The random generators of the procs of the active mesh.

Until a proc is seeded, its random operators follow the controller's generator, and so `torch.manual_seed`.
Remote functions and actors always draw from the proc's own.
"""

import torch

from viceroy.tensor import remote


@remote(propagate="inspect")
def set_manual_seed_remote(seed: int, process_idx: int | torch.Tensor = 0) -> None:
    """Seeds each proc with `seed + process_idx`. Pass a rank tensor to make them differ."""
    torch.manual_seed(seed + int(process_idx))


@remote(propagate="inspect")
def seed_remote() -> None:
    """Seeds each proc unpredictably."""
    torch.seed()


random_seed_remote = seed_remote


@remote
def get_rng_state_remote() -> torch.Tensor:
    """The state of each proc's CPU generator."""
    return torch.get_rng_state()


@remote(propagate="inspect")
def set_rng_state_remote(new_state: torch.Tensor) -> None:
    """Gives each proc's CPU generator a state from `get_rng_state_remote`."""
    torch.set_rng_state(new_state)


@remote(propagate="inspect")
def manual_seed_cuda_remote(seed: int) -> None:
    """Seeds the generator of each proc's own GPU."""
    torch.cuda.manual_seed(seed)


@remote(propagate="inspect")
def manual_seed_all_cuda_remote(seed: int) -> None:
    """Seeds the generators of all the GPUs that each proc sees."""
    torch.cuda.manual_seed_all(seed)


@remote
def get_rng_state_all_cuda_remote() -> list[torch.Tensor]:
    """The states of the generators of all the GPUs that each proc sees."""
    return torch.cuda.get_rng_state_all()


@remote(propagate="inspect")
def set_rng_state_all_cuda_remote(states: list[torch.Tensor]) -> None:
    """Gives those generators the states from `get_rng_state_all_cuda_remote`."""
    torch.cuda.set_rng_state_all(states)
