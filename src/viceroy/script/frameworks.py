"""Attaches an adapter when the script imports its framework, and notices a script that none protects."""

import collections
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Iterable, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from viceroy._base.import_hooks import after_import
from viceroy.ft import protection
from viceroy.ft.group import Group
from viceroy.integrations import Framework


def _numbers(version: str) -> list[int]:
    found = re.match(r"\d+(\.\d+)*", version)
    return [int(part) for part in found[0].split(".")] if found else []


def untested(framework: Framework) -> str | None:
    """Why the installed version gets no adapter, if it gets none."""
    if not framework.oldest or not framework.newest:
        return None
    try:
        version = importlib.metadata.version(framework.distribution)
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed as a package)"
    found, oldest, newest = map(_numbers, (version, framework.oldest, framework.newest))
    if oldest <= found[: len(oldest)] and found[: len(newest)] <= newest:
        return None
    return (
        f"{framework.name} is restored with {framework.distribution} {framework.oldest} to "
        f"{framework.newest}, and this is {version}. Install one of those."
    )


def attach(frameworks: Iterable[Framework], group: Group, on_step: Callable[[], object]) -> None:
    """Before the script. `on_step` is called at the second step of an optimizer that nothing protects."""
    callbacks: dict[str, list[Callable[[], None]]] = collections.defaultdict(list)
    # A script may import a framework that it does not train with, so these are kept until it trains.
    lacks: list[str] = []

    def adapt(framework: Framework) -> None:
        if cause := untested(framework):
            lacks.append(cause)
        else:
            importlib.import_module(framework.adapter).attach()

    for framework in frameworks:
        callbacks[framework.module].append(lambda framework=framework: adapt(framework))  # type: ignore[misc]
    after_import(callbacks)
    _notice_unprotected(group, lacks, on_step)


def _notice_unprotected(group: Group, lacks: Sequence[str], on_step: Callable[[], object]) -> None:
    steps = collections.Counter[int]()

    def before_step(optimizer: object, *_: object) -> None:
        if group.protection or steps[id(optimizer)] > 1:
            return
        steps[id(optimizer)] += 1
        if steps[id(optimizer)] == 1:  # One step may only be meant to make the optimizer's state.
            return
        on_step()
        # One that was protected before this restart is only doing again what came before its loop.
        if not group.told and not group.protected:
            protection.unprotected(
                " ".join(lacks)
                or "It trains in a loop that does not say where it stands. Add ft.Loop, which takes three "
                "lines (see docs/torchrun.md)."
            )

    register_optimizer_step_pre_hook(torch.compiler.disable(before_step))
