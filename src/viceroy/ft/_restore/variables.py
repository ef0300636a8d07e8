"""The state that training changes in the script's own variables, and in whatever those hold."""

from __future__ import annotations

import collections
import ctypes
import functools
import inspect
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from viceroy._base.tensors import local
from viceroy._base.text import say
from viceroy.ft import packing
from viceroy.ft._restore import nodes
from viceroy.ft._restore.audit import Audit
from viceroy.ft._restore.nodes import Look, Lost, Names
from viceroy.ft._restore.watch import Watch, is_left, names_of
from viceroy.ft._state import guards, liveness
from viceroy.ft._state import snapshot as encoding
from viceroy.ft.packing import ABSENT, LEAVES, Merger, Packer

_CLOCK = "<clock>"  # In a state, beside the paths.
_MOST_BYTES = 256 << 20  # Without large tensors and arrays.
_FREE_SECONDS = 0.005  # What a capture may take at each step, unless it has a GPU wait.
_WRITES_THROUGH = sys.version_info >= (3, 13)  # Whether `f_locals` is the frame's own, and no copy.


def _frames() -> dict[str, FrameType]:
    """The script's frames on this thread's stack, under names that are the same at each start."""
    found: dict[str, FrameType] = {}
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        if packing.is_scripts_module(module := frame.f_globals.get("__name__", "")):
            name = module if frame.f_code.co_name == "<module>" else f"{frame.f_code.co_qualname}()"
            if name == module and frame.f_globals is not vars(sys.modules[module]):
                continue  # What started this process was `__main__` before the script.
            while name in found:
                name += "+"
            found[name] = frame
    return found


def _locals(frame: FrameType) -> dict[str, Any]:
    """Python's own copy stays with the frame, where it would keep the last step's tensors alive."""
    found = dict(own := frame.f_locals)
    for name in () if _WRITES_THROUGH else found:
        if type(found[name]) not in LEAVES:
            del own[name]
    return found


def _assign(frame: FrameType, name: str, value: Any) -> None:
    if value is not ABSENT:
        frame.f_locals[name] = value
        if not _WRITES_THROUGH:
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def _of_frame(frame: FrameType) -> Names:
    code = frame.f_code
    given = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    # An argument that the function leaves alone is its caller's variable.
    without = set(given) - liveness.assigned(code) - set(code.co_cellvars)
    return Names(frame, functools.partial(_locals, frame), functools.partial(_assign, frame), without)


def _is_spent(name: str, value: Any, live: frozenset[str]) -> bool:
    """The script may be about to free it, as it does a checkpoint that it has loaded."""
    items = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return name not in live and len(items) < 4096 and any(isinstance(each, Tensor) for each in items)


def _some_of(paths: Sequence[str]) -> str:
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3} more" if len(paths) > 3 else "")


class Variables:
    """Made just before training. It watches the script's modules and frames, and the `models` and `roots`.

    `known` objects are kept by other means, and so are the tensors that `weights` returns. `device` is the
    models'.
    """

    def __init__(
        self,
        models: Sequence[nn.Module],
        roots: Mapping[str, Any],
        known: Iterable[object],
        weights: Callable[[], Mapping[str, Tensor]],
        device: torch.device,
    ) -> None:
        self._weights, self._device = weights, device
        self._known = {id(each): each for each in known}
        frames = _frames()
        self._spaces: dict[str, Names] = {}
        for name in sorted(
            filter(packing.is_scripts_module, list(sys.modules)), key=lambda n: (n[:2] != "__", n)
        ):
            # `multiprocessing` gives the script a second name, unless a restart has imported it earlier.
            if not any(each.owner is sys.modules[name] for each in self._spaces.values()):
                self._spaces[name] = names_of(sys.modules[name], vars(sys.modules[name]))
        arguments: dict[str, Any] = {}
        for name, frame in frames.items():
            if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                node = self._spaces[name] = _of_frame(frame)
                arguments |= {f"{name}.{k}": v for k, v in _locals(frame).items() if k not in node.first}
            if name in self._spaces:
                node, live = self._spaces[name], liveness.live_in(frame)
                node.take_for_new({k for k, v in node.first.items() if _is_spent(k, v, live)})
        named = {f"model{index or ''}": model for index, model in enumerate(models)}
        self._watch = Watch(
            {**named, **self._spaces, **arguments, **roots},
            known=self._known.values(),
            models=models,
            weight_name=self._weight_names(),
        )
        self._frames = {name: id(frame) for name, frame in frames.items() if name.endswith(("()", "+"))}
        self._said: set[str] = set()
        self._examined: set[tuple[str, str]] = set()
        self._audit = Audit(self._watch.sampled)
        self._costs = collections.deque([self._audit.seconds], 3)
        if paths := self._watch.unwalked:
            self._note(
                f"the script has too many objects to watch, so a change in {_some_of(paths)} is not restored"
            )
        if paths := self._audit.unread:
            self._note(
                f"only a sample of {_some_of(paths)} is watched, so a change to a few entries is not restored"
            )
        if paths := self._audit.costly:
            self._note(
                f"each snapshot reads all of {_some_of(paths)} to look for changes, so snapshots are rarer. "
                "Give ft.leave_out the name of any that training never changes"
            )

    def _weight_names(self) -> Callable[[Tensor], str | None]:
        def key(tensor: Tensor) -> object:
            return tensor.data_ptr(), tensor.shape, tensor.dtype

        names = functools.cache(lambda: {key(local(each)): name for name, each in self._weights().items()})
        return lambda tensor: names().get(key(tensor)) if tensor.dim() and tensor.numel() else None

    def _enter_frames(self) -> Iterator[str]:
        """Yields the paths of the nodes that it has added for functions that were called since the start."""
        frames = _frames()
        for name in [name for name, was in self._frames.items() if id(frames.get(name)) != was]:
            del self._frames[name]  # It has returned.
            self._watch.nodes.pop(name, None)
        for name, frame in frames.items():
            if name not in self._watch.nodes and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                self._watch.nodes[name] = (node := _of_frame(frame)), ""
                node.take_for_new(set(node.first))
                yield name
            if (entry := self._watch.nodes.get(name)) and isinstance(entry[0], Names):
                entry[0].live = liveness.live_in(frame)

    def _in_frames(self, work: Callable[[], Any]) -> Any:
        added = list(self._enter_frames())
        try:
            return work()
        finally:
            for name in added:
                del self._watch.nodes[name]

    @property
    def cost(self) -> float:
        """The seconds that `capture` takes. It is the least of the last few, since any may meet a pause."""
        return min(self._costs)

    @property
    def free_seconds(self) -> float:
        """How much of `cost` is too little to count."""
        return _FREE_SECONDS if self._audit.gpu_wait is None else 0.0

    def _packer(self) -> Packer:
        return Packer(self._known, self._watch.paths, self._weight_names(), [], self._device)

    def capture(self) -> tuple[bytes, list[Tensor]]:
        """Returns plain data, and the large tensors that it refers to. Raises `Lost` with the whole cause."""
        began = time.monotonic()
        for name in self._audit.run(self._packer):
            self._say(True, name, "it is in a long tuple, or in a container that is too large to keep")
        packer = self._packer()
        packer.limit = _MOST_BYTES
        try:
            state = self._in_frames(lambda: self._watch.pack(packer, Look.THOROUGH, float("inf")))
        except Lost as lost:
            raise Lost(
                f"training takes items from the iterator {lost}, whose position Python cannot save. "
                "Choose the items by the number of the step"
            ) from None
        except packing.TooLarge as path:
            raise Lost(
                f"what training has changed in {path} and its like has grown past {_MOST_BYTES >> 20} MiB of "
                "small objects. Keep it in one tensor or array, or keep a cache with functools.cache"
            ) from None
        cost = time.monotonic() - began - (self._audit.gpu_wait or 0.0)
        if packer.gaps:
            self._note_what_is_made_once(state)
        for name, size in self._watch.notable.items():
            self._note(
                f"{name} adds {size >> 20:,} MiB to each snapshot, since training has changed it", name
            )
        if packer.has_gpu_tensors:  # The time for which the GPU has other work is no cost of this.
            torch.cuda.current_stream(self._device if self._device.type == "cuda" else None).synchronize()
        began = time.monotonic()
        encoded = encoding.encode(state | {_CLOCK: packer.clock})
        self._costs.append(cost + time.monotonic() - began)
        return encoded, packer.large or []

    def load(self, encoded: bytes, large: Sequence[Tensor], is_last: bool) -> None:
        """The last call is made where the snapshot was taken. It says what is not restored."""
        state = encoding.decode(encoded)

        clock = state.pop(_CLOCK, None)

        def load() -> None:
            for path, packed in state.items():
                if path not in self._watch.nodes:
                    self._say(is_last, path, "the restarted script does not have it")
                elif is_left(packed):
                    self._say(
                        is_last, self._watch.nodes[path][1], "it opens files or fills a cache as it is read"
                    )
            merger = Merger(self._watch.objects, self._weights, large, device=self._device, clock=clock)
            paths = merger.with_files(lambda: self._watch.load(merger, state))
            incomplete = {path: self._watch.nodes[path][0] for path in paths}
            for path, node in incomplete.items():
                for name in (
                    [f"{path}.{each}" for each in node.lacking] if isinstance(node, Names) else [path]
                ):
                    self._say(is_last, name, packing.CANNOT_BE_MADE)
            if incomplete:
                holes = {id(each.container) for each in incomplete.values() if isinstance(each, nodes.Items)}
                self._take_back_flags(state, holes, is_last)
            for path, node, packed in self._namespaces(state) if is_last else ():
                for name, counter in self._made_once(node, node.stale(packed), state).items():
                    self._say(True, f"{path}.{name}", packing.CANNOT_BE_MADE)
                    node.put(name, packing.Missing(f"{path}.{name}", counter))

        self._in_frames(load)

    def _namespaces(self, state: Mapping[str, Any]) -> Iterator[tuple[str, Names, dict[str, Any]]]:
        for path, packed in state.items():
            if type(packed) is dict and isinstance(node := self._watch.nodes.get(path, [None])[0], Names):
                yield path, node, packed

    def _made_once(self, node: Names, names: Sequence[str], state: Mapping[str, Any]) -> dict[str, str]:
        """Those of the names that only certain values of a counter make, each with that counter."""
        if not names:
            return {}
        codes: list[CodeType] = [code for code, cells in self._watch.closures if node in cells]
        if isinstance(owner := node.owner, FrameType):
            codes.append(owner.f_code)
        elif isinstance(owner, ModuleType):
            codes += [each.f_code for each in _frames().values() if each.f_globals is vars(owner)]
            codes += packing.codes_in(list(vars(owner).values()))
        elif not isinstance(owner, CellType):  # The loop may set its attributes too.
            codes += [*packing.codes_in([owner, type(owner)]), *(each.f_code for each in _frames().values())]
        changed = (each for _, _, packed in self._namespaces(state) for each in packed.items())
        return guards.made_once(codes, names, {name for name, each in changed if type(each) is int})

    def _note_what_is_made_once(self, state: Mapping[str, Any]) -> None:
        """The run stays protected, since the script may not need it after a fault, as with a profiler."""
        for path, node, packed in self._namespaces(state):
            new = [name for name in node.opaque(packed) if (path, name) not in self._examined]
            self._examined.update((path, name) for name in new)
            for name, counter in self._made_once(node, new, state).items():
                why = packing.made_too_rarely(f"{path}.{name}", counter)
                self._note(f"{why}. Otherwise the run fails if the script uses it after a fault")

    def _take_back_flags(self, state: Mapping[str, Any], holes: set[int], is_last: bool) -> None:
        """Code that makes something at its first use may note that in a flag, and must now do it again.

        `holes` are the ids of the containers that lack items.
        """
        spaces = {node: path for path, (node, _) in self._watch.nodes.items() if isinstance(node, Names)}
        loaded = {node: state[path] for node, path in spaces.items() if type(state.get(path)) is dict}
        scopes = [([code], cells, False) for code, cells in self._watch.closures]
        for node in loaded:
            owner, is_main = node.owner, spaces[node] == "__main__"
            if isinstance(owner, FrameType):
                scopes.append(([owner.f_code], [node], False))
            elif isinstance(owner, ModuleType):
                codes = [each.f_code for name, each in _frames().items() if name == spaces[node]]
                scopes.append(([*codes, *packing.codes_in(list(vars(owner).values()))], [node], not is_main))
            elif not isinstance(owner, CellType):  # Any code may test its flags, so they all count.
                scopes.append((packing.codes_in([owner, type(owner)]), [node], True))
        for codes, members, all_flags in scopes:
            lacking = [name for node in members for name in (*node.lacking, *node.holding(holes))]
            for node in filter(loaded.__contains__, members) if lacking else ():
                flags = {
                    name: lacking[0]
                    for name, each in loaded[node].items()
                    if all_flags and type(each) is bool
                }
                for name, made in (flags | guards.find(codes, lacking, loaded[node])).items():
                    node.take_back(name)
                    self._say(is_last, f"{spaces[node]}.{name}", f"it may say that {made} has been made")

    def _note(self, text: str, about: str = "") -> None:
        """For what all ranks are likely to find alike."""
        if os.environ.get("RANK", "0") == "0" and (key := f"note {about or text}") not in self._said:
            self._said.add(key)
            say(text)

    def _say(self, now: bool, path: str, why: str) -> None:
        if now and path not in self._said:
            self._said.add(path)
            packing.say_not_restored(path, why)
