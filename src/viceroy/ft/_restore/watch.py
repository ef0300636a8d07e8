"""Finds what has changed in a script's own objects, and puts that into those of a restarted script.

It walks from some roots, before training, and gives each object a path that is the same at each start. Only
changes are kept, so the rest, such as a folder's name or a setting for `--resume`, is each start's own.
It passes through a library's objects only on the way from a loader to its datasets and transforms.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, Sampler

from viceroy._base.tensors import local
from viceroy.ft import packing
from viceroy.ft._restore import nodes
from viceroy.ft._restore.nodes import Look, Names, Node
from viceroy.ft._state import generators, liveness
from viceroy.ft.packing import ABSENT, LEAVES, Merger, Packer, attributes_of, is_scripts_class

LEFT = ("left",)
"""In place of the changes of a part of the data that has opened a file or filled a cache."""

_OF_ANY_MODULE = frozenset(vars(nn.Module()))
# They note in their attributes what they have set up so far.
_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "OptimizedModule", "DeepSpeedEngine")
_MOST_OBJECTS = 20_000
_MOST_WALKED_ITEMS, _MOST_WALKED_SAMPLES = 1024, 32  # Of one container. The second is for the data.
_SAMPLED_ITEMS, _MOST_IN_A_SAMPLE = 4, 32  # Of a longer one.
_MOST_HOPS = 8  # Through a library's objects.
_MOST_COPIED_BYTES = 128 << 20
_MOST_GLANCES = 64  # The values of further tensors are read only in a thorough look.
_CACHE_BYTES = 1 << 20
_NOTABLE_BYTES = 64 << 20

# Watches share their nodes, so that a later one compares with what the object was before training too.
_nodes: weakref.WeakValueDictionary[object, Node] = weakref.WeakValueDictionary()


def is_left(packed: Any) -> bool:
    """Also for a LEFT that has been encoded."""
    return type(packed) is tuple and packed == LEFT


def forget() -> None:
    """Later watches compare with what the objects are by then."""
    _nodes.clear()


def _node(key: object, make: Callable[[], Any]) -> Any:
    """A node holds its object, so no other gets that id meanwhile."""
    if (node := _nodes.get(key)) is None:
        node = _nodes[key] = make()
    return node


def names_of(owner: Any, space: dict[str, Any], only: Collection[str] | None = None) -> Names:
    """For a module's globals, or another dict of names."""

    def assign(name: str, value: Any) -> None:
        space.pop(name) if value is ABSENT else space.update({name: value})

    return Names(owner, lambda: space, assign, only=only)


def _attributes(owner: Any, kind: type[Names] = Names) -> Names:
    without = _OF_ANY_MODULE if isinstance(owner, nn.Module) else ()
    read, assign = functools.partial(attributes_of, owner), functools.partial(packing.set_attribute, owner)
    return kind(owner, read, assign, without)


def _of_class(kind: type) -> Names:
    def assign(name: str, value: Any) -> None:
        delattr(kind, name) if value is ABSENT else setattr(kind, name, value)

    return Names(kind, lambda: vars(kind), assign)


def _in_cell(name: str, cell: CellType) -> dict[str, Any]:
    try:
        return {name: cell.cell_contents}
    except ValueError:
        return {}


def _of_cell(name: str, cell: CellType) -> Names:
    def assign(_: str, value: Any) -> None:
        delattr(cell, "cell_contents") if value is ABSENT else setattr(cell, "cell_contents", value)

    return Names(cell, functools.partial(_in_cell, name, cell), assign)


@dataclass(frozen=True)
class _Place:
    path: str
    is_own: bool = True
    """False inside a library's object, whose containers and tensors are its own business."""
    part: str = ""
    """In the data: the path of the dataset, sampler or other object that it belongs to."""
    hops: int = 0
    in_dataset: bool = False
    has_share: bool = False
    """Whether it is inside a container for whose items room has been set aside."""

    def at(self, step: str, **changes: Any) -> _Place:
        return replace(self, path=self.path + step, **changes)


_Children = Iterator[tuple[_Place, Any]]


def _loaded_by(roots: Iterable[Any]) -> set[int]:
    """The ids of the datasets and collators of the loaders among the roots and their variables."""
    values = (each for root in roots for each in (root.first.values() if type(root) is Names else [root]))
    loaders = [attributes_of(each) for each in values if issubclass(type(each), DataLoader)]
    loaders += [attributes_of(each["base_dataloader"]) for each in loaders if "base_dataloader" in each]
    return {id(each[name]) for each in loaders for name in ("dataset", "collate_fn") if name in each}


def _pack_data(node: Node, packer: Packer, look: Look, most: float, may_be_lazy: bool) -> Any:
    most = min(most, _CACHE_BYTES) if type(node) is nodes.Items and node.began_empty else most
    mark, gaps = packer.mark(), packer.gaps
    with contextlib.suppress(packing.TooLarge), packer.within(most):
        if may_be_lazy and type(node) is Names:
            with packer.within(_CACHE_BYTES):
                for value in node.filled():
                    packer(value)
        packed = node.pack(packer, look)
        if packer.gaps == gaps:
            return packed
    packer.go_back(mark)
    return LEFT


def _count_inside(values: Iterable[Any], most: int) -> int:
    """About how many nodes a walk of them would make. It stops counting beyond `most`."""
    waiting, seen = [each for each in values if type(each) not in LEAVES], set[int]()
    while waiting and len(seen) <= most:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        kind: Any = type(value)
        inside: Iterable[Any] = ()
        if issubclass(kind, dict | list | tuple | collections.deque):
            inside = dict.values(value) if issubclass(kind, dict) else value
        elif is_scripts_class(kind) and not issubclass(kind, type | nn.Module):
            inside = attributes_of(value).values()
        waiting += (each for each in itertools.islice(inside, _MOST_WALKED_ITEMS) if type(each) not in LEAVES)
    return len(seen)


class Watch:
    """`known` objects are kept by other means. The modules of `models` have their tensors kept so.

    `weight_name` is that of a `Packer`. A watch of `data` has a loader's parts as its roots.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        *,
        data: bool = False,
        known: Iterable[object] = (),
        models: Iterable[nn.Module] = (),
        weight_name: Callable[[Tensor], str | None] = lambda tensor: None,
        room: int = _MOST_OBJECTS,
    ) -> None:
        self._data, self._weight_name = data, weight_name
        self._known = {id(each): each for each in known}
        self._modules = {id(each): each for model in models for each in model.modules()}
        self.nodes: dict[str, tuple[Node, str]] = {}
        """By path, with the part of the data that each belongs to."""
        self.objects: dict[str, Any] = {}
        """By path."""
        self.paths: dict[int, str] = {}
        """By id."""
        self.sampled: dict[str, tuple[Any, nodes.Items | nodes.Values | None]] = {}
        """By path, the objects in which `pack` may miss a change, with their nodes."""
        self.closures: list[tuple[CodeType, list[Names]]] = []
        """The script's, with the nodes of their cells."""
        self.unwalked: list[str] = []
        """The paths at which the walk has run out of room."""
        self.notable: dict[str, int] = {}
        """By path, the bytes of whatever has added many to a packed state."""
        self._in_datasets: set[str] = set()
        self._to_share = room // 2  # Among long containers, so that they leave room for deeper objects.
        self._room, self._may_copy = room + 4 * len(self._modules), _MOST_COPIED_BYTES
        self._glances = _MOST_GLANCES
        self._seen: set[tuple[int, bool]] = set()  # Each id, with whether its place was the script's own.
        self._loaded = _loaded_by(roots.values())
        self._walk((_Place(path, part=path * data), root) for path, root in roots.items())

    # The walk

    def _walk(self, start: Iterable[tuple[_Place, Any]]) -> None:
        waiting, seen = collections.deque(start), self._seen
        while waiting and self._room > 0:
            place, value = waiting.popleft()
            if type(value) in LEAVES or (id(value), True) in seen or (id(value), place.is_own) in seen:
                continue
            seen.add((id(value), place.is_own))
            if id(value) in self._loaded:  # The script may have a shorter way to it than through the loader.
                place = replace(place, part=place.path, is_own=True, in_dataset=True)
            if isinstance(value, Names):
                waiting += self._names(place, value)
                continue
            if place.is_own:
                self._note(place, value)
            waiting += (each for each in self._visit(place, value) if type(each[1]) not in LEAVES)
        self.unwalked = [
            place.path
            for place, value in waiting
            if type(value) not in LEAVES and (id(value), True) not in seen
        ]

    def _note(self, place: _Place, value: Any) -> None:
        self.objects[self.paths.setdefault(id(value), place.path)] = value

    def _add(self, place: _Place, node: Node) -> bool:
        """Returns whether it is new to this watch."""
        if id(node) in self.paths:
            return False
        self.paths[id(node)], self.nodes[place.path] = place.path, (node, place.part)
        self._room -= 1
        if place.in_dataset:
            self._in_datasets.add(place.path)
        return True

    def _names(self, place: _Place, node: Names) -> _Children:
        if self._add(place, node):
            # Or else the walk would come to them by another way, such as a loader's attribute.
            self._seen.update((id(each), True) for each in node.left_out())
            for name, value in node.held():
                yield place.at(f".{name}", is_own=type(node) is Names), value

    def _visit(self, place: _Place, value: Any) -> _Children:
        kind: Any = type(value)
        is_known = id(value) in self._known
        if kind in generators.KINDS:
            if not is_known and (place.is_own or place.part):
                self._note(place, value)
                self._add(place, _node(id(value), lambda: nodes.Generator(value)))
        elif issubclass(kind, Tensor) or kind is np.ndarray:
            if place.is_own and not is_known:
                self._values(place, value)
        elif issubclass(kind, dict | list | tuple | set | collections.deque | bytearray):
            yield from self._container(replace(place, is_own=False) if is_known else place, value)
        elif kind is FunctionType:
            yield from self._function(place, value)
        elif kind in (MethodType, staticmethod, classmethod):
            yield place.at(".__func__", is_own=False), value.__func__
            yield place.at(".__self__", is_own=False), getattr(value, "__self__", None)
        elif kind is functools.partial:
            yield place.at(".func", is_own=False), value.func
            is_own = type(value.func) is FunctionType and packing.is_scripts_module(value.func.__module__)
            arguments = {**dict(enumerate(value.args)), **value.keywords}
            yield from ((place.at(f"({name})", is_own=is_own), each) for name, each in arguments.items())
        elif issubclass(kind, type):
            yield from self._classes(place, value)
        elif packing.is_iterator(value):
            self._iterator(place, value)
        elif not issubclass(kind, ModuleType | enum.Enum):
            yield from self._object(place, value, is_known)

    def _values(self, place: _Place, value: Any) -> None:
        if isinstance(value, Tensor):
            value = local(value)
            if not packing.has_bytes(value) or self._weight_name(value):
                return
            if self._data and (not value.is_cpu or value.is_shared() or isinstance(value, nn.Parameter)):
                return
        elif value.dtype.kind not in "biufc" or not value.flags.writeable or packing.is_mapped(value):
            return
        node = _node(id(value), lambda: nodes.Values(value, self._may_copy > 0, self._glances > 0))
        self._glances -= 1
        self._may_copy -= node.copied_bytes * self._add(place, node)
        if node.is_sampled():
            self.sampled[place.path] = value, node

    def _iterator(self, place: _Place, value: Any) -> None:
        if place.is_own and nodes.Count.fits(value):
            self._add(place, _node(id(value), lambda: nodes.Count(value)))
        elif place.is_own and not place.part:  # A cursor reads the data's own again.
            self._add(place, _node(id(value), lambda: nodes.Position(value)))

    def _container(self, place: _Place, value: Any) -> _Children:
        items: Iterable[tuple[Any, Any]]
        node = None
        if place.is_own and not isinstance(value, tuple):
            node = _node(id(value), lambda: nodes.Items(value))
            self._add(place, node)
            items = node.first_items()
        else:
            self._room -= 1
            items = dict.items(value) if isinstance(value, dict) else enumerate(value)
        first = list(itertools.islice(items, _MOST_WALKED_ITEMS + 1))
        is_flat = isinstance(value, set | bytearray)
        is_long = len(first) > (_MOST_WALKED_SAMPLES if place.part else _MOST_WALKED_ITEMS)
        if place.is_own and not (is_long or is_flat or place.has_share) and len(first) > _MOST_WALKED_SAMPLES:
            count = _count_inside((each for _, each in first), share := self._to_share // 2)
            is_long, place = count > share, replace(place, has_share=True)
            self._to_share -= 0 if is_long else count
        if (
            place.is_own
            and is_long
            and (node.is_sampled() if node else not LEAVES.issuperset(map(type, value)))
        ):
            self.sampled[place.path] = value, node
        if is_flat:
            return
        if is_long:
            if node and node.inner is None:  # If one of these changes, the container is kept whole.
                node.inner = []
                node.inner = self._inside([each for _, each in first[:: len(first) // _SAMPLED_ITEMS]])
            return
        for index, (key, each) in enumerate(first):
            if type(each) not in LEAVES:
                yield place.at(f"[{key!r}]" if type(key) is str else f"[{index}]"), each
            if type(key) not in LEAVES:
                yield place.at(f".keys()[{index}]"), key

    def _inside(self, items: list[Any]) -> list[Node]:
        known = [*self._known.values(), *self._modules.values()]
        inner = Watch({"": items}, known=known, weight_name=self._weight_name, room=_MOST_IN_A_SAMPLE)
        found = (node for node, _ in inner.nodes.values() if getattr(node, "inner", None) is None)
        return [node for node in found if type(node) is not nodes.Generator]

    def _function(self, place: _Place, function: FunctionType) -> _Children:
        code, space = function.__code__, function.__globals__
        is_own = packing.is_scripts_module(space.get("__name__"))
        if not is_own and place.hops >= _MOST_HOPS:
            return
        place = replace(place, is_own=is_own, hops=0 if is_own else place.hops + 4)
        cells = []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if is_own and name != "__class__":
                cells.append(_node(id(cell), functools.partial(_of_cell, name, cell)))
                yield place.at(f".<{name}>"), cells[-1]
            else:  # A decorator holds the script's function.
                yield place.at(f".<{name}>", is_own=False), _in_cell(name, cell).get(name)
        if not is_own:
            return
        self.closures += [(code, cells)] if cells else []
        yield place.at(".__defaults__"), function.__defaults__
        if vars(function):
            yield place, _node(id(function), lambda: _attributes(function))
        if place.part:  # A loader's workers have globals of their own, and a cursor must rewind them.
            used = liveness.globals_used(code)
            place = replace(place, path=str(space.get("__name__")))
            yield from ((place.at(f".{name}"), space.get(name)) for name in used if not used[name])
            for name in (name for name in used if used[name]):
                make = functools.partial(names_of, function, space, [name])
                yield place.at(f".<{name}>"), _node((id(space), name), make)

    def _classes(self, place: _Place, kind: type) -> _Children:
        for base in () if issubclass(kind, enum.Enum) else kind.__mro__:
            if packing.is_scripts_module(base.__module__):
                path = f"<{base.__module__}.{base.__qualname__}>"
                if id(node := _node(id(base), functools.partial(_of_class, base))) not in self.paths:
                    while path in self.nodes:
                        path += "+"
                    yield from self._names(_Place(path, part=place.part, in_dataset=place.in_dataset), node)
                    methods = (each for each in vars(base).items() if each[0].startswith("__"))
                    for name, each in methods:
                        if type(each) is FunctionType:
                            yield _Place(f"{path}.{name}", part=place.part), each

    def _object(self, place: _Place, value: Any, is_known: bool) -> _Children:
        kind: Any = type(value)
        is_scripts, is_module = is_scripts_class(kind), issubclass(kind, nn.Module)
        is_data = issubclass(kind, DataLoader | Dataset | Sampler)
        if is_data or place.part:
            if issubclass(kind, Optimizer) or (not is_scripts and place.hops >= _MOST_HOPS):
                return
            in_dataset = issubclass(kind, Dataset) if is_data else place.in_dataset
            place = replace(place, part=place.path, in_dataset=in_dataset)
        is_held = id(value) in self._modules or (place.is_own and not place.part)
        is_own = is_scripts or (is_held and not is_data and hasattr(kind, "load_state_dict"))
        if is_known or kind.__name__ in _WRAPPERS or issubclass(kind, DataLoader):
            is_own = False
        elif not is_own and not place.part:
            return
        place = replace(place, is_own=is_own, hops=0 if is_own else place.hops + 1)
        if is_own:
            self._note(place, value)
            yield from self._names(place, _node(id(value), lambda: _attributes(value)))
        elif place.part and not issubclass(kind, DataLoader):
            yield from self._names(place, _node(id(value), lambda: _attributes(value, nodes.GeneratorNames)))
        else:
            for name, each in list(attributes_of(value).items()):
                if name in packing.left_out:  # A loader's sampler holds its dataset too.
                    self._seen.add((id(each), True))
                elif not (is_module and name in _OF_ANY_MODULE):
                    yield place.at(f".{name}", is_own=is_scripts and packing.is_iterator(each)), each
        if is_module:
            yield from self._module(place, value, is_held)
        if is_scripts:
            yield from self._classes(place, kind)

    def _module(self, place: _Place, module: nn.Module, is_held: bool) -> _Children:
        fields = vars(module)
        for name, child in fields["_modules"].items():
            yield place.at(f".{name}", is_own=is_held and id(module) not in self._known), child
        for name in ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks"):
            yield place.at(f".{name}", is_own=False), fields[name] or None
        if self._data or not is_held or (id(module) in self._known and id(module) not in self._modules):
            return
        if buffers := fields["_buffers"]:  # One that is a cache gets another shape.
            self._add(place.at(".buffers"), _node(id(buffers), lambda: names_of(module, buffers)))
        if id(module) not in self._modules:
            for name, tensor in (fields["_parameters"] | buffers).items():
                yield place.at(f".{name}", is_own=True), tensor

    # Its state

    def pack(self, packer: Packer, look: Look, most_of_data: float) -> dict[str, Any]:
        """The changes by path. Raises `nodes.Lost` for an iterator, or `packing.TooLarge`, with the path.

        A part of the data is LEFT if its changes hold something opaque, or more than that many bytes, or if
        it has filled a cache. Only its generators are kept then, since the rest may describe what is missing.
        With no such limit, an attribute that a dataset has filled since the start counts as a cache.
        """
        state, left = {}, set()
        for path, (node, part) in self.nodes.items():
            packer.iterators.clear()
            packer.with_files = not part  # A dataset may have thousands open, and opens them again itself.
            before = packer.size + packer.large_size
            try:
                if part:
                    may_be_lazy = most_of_data == float("inf") and path in self._in_datasets
                    packed = _pack_data(node, packer, look, most_of_data, may_be_lazy)
                else:
                    packed = node.pack(packer, look)
            except packing.TooLarge:
                raise packing.TooLarge(path) from None
            if packer.iterators and not part and any(map(nodes.stands_alone, packer.iterators)):
                raise nodes.Lost(f"{path}.{node.with_iterator}".rstrip("."))
            if packed is LEFT:
                left.add(part)
            elif packed is not None:
                state[path] = packed
                if (size := packer.size + packer.large_size - before) > _NOTABLE_BYTES:
                    self.notable[f"{path}.{node.largest}".rstrip(".")] = size
        for path, (node, part) in self.nodes.items() if left else ():
            if part in left and type(node) not in (nodes.Generator, nodes.GeneratorNames):
                state[path] = LEFT
        return state

    def load(self, merger: Merger, state: Mapping[str, Any]) -> list[str]:
        """What `state` lacks goes back to what it was at first. Returns the paths that are not whole."""
        incomplete = []
        for path, (node, _) in self.nodes.items():
            if not is_left(packed := state.get(path)):
                gaps = merger.gaps
                node.load(merger, packed)
                incomplete += [path] * (merger.gaps > gaps)
        return incomplete
