"""Finds the bytes behind a tensor, a GPU array or a buffer."""

from __future__ import annotations

import math
import sys
from typing import Any, NamedTuple

from viceroy import _core

HOST = -1


class Local(NamedTuple):
    address: int
    size: int
    device: int
    keep: object
    """Keeps the bytes alive."""
    writable: bool = True
    stream: int | None = None
    """A GPU array's own. A tensor's is whichever is current when it is used."""
    is_tensor: bool = False

    def current_stream(self) -> int | None:
        if self.is_tensor and self.device != HOST:
            return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)
        return self.stream


def locate(data: Any) -> Local:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        if type(data) is not torch.Tensor:
            from viceroy._base import torch_private

            data = torch_private.local(data)
        return _of_tensor(torch, data)
    if interface := getattr(data, "__cuda_array_interface__", None):
        return _of_gpu_array(data, interface)
    try:
        view = memoryview(data)
    except TypeError:
        raise TypeError(f"expected a tensor, an array or a memoryview, not {type(data).__name__}") from None
    if not view.c_contiguous:
        raise ValueError("the memory must be contiguous")
    if "O" in view.format.split(":")[0]:
        raise ValueError("the memory holds Python objects, which mean nothing in another process")
    return Local(_core.address_of(view), view.nbytes, HOST, view, not view.readonly)


def _of_tensor(torch: Any, tensor: Any) -> Local:
    if tensor.layout is not torch.strided or not tensor.is_contiguous():
        raise ValueError("the tensor must be contiguous")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError("the tensor is a conjugate or negative view, so its bytes are not its values")
    on_host = tensor.is_cpu
    if not on_host and not tensor.is_cuda:
        raise ValueError(f"the tensor must be on the CPU or a GPU, not on {tensor.device}")
    # The storage, because `tensor.data` can be pointed elsewhere.
    storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
    if size and not 0 < storage.data_ptr() <= address <= storage.data_ptr() + storage.nbytes() - size:
        raise ValueError("the tensor's storage has been freed")
    return Local(address, size, HOST if on_host else tensor.get_device(), storage, True, None, True)


def _of_gpu_array(array: object, interface: dict[str, Any]) -> Local:
    shape, item = interface["shape"], int(interface["typestr"][2:])
    for axis, stride in enumerate(interface.get("strides") or ()):
        if shape[axis] > 1 and stride != item * math.prod(shape[axis + 1 :]):
            raise ValueError("the array must be contiguous")
    (address, read_only), size = interface["data"], item * math.prod(shape)
    stream = interface.get("stream")
    device = _core.gpu_of(address) if size else HOST
    # The interface calls the default stream 1, and the driver calls it 0.
    return Local(address, size, device, array, not read_only, 0 if stream == 1 else stream)
