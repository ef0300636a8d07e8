"""Lightning under its older name, which is a package of its own with the same code."""

from viceroy.integrations import lightning


def attach() -> None:
    """Protects every later call of `Trainer.fit`."""
    lightning.attach("pytorch_lightning")
