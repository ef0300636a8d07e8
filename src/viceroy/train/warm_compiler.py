"""Imported by the trainers' fork server under `--compile`, beside `warm`."""

import contextlib

from viceroy._base import gpu_driver, torch_private

with gpu_driver.left_closed():
    torch_key = torch_private.import_inductor()

# Hashes of their whole source, which are part of every key in the cache.
torch_key()
with contextlib.suppress(ImportError):
    from triton.runtime.cache import triton_key

    triton_key()
