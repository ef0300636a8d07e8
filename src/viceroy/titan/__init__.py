"""TorchTitan 0.3, unchanged, as the engine of `viceroy run --replicas`. All that it needs overridden is here.

Import this before anything of TorchTitan's, and name it in `--preload`.
"""

from viceroy._base import gpu_driver
from viceroy.titan import overrides

with gpu_driver.left_closed():
    overrides.import_torchtitan()

    from viceroy.titan.configs import parse, sample_data
    from viceroy.titan.trainer import Trainer
    from viceroy.titan.weights import digest

__all__ = ["Trainer", "digest", "parse", "sample_data"]
