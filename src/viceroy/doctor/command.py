"""Prints the report and the self-test."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import Any

import viceroy.actor
from viceroy import gpu
from viceroy._base.usage import UsageError
from viceroy.doctor import report, self_test, training


def _report() -> int:
    problems = 0
    for title, section in report.SECTIONS.items():
        print(title)
        for text, remedy, serious in section():
            print(f"  {'Problem: ' if serious else ''}{text}", flush=True)
            if remedy:
                print(f"    -> {remedy}")
            problems += serious
    return problems


def _self_test(trials: Iterable[self_test.Trial]) -> int:
    print("Self-test")
    failures = 0
    for title, trial in trials:
        print(f"  {title}: ", end="", flush=True)
        try:
            print(f"ok, {trial()}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAILED\n{textwrap.indent(str(error) or repr(error), '    ')}", flush=True)
    return failures


def run_across(launch: dict[str, Any]) -> int:
    """Runs the self-test on two nodes. This machine, which may be only a login node, is not examined."""
    title = f"A kill and a heal across two nodes, by {launch['launcher']}"
    return _self_test([(title, lambda: training.heal_across_nodes(launch))])


def run(with_self_test: bool) -> int:
    """Prints the report, and the self-test if it is wanted. Returns the exit status."""
    try:
        gpu.platform()
    except ValueError as error:
        raise UsageError(f"{error}.") from None
    viceroy.actor.unhandled_fault_hook = lambda failure: None  # The call that fails says why.
    with viceroy.config.configured(preload_torch=False):
        problems = _report() + (_self_test(self_test.trials()) if with_self_test else 0)
    print(f"{problems} problem{'s' * (problems > 1)}." if problems else "No problems.")
    return 1 if problems else 0
