"""Notices a script that trains with no `ft.Job` or Manager, so that its replicas share nothing."""

import ast
import collections
import contextlib
import gc
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from viceroy import ft
from viceroy.actor.source import users_files
from viceroy.script.sources import Sources

_MOST_STEPS_BEFORE_IMPORT = 128
_LIBRARIES, _JOINERS = {"viceroy", "torchft"}, {"Job", "Manager", "titan"}


def _names(text: str) -> set[str]:
    """Those that the code imports or uses, and none from its comments."""
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse(text))
        names = (getattr(node, field, None) for node in nodes for field in ("module", "name", "attr", "id"))
        return {part for name in names if isinstance(name, str) for part in name.split(".")}
    return set()


def _may_join(texts: Iterable[str]) -> bool:
    likely = (text for text in texts if any(library in text for library in _LIBRARIES))
    return any(names & _LIBRARIES and names & _JOINERS for names in map(_names, likely))


def _running_code() -> Iterator[str]:
    """The user's modules, and any library that has called the optimizer."""
    callers = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)}
    files = {file for file in callers if not re.search(r"/viceroy/(actor|orchestrator|script)/", file)}
    files.update(file for file in users_files(set(sys.modules)) if file.endswith(".py"))
    return ("".join(linecache.getlines(file)) for file in files)


def _has_real_torchft_manager() -> bool:
    kind = getattr(sys.modules.get("torchft.manager"), "Manager", None)
    return kind is not None and any(issubclass(type(each), kind) for each in gc.get_objects())


class _Watch:
    """Steps before a job are a warm-up only if there is code to make the job."""

    def __init__(self, sources: Sources, on_jobless: Callable[[], None]) -> None:
        self._sources, self._on_jobless = sources, on_jobless
        self._steps = collections.Counter[int]()  # By optimizer.
        self.settled = False

    def on_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if self.settled:
            return
        self._steps[id(optimizer)] += 1
        steps = self._steps[id(optimizer)]
        if steps not in (1, 2, _MOST_STEPS_BEFORE_IMPORT):
            return
        self.settled = _has_real_torchft_manager()
        if self.settled or steps == 1 or _may_join(_running_code()):  # One step makes an optimizer's state.
            return
        launched = (
            (self._sources.text(path) or b"").decode(errors="replace") for path in self._sources.texts
        )
        if steps == _MOST_STEPS_BEFORE_IMPORT or not _may_join(launched):
            self.conclude()

    def conclude(self) -> None:
        if self._steps and not self.settled and not _has_real_torchft_manager():
            self.settled = True
            self._on_jobless()


@contextlib.contextmanager
def watching(sources: Sources, on_jobless: Callable[[], None]) -> Iterator[None]:
    """Around a script. Calls `on_jobless` as soon as that is certain, and at the latest when it ends well."""
    watch, on_join = _Watch(sources, on_jobless), ft.launcher.on_join
    hook = register_optimizer_step_pre_hook(torch.compiler.disable(watch.on_step))

    def joined() -> None:
        watch.settled = True
        hook.remove()
        on_join()

    ft.launcher.on_join = joined
    try:
        yield
        watch.conclude()
    except SystemExit as exit:
        if not exit.code and not isinstance(exit, ft.Stopped):
            watch.conclude()
        raise
    finally:
        hook.remove()
        ft.launcher.on_join = on_join
