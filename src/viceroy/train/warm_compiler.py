"""Imported by the trainers' fork server under `--compile`, beside `warm`."""

import contextlib

from viceroy._base import gpu_driver

with gpu_driver.left_closed():
    import torch._inductor.compile_fx  # noqa: F401
    from torch._inductor.codecache import torch_key

# Hashes of their whole source, which are part of every key in the cache.
torch_key()
with contextlib.suppress(ImportError):
    from triton.runtime.cache import triton_key

    triton_key()
