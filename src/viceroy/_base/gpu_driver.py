"""For imports in a fork server, which cannot serve once it has opened a GPU's driver."""

import os
from contextlib import AbstractContextManager
from unittest import mock

import torch

from viceroy._base import torch_private
from viceroy._base.vendors import VENDORS


def has_gpu() -> bool:
    """Whether this process has a GPU, judged without opening the driver, as asking torch would."""
    for vendor in VENDORS.values():
        if getattr(torch.version, vendor.torch_version) and os.path.exists(vendor.driver_files[0]):
            return not any(os.environ.get(name) in ("", "-1") for name in vendor.pickers)
    return torch.cuda.is_available()


def left_closed() -> AbstractContextManager[object]:
    """Keeps the driver closed within the block, in which torch's compiler may be imported.

    That asks whether there is a GPU as it loads.
    """
    torch_private.import_dynamo()  # It keeps the function that it finds, so it must not find the patch.
    return mock.patch.object(torch.cuda, "is_available", return_value=has_gpu())
