"""Every use that Viceroy makes of torch's private names, which may change in any release.

Importing this looks them up, so a torch that lacks one fails at once, by name, and not in the middle of a
run. It loads nothing that `import torch` has not. The parts of torch that are slow to import, which are
DTensor and the compiler, are looked up by the functions that need them, and those fail by name too.

`tests/project/test_torch_private.py` checks that no other module uses such a name.
"""

import contextlib
import logging
import operator
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import IO, Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn


@contextlib.contextmanager
def _required() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise ImportError(
            f"Viceroy does not work with torch {torch.__version__}, which lacks a private name that it uses: "
            f"{error}. docs/install.md lists the versions that are tested"
        ) from error


with _required():
    from torch._C._distributed_c10d import (  # type: ignore[attr-defined]
        _create_work_from_future,
        _register_process_group,
        _unregister_process_group,
    )
    from torch._library import custom_ops
    from torch._subclasses import fake_tensor
    from torch.distributed import distributed_c10d as c10d
    from torch.nn.modules.batchnorm import _NormBase
    from torch.optim import optimizer
    from torch.utils import _foreach_utils, _python_dispatch, _pytree

    # One kernel for a whole list of tensors.
    foreach_copy_ = torch._foreach_copy_
    foreach_lerp_ = torch._foreach_lerp_
    foreach_mul_ = torch._foreach_mul_
    foreach_norm = torch._foreach_norm
    _FOREACH_TYPES = optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types

    # Nested containers.
    tree_flatten = _pytree.tree_flatten
    tree_flatten_with_path = _pytree.tree_flatten_with_path
    tree_map_only = _pytree.tree_map_only
    tree_unflatten = _pytree.tree_unflatten

    # Dispatch modes and tensor subclasses.
    TorchDispatchMode = _python_dispatch.TorchDispatchMode
    without_dispatch = torch._C._DisableTorchDispatch
    without_modes = _python_dispatch._disable_current_modes
    disabled_torch_function = torch._C._disabled_torch_function_impl
    make_wrapper_subclass = Tensor._make_wrapper_subclass
    data_descriptor: Any = torch._C.TensorBase.data
    set_conj = torch._C._set_conj
    set_neg = torch._C._set_neg
    is_zero_tensor = Tensor._is_zerotensor
    only_lifts_cpu_tensors = torch._C._only_lift_cpu_tensors
    set_only_lift_cpu_tensors = torch._C._set_only_lift_cpu_tensors
    ITEM_OPERATOR = torch.ops.aten._local_scalar_dense.default

    # Fake tensors.
    FakeTensor = fake_tensor.FakeTensor
    FakeTensorMode = fake_tensor.FakeTensorMode
    active_fake_mode = torch._guards.active_fake_mode
    fake_tensor_log = logging.getLogger(fake_tensor.__name__)
    FAKE_TENSOR_REFUSALS = (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        fake_tensor.UnsupportedOperatorException,
        fake_tensor.UnsupportedFakeTensorException,
    )

    # Autograd.
    current_autograd_node = torch._C._current_autograd_node
    top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks

    # Process groups.
    abort_process_group = c10d._abort_process_group
    _GlooOptions = dist.ProcessGroupGloo._Options  # type: ignore[attr-defined]
    register_process_group = _register_process_group
    unregister_process_group = _unregister_process_group

    NormBase = _NormBase
    spin_on_gpu = torch.cuda._sleep

    # The functions below use these.
    _ = (
        _GlooOptions._devices,
        _GlooOptions._timeout,
        c10d._new_process_group_helper,
        c10d._world.pg_group_ranks,
        custom_ops.OPDEFS,
        ITEM_OPERATOR._op,
        ITEM_OPERATOR._schema,
        nn.Module()._non_persistent_buffers_set,
        Tensor._base,
        Tensor._version,
        dist.Reducer._get_zeros_like_grad_buckets,
        dist.Reducer._push_all_rebuilt_params,
        dist.Reducer._rebuild_buckets,
        dist.Reducer._update_process_group,
        TorchDispatchMode._should_skip_dynamo,
        torch._utils._get_available_device_type,
        torch.autograd._engine_run_backward,
        torch.UntypedStorage._cdata,
    )

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A tensor's count of the changes that were made to it in place."""
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
"""The tensor that one is a view of."""
schema_of: Callable[[Any], Any] = operator.attrgetter("_schema")
"""An operator's arguments and results."""
kernel_of: Callable[[Any], Any] = operator.attrgetter("_op")
"""What calls an operator with no Python in between."""

SCHEDULER_PROGRESS = ("last_epoch", "_step_count", "_last_lr")
"""The keys in a learning rate scheduler's `state_dict` that say how far it has come."""
CHECKPOINT_GLOBALS = (
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
)
"""The private names in the pickle that describes a distributed checkpoint."""


class UncompiledDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that torch does not hide from its compiler, which it would first have to import."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def support_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and clipping use one operator for all parameters of this class, as with DTensor."""
    for types in _FOREACH_TYPES:
        types.append(kind)


def defining_module(operator: Any) -> str | None:
    """The module that defines a custom operator. None for any other operator."""
    definition = custom_ops.OPDEFS.get(operator.name())
    return None if definition is None else definition._init_fn.__module__


def storage_identity(tensor: Tensor) -> int:
    """A number that the views of one storage share, even if the storage is empty or fake."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def typed_storage(storage: Any, dtype: torch.dtype) -> Any:
    """The deprecated kind of storage that tensors are pickled with, made without torch's warning."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def untyped_storage(storage: Any) -> Any:
    """The reverse of `typed_storage`."""
    return storage._untyped_storage


def keep_fake_gpu() -> None:
    """On torch 2.12 or older, sets up the stand-in for a missing GPU. It lasts as long as this thread."""
    with _required():
        torch._C._ensureCUDADeviceGuardSet()


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Whether the module's buffer of that name is in its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def wrap_backward(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the function that runs each backward pass of this process with `wrap(function)`."""
    torch.autograd._engine_run_backward = wrap(torch.autograd._engine_run_backward)


def assuming_device(kind: str) -> contextlib.AbstractContextManager[object]:
    """Within this, torch gives `kind` as the machine's accelerator, and opens no driver to find out."""
    return mock.patch.object(torch._utils, "_get_available_device_type", return_value=kind)


def new_group(
    ranks: tuple[int, ...], rank: int, backend: str, store: dist.Store, name: Any, timeout: timedelta
) -> dist.ProcessGroup:
    """A group that only its members make. `rank` is this process's in the default group."""
    group: dist.ProcessGroup = c10d._new_process_group_helper(
        len(ranks), ranks.index(rank), list(ranks), dist.Backend(backend), store, name, timeout=timeout
    )[0]
    c10d._world.pg_group_ranks[group] = {member: index for index, member in enumerate(ranks)}
    return group


def gloo_options(address: str, timeout: timedelta) -> Any:
    """For a Gloo group that is made by hand, and listens at that local address."""
    options = _GlooOptions()
    options._timeout, options._devices = timeout, [dist.ProcessGroupGloo.create_device(hostname=address)]
    return options


def nccl_options(timeout: timedelta) -> Any:
    """For a NCCL group that is made by hand."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return options


def supply_set_timeout() -> None:
    """On torch 2.13 or older, gives `torch.distributed.set_timeout` its public name."""
    if not hasattr(dist, "set_timeout"):
        with _required():
            vars(dist)["set_timeout"] = c10d._set_pg_timeout


def read_tensors_with(reader: Any, read: Callable[[IO[bytes], int, int], IO[bytes]]) -> None:
    """Makes a checkpoint's `FileSystemReader` get each tensor's bytes by `read(file, offset, length)`."""
    with _required():
        _ = reader._slice_file
    reader._slice_file = lambda file, place: read(file, place.offset, place.length)


# DistributedDataParallel.


def final_buckets(model: Any) -> list[list[int]] | None:
    """On all ranks: the numbers of each bucket's parameters, once DDP has arranged them for good.

    It has DDP do that now, if its next forward pass would. None if it would not.
    """
    with _required():
        if not hasattr(model, "reducer"):  # It delays all its all-reduces.
            return None
        model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
        if not model._has_rebuilt_buckets:
            return None
        buckets = [list(map(id, each.parameters())) for each in model.reducer._get_zeros_like_grad_buckets()]
    reduced = {each for bucket in buckets for each in bucket}
    in_order = filter(reduced.__contains__, map(id, model.module.parameters()))
    numbers = {each: number for number, each in enumerate(in_order)}
    return [[numbers[each] for each in bucket] for bucket in buckets]


class _Dictating(dist.ProcessGroup):
    """Its broadcasts bring the given rows, in turn, and send nothing."""

    def __init__(self, rows: list[list[int]]) -> None:
        super().__init__(0, 1)  # type: ignore[arg-type, call-arg, unused-ignore]
        self._rows = iter(rows)

    def broadcast(self, tensors: list[Tensor], *_: Any) -> Any:  # type: ignore[override]
        tensors[0].copy_(torch.tensor(next(self._rows)).view_as(tensors[0]))
        (done := torch.futures.Future[Any]()).set_result(tensors)
        return _create_work_from_future(done)


def set_buckets(model: Any, buckets: list[list[int]]) -> None:
    """The reverse of `final_buckets`, before any backward pass.

    DDP cannot be given its buckets, but it takes those that rank 0 broadcasts: first their parameters and
    their count, and then their sizes.
    """
    rows = [[*(number for each in buckets for number in each), len(buckets)], [len(each) for each in buckets]]
    with _required():
        model.reducer._update_process_group(group := _Dictating(rows))
        try:
            model.reducer._push_all_rebuilt_params()
            model._has_rebuilt_buckets |= model.reducer._rebuild_buckets()
        finally:
            model.reducer._update_process_group(model.process_group)
            del group


# DTensor. It is recognised by its public `device_mesh`, so that a renamed private part raises an error,
# where `getattr` with a default would take the DTensor for a plain tensor.


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, in the same memory and outside autograd. A plain tensor is its own."""
    part: Tensor = tensor._local_tensor if hasattr(tensor, "device_mesh") else tensor
    return part


def spec_of(tensor: Any) -> Any:
    """A DTensor's mesh, placements and global shape, as its constructor takes them. None for a plain one."""
    return tensor._spec if hasattr(tensor, "device_mesh") else None


def spec_like(example: Any, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype) -> Any:
    """The spec of a DTensor of that global shape, on the example's mesh and with its placements."""
    with _required():
        from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(example.device_mesh, example.placements, TensorMeta(shape, stride, dtype))


class _NoTracker:
    """Stands in for the object with which DTensor seeds its random operators."""

    distribute_region_enabled = False

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._replaced: Any = None

    def _distribute_region(self, *_: object, **__: object) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()  # Torch 2.11 does not look at the flag.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Within this, DTensor does not seed its random operators. Several threads may be inside at once."""
        with _required():
            from torch.distributed.tensor import _random

            module: Any = _random
            with self._lock:
                if not self._users:
                    self._replaced, module._rng_tracker = module._rng_tracker, self
                self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    module._rng_tracker = self._replaced


without_dtensor_seeding = _NoTracker().installed


# The compiler.


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else the model itself."""
    inner: nn.Module = getattr(model, "_orig_mod", model)
    return inner


def drop_gathered_weights(module: nn.Module) -> None:
    """FSDP's version 1 keeps some after a forward pass with no backward, and uses them in the next one."""
    if type(module).__name__ == "FullyShardedDataParallel":
        wrapper: Any = module
        with _required():
            handle = wrapper._handle if wrapper._is_root is not None else None  # It may not have run yet.
            if handle and handle.uses_sharded_strategy and not handle.needs_unshard():
                handle.reshard(True)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The dictionary in which the module keeps its own parameters. Any tensor may be put there."""
    return module._parameters


def may_vary(tensor: Tensor, dim: int) -> None:
    """Tells the compiler that this size differs between calls, so that it does not compile again later."""
    with _required():
        from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)


def forget_triton_check() -> None:
    """Has the compiler ask again whether a device can run Triton's kernels."""
    with _required():
        from torch.utils._triton import has_triton

        has_triton.cache_clear()


def import_dynamo() -> None:
    """Imports the front end of the compiler, as the first optimizer would."""
    with _required():
        import torch._dynamo  # noqa: F401


def import_inductor() -> Callable[[], object]:
    """Imports the back end of the compiler. Returns the function that hashes torch's source for its cache."""
    with _required():
        import torch._inductor.compile_fx  # noqa: F401
        from torch._inductor.codecache import torch_key

    return torch_key
