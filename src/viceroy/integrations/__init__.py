"""Adapters with which a framework's own loop is restored under `viceroy run --nproc-per-node`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    """A library, and the module whose `attach()` is called right after the library has been imported."""

    name: str
    """For messages."""
    module: str
    """The library's module whose import is waited for."""
    distribution: str
    oldest: str | None
    """The range of versions that are tested. Each end is compared on as many parts as it has."""
    newest: str | None
    adapter: str


FRAMEWORKS: tuple[Framework, ...] = tuple(
    Framework(name, module, distribution, oldest, newest, f"{__name__}.{adapter}")
    for name, module, distribution, oldest, newest, adapter in (
        ("Hugging Face's Trainer", "transformers.trainer", "transformers", "5.17", "5.27", "hf_trainer"),
        ("Lightning", "lightning.pytorch", "lightning", "2.5", "2.6", "lightning"),
        ("Lightning", "pytorch_lightning", "pytorch-lightning", "2.5", "2.6", "pytorch_lightning"),
        ("TorchTitan", "torchtitan.trainer", "torchtitan", "0.3", "0.3", "torchtitan"),
        ("Weights & Biases", "wandb", "wandb", None, None, "wandb"),
        ("MLflow", "mlflow", "mlflow", None, None, "mlflow"),
    )
)
