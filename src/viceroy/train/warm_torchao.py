"""Imported by the trainers' fork server under `--precision fp8`, after the other `warm` modules."""

import sys
from unittest import mock

import torch

from viceroy._base import gpu_driver, torch_private
from viceroy._base.text import without_warnings

if "torchao" in sys.modules and not sys.modules["torchao"]:  # `warm_transformers` has hidden it.
    del sys.modules["torchao"]

# It asks a GPU about itself as it loads, which opens the driver. With NVIDIA's that only chooses kernels that
# we do not use. With AMD's it chooses the 8-bit type, so there it must ask, and the trainers start unforked.
_sees_gpu = bool(torch.version.hip) and gpu_driver.has_gpu()
with without_warnings(), mock.patch.object(torch.cuda, "is_available", return_value=_sees_gpu):
    import torchao.float8  # noqa: F401

torch_private.forget_triton_check()
