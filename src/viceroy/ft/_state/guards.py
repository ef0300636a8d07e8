"""Tells from bytecode which flags say that something has been made, as `started` does here:

    if not started:
        log, started = open(path), True

A restart lacks `log`. If it got `started` back, it would never open that again.
"""

from __future__ import annotations

import collections
import dis
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from viceroy.ft._state import liveness

_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOP")


def _names(instructions: Iterable[dis.Instruction], how: str) -> list[str]:
    return [name for each in instructions for kind, name in liveness.names_in(each) if kind == how]


def _reachable(ahead: Sequence[Sequence[int]], without: tuple[int, int] | None = None) -> set[int]:
    found, waiting = {0}, [0]
    while waiting:
        index = waiting.pop()
        new = {each for each in ahead[index] if (index, each) != without} - found
        found |= new
        waiting += new
    return found


def _branches(code: CodeType, values: Mapping[str, Any]) -> Iterator[tuple[str, list[dis.Instruction]]]:
    """Yields a name that a condition tests, with the code that its value may keep from running."""
    instructions, ahead = liveness.flow_of(code)
    for index, jump in enumerate(instructions):
        if not jump.opname.startswith("POP_JUMP"):
            continue
        line, test = jump.positions and jump.positions.lineno, []  # Its last instruction comes first.
        for each in reversed(instructions[:index]):
            if each.opcode in dis.hasjrel or (each.positions and each.positions.lineno) != line:
                break
            test += [each] * (each.opname not in _FILLERS)
        if any(each.opname == "COMPARE_OP" and each.argval not in ("==", "!=") for each in test):
            continue  # The best score so far is no flag.
        for name in values.keys() & _names(test, "LOAD"):
            edges = ahead[index][:2]
            if type(values[name]) is bool and _names(test[:1], "LOAD")[-1:] == [name]:
                edges = [edges[values[name] != jump.opname.endswith("TRUE")]]
            for edge in edges:
                only_there = _reachable(ahead) - _reachable(ahead, (index, edge))
                yield name, [instructions[each] for each in sorted(only_there)]


def _blocks(code: CodeType, values: Mapping[str, Any]) -> Iterator[tuple[str, list[dis.Instruction]]]:
    """Yields a name that is set to its present truth value, with the code that runs whenever that does."""
    blocks: list[list[dis.Instruction]] = [[]]
    for each in liveness.flow_of(code)[0]:
        blocks += [[]] if each.is_jump_target else []
        blocks[-1].append(each)
        blocks += [[]] if each.opcode in dis.hasjrel else []
    for block in blocks:
        constants = [each.argval for each in block if each.opname == "LOAD_CONST"]
        for name in values.keys() & _names(block, "STORE"):
            if type(values[name]) is bool and any(each is values[name] for each in constants):
                yield name, block


def find(codes: Iterable[CodeType], lacking: Collection[str], values: Mapping[str, Any]) -> dict[str, str]:
    """For each of `values` that guards a `lacking` name in that code, that name.

    Variables and attributes are alike known by their last names.
    """
    values = {name: each for name, each in values.items() if type(each) in (bool, int, str)}
    codes = liveness.with_inner(codes) if lacking and values else []
    stored_by, stores = collections.defaultdict[str, set[str]](set), collections.Counter[str]()
    for code in codes:
        stored = _names(liveness.flow_of(code)[0], "STORE")
        stored_by[code.co_name].update(stored)
        stores.update(stored)
    found = {}
    for code in codes:
        for name, region in itertools.chain(_branches(code, values), _blocks(code, values)):
            stored, loaded = _names(region, "STORE"), _names(region, "LOAD")
            made = set(stored).union(*(stored_by[called] for called in loaded))
            if type(values[name]) is bool:
                made.update(loaded if name in made else ())  # It may fill a list.
            elif name not in stored or stores[name] > stored.count(name) + 1:  # It is a counter.
                continue
            if guarded := made.intersection(lacking):
                found[name] = min(guarded)
    return found
