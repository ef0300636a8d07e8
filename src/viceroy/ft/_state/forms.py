"""Describes a tensor of an optimizer's state, so that a healer or a resumed run can make one like it."""

import sys
from typing import Any

import torch
from torch import Tensor

from viceroy._base.tensors import PLAIN, is_sharded, local, parts_of, shaped_like

Form = tuple[Any, ...]
"""Plain data. One that is like its parameter, or sharded evenly, holds for any number of ranks."""


def address_of(tensor: Tensor) -> object:
    if type(tensor) in PLAIN:
        return tensor.data_ptr()
    part = local(tensor)
    return part.data_ptr() if type(part) in PLAIN else [each.data_ptr() for _, each in parts_of(part)]


def alias(tensor: Any) -> Tensor:
    """Another object for the same memory. A subclass's own `detach` may copy it, or unpack it."""
    part: Any = local(tensor)
    if type(part) in PLAIN or not hasattr(part, "__tensor_flatten__"):
        detached: Tensor = tensor.detach()
        return detached
    attributes, context = part.__tensor_flatten__()
    inner = {name: alias(getattr(part, name)) for name in attributes}
    return shaped_like(tensor, type(part).__tensor_unflatten__(inner, context, part.shape, part.stride()))


def _arrangement(tensor: Tensor) -> object:
    part = local(tensor)
    return tensor.shape, part.stride(), part.device, getattr(tensor, "placements", None)


def form_of(tensor: Any, parameter: Tensor | None) -> Form:
    plain = type(local(tensor)) in PLAIN or not hasattr(local(tensor), "__tensor_flatten__")
    if plain and parameter is not None and _arrangement(tensor) == _arrangement(parameter):
        return "like", tensor.dtype
    if is_sharded(tensor):
        if parameter is None or not is_sharded(parameter) or any(p.is_partial() for p in tensor.placements):
            raise TypeError("an optimizer's sharded tensor must be whole or sharded on its parameter's mesh")
        dimensions = tuple(getattr(placement, "dim", None) for placement in tensor.placements)
        inner = None if plain else form_of(local(tensor), None)
        return "sharded", tensor.dtype, tuple(tensor.shape), tensor.stride(), dimensions, inner
    if plain:
        return "plain", tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device.type == "cpu"
    attributes, context = tensor.__tensor_flatten__()
    inner = tuple((name, form_of(getattr(tensor, name), None)) for name in attributes)
    kind = type(tensor)
    return "subclass", kind.__module__, kind.__name__, tuple(tensor.shape), tensor.stride(), inner, context


def zeros(form: Form, parameter: Tensor | None, device: torch.device) -> Tensor:
    """Zeros, since a healer updates it before it has copied all of it."""
    made: Tensor
    match form:
        case ("like", dtype) if parameter is not None:
            made = torch.zeros_like(parameter, dtype=dtype, requires_grad=False)
        case ("plain", dtype, shape, stride, on_host):
            made = torch.empty_strided(
                shape, stride, dtype=dtype, device="cpu" if on_host else device
            ).zero_()
        case ("sharded", dtype, shape, stride, dimensions, inner) if hasattr(parameter, "device_mesh"):
            from torch.distributed import tensor as sharded

            mesh = parameter.device_mesh  # type: ignore[union-attr]
            places = [sharded.Replicate() if each is None else sharded.Shard(each) for each in dimensions]
            if inner is None:
                return sharded.zeros(shape, dtype=dtype, device_mesh=mesh, placements=places)
            part = zeros(inner, None, device)
            made = sharded.DTensor.from_local(part, mesh, places, shape=torch.Size(shape), stride=stride)
        case ("subclass", module, name, shape, stride, inner, context):
            # Only a class that the script has imported, so that a peer or a file can run no other code.
            kind: Any = getattr(sys.modules.get(module), name, None)
            if not isinstance(kind, type) or not issubclass(kind, Tensor):
                raise ValueError(
                    f"the optimizer's state has a {module}.{name}, which the script does not use"
                )
            parts = {attribute: zeros(each, None, device) for attribute, each in inner}
            made = kind.__tensor_unflatten__(parts, context, shape, stride)  # type: ignore[attr-defined]
        case _:
            raise ValueError(
                "the optimizer's state was saved from a sharded model, and this one is not sharded"
            )
    return made
