"""Turns values into messages. Large buffers bypass the pickle, and are copied once."""

from __future__ import annotations

import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cloudpickle

from viceroy import config
from viceroy._core import Packed

from .source import load_code, unsaved_lines

if TYPE_CHECKING:
    from ._procs import ProcMesh

Destination = Callable[[], "ProcMesh"]

# Below this, a socket is cheaper than shared memory.
_LARGE = 128 << 10

_plain = Packed.plain


def _locally(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Under a dispatch mode, such as an active mesh's, torch would rebuild something else."""
    import torch

    from viceroy._base import torch_private

    if isinstance(arguments[0], torch.UntypedStorage):  # Newer dtypes are saved so, and loaded as bytes.
        arguments = _typed_storage(arguments[0], torch.uint8), *arguments[1:]
    with torch_private.without_dispatch():
        return rebuild(*arguments)


def _storage(data: Any) -> Any:
    import torch

    if len(data) == 0:
        return torch.UntypedStorage(0)
    if isinstance(data, memoryview):
        return torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return torch.UntypedStorage.from_buffer(data, dtype=torch.uint8)


def _typed_storage(storage: Any, dtype: Any) -> Any:
    from viceroy._base import torch_private

    return torch_private.typed_storage(storage, dtype)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles as messages do. In a call, an argument's `__reduce_for__(procs)` is told where it goes."""

    destination: Destination | None = None

    def reducer_override(self, value: Any) -> Any:
        """Pickles code with its source, tensors with few copies, and arguments for their procs."""
        # Newer cloudpickles drop the file name, and with it the source lines of every traceback.
        if type(value) is types.CodeType:
            return load_code, (marshal.dumps(value), unsaved_lines(value.co_filename))
        # Torch pickles a storage through torch.save, which copies it three times and keeps its device.
        if type(value).__module__ == "torch.storage":
            storages = sys.modules["torch.storage"]
            if type(value) is storages.TypedStorage:
                from viceroy._base import torch_private

                return _typed_storage, (torch_private.untyped_storage(value), value.dtype)
            if type(value) is storages.UntypedStorage and value.device.type != "meta":
                import ctypes

                on_host = value.cpu()
                data: Any = (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr())
                data.owner = on_host
                return _storage, (pickle.PickleBuffer(data),)
        if type(value).__module__ == "torch" and type(value).__name__ == "Tensor":
            return _locally, value.__reduce_ex__(5)
        if self.destination and hasattr(type(value), "__reduce_for__"):
            return value.__reduce_for__(self.destination())
        return super().reducer_override(value)


def pack(value: Any, destination: Destination | None = None) -> Packed:
    return _plain(value) or _pickle(value, destination)


def _pickle(value: Any, destination: Destination | None) -> Packed:
    buffers: list[memoryview] = []

    def stays_inline(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE:
            buffers.append(view)
        return view.nbytes < _LARGE

    stream = io.BytesIO()
    pickler = Pickler(stream, protocol=5, buffer_callback=stays_inline)
    pickler.destination = destination
    pickler.dump(value)
    if not buffers and stream.tell() < _LARGE:
        return Packed.small(stream.getvalue())
    size, limit = stream.tell() + sum(view.nbytes for view in buffers), config.get("codec_max_frame_length")
    if size > limit:
        raise ValueError(f"a message of {size} bytes is over the limit of {limit} (codec_max_frame_length)")
    return Packed.large([stream.getbuffer(), *buffers])


NOTHING = pack(None)
