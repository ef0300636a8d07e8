"""Turns a script's objects into plain data, and merges that into the objects of a restarted script.

What cannot be packed, such as a socket or a tokenizer, is *opaque*. It stays as the restarted script has it.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import datetime
import enum
import functools
import gc
import io
import mmap
import pathlib
import sys
import sysconfig
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from viceroy._base.tensors import PLAIN
from viceroy._base.text import say
from viceroy.ft._state import clocks, files, generators, guards
from viceroy.ft.seat import refuse

T = TypeVar("T")

LEAVES = frozenset({type(None), bool, int, float, complex, str, bytes})
"""The types that stand for themselves."""
OPAQUE = ("opaque",)
"""What an opaque value is packed as."""
ABSENT: Any = object()
"""Stands for the value of a name that has none."""
LARGE_BYTES = 64 << 10
"""A `Packer` can leave a larger tensor or array out of the plain data."""

CANNOT_BE_MADE = "it holds something that a restart cannot make, such as a library's object"
"""A cause for `say_not_restored`."""

left_out: set[str] = set()
"""The names that were given to `leave_out`."""

_SAME = ("same",)  # A value that training has left alone.
_MODELS_DEVICE = "model"
_CONSTANTS = (torch.Size, torch.dtype, torch.device, range, datetime.timedelta)
_AS_TEXT: dict[str, Callable[[str], object]] = {
    "PosixPath": pathlib.PosixPath,
    "datetime": datetime.datetime.fromisoformat,
    "date": datetime.date.fromisoformat,
}
_TEXT_KINDS = (pathlib.PosixPath, datetime.datetime, datetime.date)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, bytearray)
_BUILT_IN = {
    each.__name__: each
    for each in (
        *(*_SEQUENCES, dict, int, float, SimpleNamespace),
        *(collections.OrderedDict, collections.Counter, collections.defaultdict),
    )
}
# People run these from a clone, where nothing else tells them from the script's own modules.
_LIBRARIES = {
    *("accelerate", "datasets", "deepspeed", "lightning", "lightning_fabric", "peft", "pytorch_lightning"),
    *("torch", "torchao", "torchdata", "torchmetrics", "torchtitan", "transformers", "trl", "viceroy"),
}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_OBJECT_BYTES, _LEAF_BYTES = 256, 16  # What each counts for in `Packer.size`, beside its data.


class TooLarge(Exception):
    """A `Packer` has passed its limit."""


def leave_out(*names: str) -> None:
    """A restart leaves the script's variables and attributes of those names alone. Call it before training.

    It is for what each start should count anew, such as the seconds that a job has used of its time limit,
    and for a large object that training never changes, which snapshots then need not read.
    """
    if wrong := [name for name in names if not (isinstance(name, str) and name.isidentifier())]:
        raise ValueError(f"leave_out takes plain names, such as 'elapsed', and not {wrong[0]!r}")
    left_out.update(names)


def say_not_restored(path: str, why: str) -> None:
    """Tells the user."""
    say(f"what training changed in {path} is not restored, since {why}")


def made_too_rarely(path: str, counter: str) -> str:
    """What is wrong with a library's object that the script makes under a condition such as `step == 0`."""
    return (
        f"{path} is made only at certain values of {counter}, and holds something that a restart cannot "
        "make, such as a library's object. Make it before the loop, or whenever it is None"
    )


class Missing:
    """Takes the place of such an object after a restore. A script that needs it no more goes on."""

    def __init__(self, path: str, counter: str) -> None:
        vars(self)["_cause"] = (
            f"The script cannot go on after its restart, since {made_too_rarely(path, counter)}."
        )

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        refuse(self._cause)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __setitem__ = __setattr__ = __iter__ = __contains__ = _refuse
    __enter__ = __exit__ = _refuse


def mark_missing(path: str, owner: object, lacking: Iterable[str], items: Mapping[str, Any]) -> None:
    """After `Merger.set_attributes`, for those of the `lacking` that the owner's code will not make again."""
    empty = [name for name in lacking if attributes_of(owner).get(name) is None]
    counters = [name for name, each in items.items() if type(each) is int]
    for name, counter in guards.made_once(codes_in([type(owner)]), empty, counters).items():
        set_attribute(owner, name, Missing(f"{path}.{name}", counter))


def _is_empty(value: object) -> bool:
    return value is None or value is ABSENT or type(value) is Missing


def is_scripts_module(name: object) -> bool:
    """Whether the module of that name is the script, or another of the user's own."""
    if name == "__main__":
        return True
    module = sys.modules.get(name) if isinstance(name, str) else None
    if not issubclass(type(module), ModuleType) or str(name).partition(".")[0] in _LIBRARIES:
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and "-packages/" not in file and not file.startswith(_STANDARD_LIBRARY)


@functools.lru_cache(4096)
def is_scripts_class(kind: type) -> bool:
    """Also true for the standard library's bags of attributes."""
    return kind.__name__ in ("SimpleNamespace", "Namespace") or any(
        is_scripts_module(base.__module__) for base in kind.__mro__
    )


@functools.lru_cache(4096)
def _slots(kind: type) -> dict[str, Any]:
    members = (each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).items())
    return {name: each for name, each in members if type(each) is MemberDescriptorType}


def attributes_of(owner: object) -> Mapping[str, Any]:
    """As `vars`, with its slots. It runs none of the object's code."""
    kind: Any = type(owner)
    found = object.__getattribute__(owner, "__dict__") if kind.__dictoffset__ else {}
    if not (slots := _slots(kind)):
        return found
    found = dict(found)
    for name, slot in slots.items():
        try:
            found[name] = slot.__get__(owner)
        except AttributeError:
            continue
    return found


def codes_in(values: Iterable[Any]) -> list[CodeType]:
    """Of the script's functions and properties among them, and of the methods of its classes."""
    found = []
    for value in values:
        each: Any = value.fget if type(value) is property else value
        each = each.__func__ if type(each) in (staticmethod, classmethod) else each
        if type(each) is FunctionType and is_scripts_module(each.__globals__.get("__name__")):
            found.append(each.__code__)
        elif issubclass(type(each), type):
            members = (
                v for base in each.__mro__ if is_scripts_module(base.__module__) for v in vars(base).values()
            )
            found += codes_in(member for member in members if not issubclass(type(member), type))
    return found


def _whole_script() -> tuple[list[CodeType], list[dict[str, Any]]]:
    """Its code, and the globals of its modules. The collector lists no function of a preloaded module."""
    spaces = [dict(vars(sys.modules[name])) for name in list(sys.modules) if is_scripts_module(name)]
    codes = codes_in(each for space in spaces for each in space.values())
    codes += codes_in(each for each in gc.get_objects() if type(each) is FunctionType)
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    return codes + [
        each.f_code for each in frames if is_scripts_module(each.f_globals.get("__name__"))
    ], spaces


def is_mapped(array: Any) -> bool:
    """Whether it shows a file's memory."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap)


def set_attribute(owner: object, name: str, value: Any) -> None:
    """It runs none of the object's code. ABSENT deletes it."""
    kind: Any = type(owner)
    if slot := _slots(kind).get(name):
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    elif value is ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def has_bytes(tensor: Tensor) -> bool:
    """Whether it is a plain tensor with memory. FSDP leaves views of memory that it has freed."""
    plain = type(tensor) in PLAIN and tensor.layout == torch.strided and not tensor.is_meta
    if not plain or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.untyped_storage().nbytes() > 0 or not tensor.numel()


def is_iterator(value: object) -> bool:
    """Whether it is one that keeps its position to itself. A file does not count."""
    kind: Any = type(value)
    return issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not is_scripts_class(kind)


def _name_of(kind: Any) -> tuple[str, str] | None:
    return (kind.__module__, kind.__qualname__) if isinstance(kind, type) else None


def _shapes(value: Any) -> list[Any]:
    return [each.shape for each in value.parameters()] if isinstance(value, nn.Module) else []


def _class_named(name: tuple[str, str] | None, like: Any = None, base: Any = object) -> Any:
    """A subclass of `base`, or None. It is the class of `like`, a container or one that the script defines.

    A checkpoint gives the name, so it must not lead to a class that the script has only imported.
    """
    if name is None:
        return None
    found: Any = type(like)
    if _name_of(found) != name and is_scripts_module(name[0]):
        found = sys.modules[name[0]]
        for part in name[1].split("."):
            found = getattr(found, "__dict__", {}).get(part)
    elif _name_of(found) != name:
        found = _BUILT_IN.get(name[1])
    return found if _name_of(found) == name and issubclass(found, base) else None


def _is_plain_object(kind: type) -> bool:
    """Whether its instances are packed as their attributes."""
    return is_scripts_class(kind) and not issubclass(kind, type)


class Packer:
    """For one moment's state. Values that are one object come out of one `Merger` as one object again.

    Objects whose ids are `known` are kept by other means. Those in `paths` are there at each start, and are
    only referred to. `weight_name` does the same for a tensor that shows the memory of the model's state.
    With a list as `large`, it gets the large tensors and arrays, which are then not copied. `device` is the
    model's, which may be another GPU after a restart.
    """

    def __init__(
        self,
        known: Collection[int] = (),
        paths: Mapping[int, str] | None = None,
        weight_name: Callable[[Tensor], str | None] = lambda tensor: None,
        large: list[Tensor] | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._device, self._large_limit = device, float("inf")
        self._known, self._paths, self._weight_name, self.large = known, paths or {}, weight_name, large
        self._packed: dict[int, tuple[Any, Any, bool]] = {}  # It holds each value, so no other gets its id.
        self.clock = clocks.read()
        """For a `Merger`."""
        self.gaps = 0
        """It rises with each opaque value, at any depth."""
        self.size = 0
        """Roughly, in bytes, without the `large` ones."""
        self.large_size = 0
        """The bytes of those."""
        self.limit = float("inf")
        """When `size` would pass it, TooLarge is raised."""
        self.has_gpu_tensors = False
        """Whether encoding the result waits for a GPU."""
        self.iterators: list[Any] = []
        """Those among the opaque values."""
        self.with_files = True
        """Whether it notes how to open a file again. A file counts among the `gaps` either way."""

    def mark(self) -> tuple[int, int, int, int]:
        """For `go_back`."""
        return self.size, self.large_size, len(self.large or ()), len(self._packed)

    def go_back(self, mark: tuple[int, int, int, int]) -> None:
        """Forgets what it has packed since the mark."""
        self.size, self.large_size, large, packed = mark
        del (self.large or [])[large:]
        while len(self._packed) > packed:
            self._packed.popitem()

    @contextlib.contextmanager
    def within(self, most: float) -> Iterator[None]:
        """Meanwhile, TooLarge is raised before `size` or `large_size` grows by more than that."""
        limits = self.limit, self._large_limit
        self.limit, self._large_limit = (
            min(limits[0], self.size + most),
            min(limits[1], self.large_size + most),
        )
        try:
            yield
        finally:
            self.limit, self._large_limit = limits

    def place(self, device: torch.device) -> str:
        """What a `Merger` takes for that device."""
        return _MODELS_DEVICE if device == self._device and device.type != "cpu" else str(device)

    def _opaque(self) -> Any:
        self.gaps += 1
        return OPAQUE

    def _count(self, size: int) -> None:
        self.size += size
        if self.size > self.limit:
            raise TooLarge

    def __call__(self, value: Any) -> Any:
        """Plain data for a `Merger`."""
        if type(value) in LEAVES:
            if type(value) in (str, bytes):
                self._count(len(value))
            return value
        if path := self._paths.get(id(value)):
            return "path", path
        if id(value) in self._known or issubclass(type(value), Dataset | DataLoader):
            return self._opaque()
        if id(value) not in self._packed:
            gaps, self._packed[id(value)] = (
                self.gaps,
                (value, OPAQUE, True),
            )  # For a reference from inside it.
            self._packed[id(value)] = value, self.content(value), self.gaps > gaps
        _, packed, has_gaps = self._packed[id(value)]
        self.gaps += has_gaps
        return packed

    def content(self, value: Any, unchanged: Mapping[Any, Any] | None = None) -> Any:
        """Even of one of `paths`. A dict's values that are also in `unchanged` are left to each start."""
        kind: Any = type(value)
        self._count(_OBJECT_BYTES)
        if kind in _CONSTANTS:
            return "constant", value
        if kind in _TEXT_KINDS:
            return "text", kind.__name__, str(value)
        if issubclass(kind, Tensor):
            return self._tensor(value)
        if kind is np.ndarray or issubclass(kind, np.generic):
            return self._array(value)
        if issubclass(kind, enum.Enum):
            return "enum", _name_of(kind), value.name
        if kind in generators.KINDS:
            device = self.place(value.device) if kind is torch.Generator else None
            return "generator", generators.KINDS.index(kind), device, generators.state_of(value)
        if issubclass(kind, dict):
            return self._dict(value, unchanged or {})
        if issubclass(kind, _SEQUENCES):
            self._count(len(value) * _LEAF_BYTES)
            items = list(value)  # At once, since a thread of the script's may be adding to it.
            if not set(map(type, items)) <= {int, float, bool, type(None)}:
                items = [self(each) for each in items]
            return "sequence", _name_of(kind), items, value.maxlen if kind is collections.deque else None
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            return "stateful", self(value.state_dict()), kind.__name__, _shapes(value)
        if _is_plain_object(kind):
            return "object", _name_of(kind), {name: self(v) for name, v in dict(attributes_of(value)).items()}
        if self.with_files and (state := files.state_of(value)):
            self.gaps += 1
            return "file", state
        if is_iterator(value):
            self.iterators.append(value)
        return self._opaque()

    def _dict(self, value: Any, unchanged: Mapping[Any, Any]) -> Any:
        self._count(2 * len(value) * _LEAF_BYTES)
        items = [
            (self(key), _SAME if type(each) in LEAVES and unchanged.get(key, ABSENT) is each else self(each))
            for key, each in list(value.items())
        ]
        factory = value.default_factory if isinstance(value, collections.defaultdict) else None
        return "dict", _name_of(type(value)), items, _name_of(factory)

    def _bytes(self, size: int, make: Callable[[], Tensor]) -> Tensor | int:
        """`make` may copy, so the limits are checked first."""
        if self.large is None or size <= LARGE_BYTES:
            self._count(size)
            self.has_gpu_tensors |= not (tensor := make()).is_cpu
            return tensor
        if self.large_size + size > self._large_limit:
            raise TooLarge
        self.large.append(make().resolve_conj().resolve_neg().contiguous())
        self.large_size += size
        return len(self.large) - 1

    def _tensor(self, tensor: Tensor) -> Any:
        if not has_bytes(tensor):
            return self._opaque()
        if name := self._weight_name(tensor):
            return "weight", name
        return "tensor", self._bytes(tensor.nbytes, tensor.detach), self.place(tensor.device)

    def _array(self, value: Any) -> Any:
        if value.dtype.kind not in "biufc" or value.dtype.char in "gG" or not value.dtype.isnative:
            return self._opaque()
        if value.nbytes <= LARGE_BYTES:
            self._count(value.nbytes)
            return "array", np.asarray(value), type(value) is np.ndarray
        if is_mapped(value):
            return self._opaque()
        return "large array", self._bytes(
            value.nbytes, lambda: torch.from_numpy(np.require(value, requirements=["C", "W"]))
        )


class Merger:
    """The reverse of a `Packer`. `objects` are this start's by path, and `weights` returns its by name.

    If it is `strict`, it ends the run when it has a `state_dict` and nothing to load that into.
    """

    def __init__(
        self,
        objects: Mapping[str, Any] | None = None,
        weights: Callable[[], Mapping[str, Tensor]] = dict,
        large: Collection[Tensor] = (),
        *,
        strict: bool = False,
        device: torch.device | None = None,
        clock: clocks.Reading | None = None,
    ) -> None:
        self._strict, self._device = strict, device
        self._shift = clocks.Shift(clock, _whole_script) if clock else lambda name, value: value
        self._objects, self._weights, self._large = objects or {}, functools.cache(weights), list(large)
        self._merged: dict[int, tuple[Any, bool]] = {}
        # Each of these stands for another value, and must not be filled with this one.
        self._taken = {id(each): each for each in self._objects.values()}
        self.gaps = 0
        """It rises with each value, at any depth, that it cannot make and that this start lacks."""
        self._opens_files = self._lacks_more_than_files = False

    def with_files(self, merge: Callable[[], T]) -> T:
        """Calls `merge`. If that lacks only files, it calls it again and opens them.

        Otherwise they stay unopened, since `if file is None:` may be what makes the rest too.
        """
        before = self.gaps, dict(self._merged), dict(self._taken)
        self._opens_files = self._lacks_more_than_files = False
        result = merge()
        if self.gaps == before[0] or self._lacks_more_than_files:
            return result
        self.gaps, self._merged, self._taken = before
        self._opens_files = True
        return merge()

    def __call__(self, current: Any, packed: Any) -> Any:
        """The packed value. It is `current`, changed in place, wherever another name may stand for that too.

        `current` may be ABSENT, and so is the result if the value is opaque.
        """
        if type(packed) is not tuple:
            return packed
        is_empty, is_file = _is_empty(current), packed[0] == "file"
        if is_file and not is_empty:
            files.go_back(current, packed[1])
            return current
        if packed in (OPAQUE, _SAME):
            self.gaps += (lacks := packed == OPAQUE and is_empty)
            self._lacks_more_than_files |= lacks
            return current
        if id(packed) not in self._merged:
            is_free, gaps = id(current) not in self._taken, self.gaps
            self._taken[id(current)] = current
            value = self.content(current if is_free else ABSENT, packed, current)
            if value is ABSENT:
                self._lacks_more_than_files |= self.gaps == gaps and not is_file
                self.gaps += 1
                return current
            self._merged[id(packed)] = value, self.gaps > gaps
        value, has_gaps = self._merged[id(packed)]
        self.gaps += has_gaps
        return value

    def named(self, name: object, current: Any, packed: Any) -> Any:
        """For a variable. An empty one stays so unless its value is whole, and the script then makes that."""
        gaps = self.gaps
        value = self(current, self._shift(name, packed))
        return current if self.gaps > gaps and _is_empty(current) else value

    def _place(self, place: str) -> torch.device:
        return self._device or torch.device("cuda") if place == _MODELS_DEVICE else torch.device(place)

    def content(self, current: Any, packed: Any, like: Any = None) -> Any:
        """Fills `current`, even if it is one of `objects`. `like` may show a class that has no name."""
        match packed:
            case ("path", path):
                return self._objects.get(path, ABSENT)
            case ("weight", name) if name in self._weights():
                return self._weights()[name].detach()
            case ("file", state) if self._opens_files:
                return files.reopen(state) or ABSENT
            case ("constant", value):
                return value
            case ("text", kind, text):
                return _AS_TEXT[kind](text)
            case ("tensor", data, device):
                return self._tensor(
                    current, self._large[data] if type(data) is int else data, self._place(device)
                )
            case ("large array", data):
                return _array(current, (self._large[data] if type(data) is int else data).numpy())
            case ("array", array, whole):
                return _array(current, array) if whole else array[()]
            case ("enum", kind, name) if found := _class_named(kind, like, enum.Enum):
                return found.__members__.get(name, ABSENT)
            case ("generator", index, device, state):
                if type(current) is not generators.KINDS[index]:
                    current = generators.make(generators.KINDS[index], device and self._place(device), state)
                generators.load(current, state)
                return current
            case ("sequence", kind, items, most):
                return self._sequence(current, _class_named(kind, like, _SEQUENCES) or tuple, items, most)
            case ("dict", kind, items, factory):
                return self._dict(current, _class_named(kind, like, dict) or dict, items, factory, like)
            case ("stateful", state, name, shapes):
                return self._stateful(current, state, name, shapes, like)
            case ("object", kind, items):
                return self._object(current, kind, items, like)
        return ABSENT

    def _tensor(self, current: Any, tensor: Tensor, device: torch.device) -> Tensor:
        fits = type(current) in PLAIN and (current.shape, current.dtype) == (tensor.shape, tensor.dtype)
        if not (fits and current.ndim and has_bytes(current) and current.is_contiguous()):
            return tensor.to(device, copy=True)
        if current.device != device or current.requires_grad or current.data_ptr() in self._weight_places:
            return tensor.to(device, copy=True)
        current.data.copy_(tensor)
        return current  # type: ignore[no-any-return]

    @functools.cached_property
    def _weight_places(self) -> set[int]:
        return {each.data_ptr() for each in self._weights().values()}

    def _sequence(self, current: Any, kind: Any, items: list[Any], most: int | None) -> Any:
        old = list(current) if type(current) is kind and not issubclass(kind, set | frozenset) else []
        new = items
        if tuple in set(map(type, items)):
            new = [self(old[i] if i < len(old) else ABSENT, each) for i, each in enumerate(items)]
            if any(each is ABSENT for each in new):
                return ABSENT
        if issubclass(kind, tuple):
            return kind(new) if hasattr(kind, "n_fields") else tuple.__new__(kind, new)
        if type(current) is not kind or kind is frozenset:
            return collections.deque(new, most) if kind is collections.deque else kind(new)
        current.clear()
        (current.update if issubclass(kind, set) else current.extend)(new)
        return current

    def _dict(self, current: Any, kind: Any, items: list[Any], factory: Any, like: Any) -> Any:
        if not isinstance(current, dict):
            current = kind.__new__(kind)
            if kind is collections.defaultdict:
                current.default_factory = getattr(like, "default_factory", None) or _class_named(factory)
        keys = [self(ABSENT, key) for key, _ in items]
        values = [
            self(dict.get(current, key, ABSENT), self._shift(key, each))
            for key, (_, each) in zip(keys, items, strict=True)
        ]
        current.clear()
        for key, each in zip(keys, values, strict=True):
            if key is not ABSENT and each is not ABSENT:
                current[key] = each
        return current

    def _lacks(self, name: str) -> Any:
        if self._strict:
            refuse(
                f"The script made a {name} in the middle of training, so there is none to restore its state "
                "into. Make it before the first step."
            )
        return ABSENT

    def _stateful(self, current: Any, state: Any, name: str, shapes: list[Any], like: Any) -> Any:
        """A new module is taken for a copy of one that looks alike, as the best model so far is."""

        def fits(other: Any) -> bool:
            return type(other).__name__ == name and _shapes(other) == shapes

        if not fits(current):
            if not shapes or (original := next(filter(fits, (like, *self._objects.values())), None)) is None:
                return self._lacks(name)
            current = copy.deepcopy(original)
        current.load_state_dict(self(current.state_dict(), state))
        return current

    def _object(self, current: Any, name: tuple[str, str], items: Mapping[str, Any], like: Any) -> Any:
        if _name_of(type(current)) == name and _is_plain_object(type(current)):
            self.set_attributes(current, items)
            return current
        values = {key: self.named(key, ABSENT, each) for key, each in items.items()}
        kind = _class_named(name, like)
        if not (kind and _is_plain_object(kind)) or any(each is ABSENT for each in values.values()):
            return ABSENT
        try:
            current = kind.__new__(kind)
        except TypeError:  # It needs arguments.
            return ABSENT
        for key, each in values.items():
            set_attribute(current, key, each)
        return current

    def set_attributes(self, owner: object, items: Mapping[str, Any]) -> list[str]:
        """`items` are packed values by name. Returns the names that are not wholly restored.

        Among those are the flags that say that another of them has been made.
        """
        before, lacking = dict(attributes_of(owner)), []
        for name, packed in items.items():
            gaps = self.gaps
            if (value := self.named(name, before.get(name, ABSENT), packed)) is not ABSENT:
                set_attribute(owner, name, value)
            lacking += [name] * (self.gaps > gaps)
        if not lacking:
            return []
        changed = {k: v for k, v in items.items() if type(v) in LEAVES and v is not before.get(k, ABSENT)}
        flags = guards.find(codes_in([type(owner)]), lacking, changed)
        for name in flags:
            set_attribute(owner, name, before.get(name, ABSENT))
        return [*lacking, *flags]


def _array(current: Any, array: Any) -> Any:
    fits = type(current) is np.ndarray and (current.shape, current.dtype) == (array.shape, array.dtype)
    if not (fits and current.flags.writeable and current.flags.owndata):
        return array.copy()
    np.copyto(current, array)
    return current
