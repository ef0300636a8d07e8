"""Tells from a frame's bytecode which of its variables it may still read.

A loop's variables hold its last batch and its last activations, which are large and which the next step
replaces unread. Only this tells them from state that is carried on, such as an RNN's.
"""

import bisect
import dis
import functools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import Any

_ON_VARIABLES = re.compile("FAST|NAME|GLOBAL|DEREF|CLOSURE")
_ACCESSES = re.compile("LOAD|STORE|DELETE")
_NEVER_GO_ON = {
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
}
_RUN_AT_ONCE = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")


def accesses_of(instruction: dis.Instruction) -> Iterator[tuple[str, str]]:
    """From Python 3.13, one instruction may name two variables."""
    if _ON_VARIABLES.search(instruction.opname):
        names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        yield from zip(_ACCESSES.findall(instruction.opname), names, strict=False)


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def with_inner(codes: Iterable[CodeType]) -> list[CodeType]:
    """Those, and all that is defined inside them, each once."""
    return list(dict.fromkeys(each for code in codes for each in (code, *with_inner(_inner(code)))))


def names_in(instruction: dis.Instruction) -> list[tuple[str, str]]:
    """As `accesses_of`, with attributes as well as variables."""
    if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
        return [(instruction.opname.partition("_")[0], instruction.argval)]
    return list(accesses_of(instruction))


@functools.lru_cache(256)
def flow_of(code: CodeType) -> tuple[list[dis.Instruction], list[list[int]]]:
    """Its instructions, and the indices of those that may follow each: the next, a jump's, a handler's."""
    bytecode: Any = dis.Bytecode(code)
    instructions: list[dis.Instruction] = list(bytecode)
    offsets = [each.offset for each in instructions]
    index_of = {offset: index for index, offset in enumerate(offsets)}
    ahead = []
    for index, each in enumerate(instructions):
        ahead.append([index + 1] * (each.opname not in _NEVER_GO_ON and index + 1 < len(instructions)))
        ahead[-1] += [index_of[each.argval]] if each.opcode in dis.hasjrel else []
    for entry in bytecode.exception_entries:
        for index in range(bisect.bisect_left(offsets, entry.start), bisect.bisect_left(offsets, entry.end)):
            ahead[index].append(index_of[entry.target])
    return instructions, ahead


@functools.lru_cache(4096)
def globals_used(code: CodeType) -> dict[str, bool]:
    """For each global variable of that code and of the code inside it, whether it is assigned there."""
    found: dict[str, bool] = {}
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            found[each.argval] = found.get(each.argval, False) or each.opname == "STORE_GLOBAL"
    for inner in _inner(code):
        found |= {name: stored or found.get(name, False) for name, stored in globals_used(inner).items()}
    return found


@functools.lru_cache(256)
def assigned(code: CodeType) -> frozenset[str]:
    """The variables that the code itself assigns to."""
    accesses = (access for each in dis.get_instructions(code) for access in accesses_of(each))
    return frozenset(name for how, name in accesses if how == "STORE")


@functools.lru_cache(256)
def _live_after(code: CodeType, offset: int) -> frozenset[str]:
    def read_by(inner: CodeType) -> frozenset[str]:
        return frozenset(globals_used(inner) if code.co_name == "<module>" else inner.co_freevars)

    instructions, ahead = flow_of(code)
    nothing = frozenset[str]()
    reads, writes = [], []
    for each in instructions:
        accesses = list(accesses_of(each)) if each.opname != "LOAD_CLOSURE" else []
        inner = read_by(each.argval) if isinstance(each.argval, CodeType) else nothing
        reads.append(inner | {name for how, name in accesses if how != "STORE"})
        writes.append({name for how, name in accesses if how == "STORE"})
    live, settled = [nothing] * len(instructions), False
    while not settled:
        settled = True
        for index in reversed(range(len(instructions))):
            after = nothing.union(*(live[each] for each in ahead[index]))
            if (before := (after - writes[index]) | reads[index]) != live[index]:
                live[index], settled = before, False
    here = bisect.bisect_right([each.offset for each in instructions], offset) - 1
    # A snapshot is kept only if the loop gets another batch.
    goes_to = ahead[here][:1] if instructions[here].opname == "FOR_ITER" else ahead[here]
    at_any_time = (read_by(each) for each in _inner(code) if each.co_name not in _RUN_AT_ONCE)
    return nothing.union(code.co_freevars, *at_any_time, *(live[each] for each in goes_to))


def live_in(frame: FrameType) -> frozenset[str]:
    """The variables that may be read before they are next assigned, once the frame goes on."""
    return _live_after(frame.f_code, frame.f_lasti)
