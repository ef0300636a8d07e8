"""Imported by the trainers' fork server under `--lora`, beside `warm`."""

from viceroy._base import gpu_driver

with gpu_driver.left_closed():
    import viceroy.train.models.lora  # noqa: F401
