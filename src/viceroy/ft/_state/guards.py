"""Tells from bytecode which flags say that something has been made, as `started` does here:

    if not started:
        log, started = open(path), True

A restart lacks `log`. If it got `started` back, it would never open that again. A counter, as in
`if step == 0:`, must come back, so what is made under that is never made again.
"""

from __future__ import annotations

import collections
import dis
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

from viceroy.ft._state import liveness

_FILLERS = ("TO_BOOL", "EXTENDED_ARG", "NOP")
_COUNTERS = re.compile("(step|epoch|batch_idx|iteration)$")  # A library's, or a hook's arguments.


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


def _conditions(code: CodeType) -> Iterator[tuple[list[dis.Instruction], dict[bool, tuple[int, int]]]]:
    """Yields each test, with its last instruction first, and the edge that each outcome takes."""
    instructions, ahead = liveness.flow_of(code)
    for index, jump in enumerate(instructions):
        if not jump.opname.startswith("POP_JUMP"):
            continue
        line, test = jump.positions and jump.positions.lineno, []
        for each in reversed(instructions[:index]):
            if each.opcode in dis.hasjrel or (each.positions and each.positions.lineno) != line:
                break
            test += [each] * (each.opname not in _FILLERS)
        jumps_if = jump.opname.endswith("TRUE")
        yield test, {outcome: (index, ahead[index][outcome == jumps_if]) for outcome in (False, True)}


def _only_after(code: CodeType, edge: tuple[int, int]) -> list[dis.Instruction]:
    instructions, ahead = liveness.flow_of(code)
    return [instructions[each] for each in sorted(_reachable(ahead) - _reachable(ahead, edge))]


def _branches(code: CodeType, values: Mapping[str, Any]) -> Iterator[tuple[str, list[dis.Instruction]]]:
    """Yields a name that a condition tests, with the code that its value may keep from running."""
    for test, edges in _conditions(code):
        if any(each.opname == "COMPARE_OP" and each.argval not in ("==", "!=") for each in test):
            continue  # The best score so far is no flag.
        for name in values.keys() & _names(test, "LOAD"):
            is_plain = type(values[name]) is bool and _names(test[:1], "LOAD")[-1:] == [name]
            for edge in [edges[not values[name]]] if is_plain else edges.values():
                yield name, _only_after(code, edge)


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


def _rare_outcome(test: Sequence[dis.Instruction], counter: str) -> bool | None:
    """The one that the test has for only a few values of a rising counter, if there is such a one."""
    last = test[0]
    if any(each.opname == "BINARY_OP" and each.argrepr not in "+-" for each in test):
        return None  # It may come round again.
    if last.opname == "COMPARE_OP":
        is_early = last.argval in ("<", "<=") and test[1].opname.startswith(("LOAD_CONST", "LOAD_SMALL_INT"))
        return True if is_early else {"==": True, "!=": False}.get(last.argval)
    if last.opname == "CONTAINS_OP":
        return not last.arg if test[1].opname == "LOAD_CONST" else None
    return False if _names([last], "LOAD")[-1:] == [counter] else None


def made_once(codes: Iterable[CodeType], names: Collection[str], counters: Collection[str]) -> dict[str, str]:
    """For each of `names` that the code makes only at certain values of a counter, that counter."""
    codes, found, lazy = liveness.with_inner(codes) if names else [], dict[str, str](), set[str]()

    def assigned(region: Sequence[dis.Instruction]) -> list[str]:
        pairs = itertools.pairwise(region)
        return _names((each for before, each in pairs if before.argrepr != "None"), "STORE")

    by_function = collections.defaultdict[str, set[str]](set)
    for code in codes:
        by_function[code.co_name].update(assigned(liveness.flow_of(code)[0]))

    def made_in(region: Sequence[dis.Instruction]) -> set[str]:
        return set(assigned(region)).union(*(by_function[each] for each in _names(region, "LOAD")))

    for code in codes:
        for test, edges in _conditions(code):
            tested = _names(test, "LOAD")
            texts = [each.argval for each in test if each.opname == "LOAD_CONST"]  # As `hasattr` takes.
            for name in (name for name in names if name in tested or name in texts):
                if any(name in made_in(_only_after(code, edge)) for edge in edges.values()):
                    lazy.add(name)
            counter = next(
                (each for each in tested[::-1] if each in counters or _COUNTERS.search(each)), None
            )
            is_of_none = liveness.flow_of(code)[0][edges[True][0]].opname.endswith("NONE")
            if counter and not is_of_none and (outcome := _rare_outcome(test, counter)) is not None:
                made = made_in(_only_after(code, edges[outcome]))
                if made.isdisjoint(tested):  # Or else it is a flag.
                    found |= dict.fromkeys(made.intersection(names), counter)
    return {name: counter for name, counter in found.items() if name not in lazy}
