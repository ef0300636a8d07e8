"""A handle to one span of a process's memory."""

from __future__ import annotations

import operator
import sys
from typing import Any

from viceroy import _core
from viceroy.actor import context

from . import _engine
from ._engine import Part, Transfer, engine
from ._local import HOST, Local, locate

_NOWHERE = Local(0, 0, HOST, None)


def nothing() -> None:
    return None


class RDMABuffer:
    """Registers contiguous memory, without copying it, and pickles to a handle that any actor can use.

    The memory is kept until `drop`, or until the actor that registered it ends. A buffer that was never
    pickled is also dropped when it is forgotten.
    """

    _unshared: tuple[_core.Endpoint, object] | None = None

    def __init__(self, data: Any) -> None:
        local = locate(data)
        if local.size == 0:
            raise ValueError("cannot register memory of size zero")
        current, actor = engine(), context().actor_instance
        if current.backend == "none":
            problems = "; ".join(_core.describe_cards()["problems"]) or "no RDMA card is in use"
            raise RuntimeError(f"there is no RDMA backend: {problems}, and TCP is not allowed")
        current.will_use(local.device)
        endpoint, self._address, self._credentials = current.exporter(actor.actor_id.addr)
        self._key, self._slot_version = endpoint.export_region(
            local[:3], local.current_stream(), local.writable, local.keep
        )
        self._unshared = endpoint, current.process
        self._size, self._skew, self._writable = local.size, local.address % 8, local.writable
        self._owner, self._backend = sys.intern(str(actor.actor_id)), current.backend
        self._peer = _engine.peer(self._address, self._credentials)
        _engine.withdraw_at_actor_end(actor, endpoint, self._key, self._slot_version)

    def size(self) -> int:
        """In bytes."""
        return self._size

    @property
    def owner(self) -> str:
        """The id of the actor that made it."""
        return self._owner

    @property
    def backend(self) -> str:
        """Its owner's `get_rdma_backend()`. A transfer's `transport` says what was really used."""
        return self._backend

    def read_into(self, dst: Any, *, offset: int | None = None, timeout: float = 60) -> Transfer[None]:
        """Copies the whole buffer to the start of `dst`. With a byte `offset`, fills `dst` from there."""
        return engine().submit([self._read(dst, offset)], timeout, nothing)

    def write_from(self, src: Any, *, offset: int = 0, timeout: float = 60) -> Transfer[None]:
        """Copies all of `src` into the buffer, from `offset` bytes on."""
        return engine().submit([self._write(src, offset)], timeout, nothing)

    def fetch_add(self, add: int, *, offset: int = 0, timeout: float = 60) -> Transfer[int]:
        """Adds to the int64 at `offset`, and gives its old value."""
        return self._atomic_alone(_core.FETCH_ADD, offset, add, 0, timeout)

    def compare_and_swap(
        self, compare: int, swap: int, *, offset: int = 0, timeout: float = 60
    ) -> Transfer[int]:
        """Sets the int64 at `offset` to `swap` if it equals `compare`, and gives its old value."""
        return self._atomic_alone(_core.COMPARE_SWAP, offset, swap, compare, timeout)

    def drop(self, *, timeout: float = 60) -> Transfer[None]:
        """Later transfers through any copy fail. Ready when earlier ones can no longer touch the memory."""
        return engine().submit(self._drop(), timeout, nothing)

    def _read(self, dst: Any, offset: int | None) -> Part:
        local = _destination(dst)
        if offset is not None:
            return Part(_core.READ, self, self._checked(offset, local.size), local, local.size)
        if local.size < self._size:
            raise ValueError(f"the destination has {local.size} bytes, but the buffer has {self._size}")
        return Part(_core.READ, self, 0, local, self._size)

    def _write(self, src: Any, offset: int) -> Part:
        local = locate(src)
        return Part(_core.WRITE, self, self._checked(offset, local.size, changes=True), local, local.size)

    def _atomic(self, verb: int, dst: Any, offset: int, operand: int, expected: int) -> Part:
        local, offset = _destination(dst), self._checked(offset, 8, changes=True)
        if (self._skew + offset) % 8:
            raise ValueError(
                f"an atomic needs an address that is a multiple of 8, and offset {offset} is not at one"
            )
        if local.size < 8:
            raise ValueError(f"the old value takes 8 bytes, but the destination has {local.size}")
        return Part(verb, self, offset, local, 8, _word(operand), _word(expected))

    def _atomic_alone(
        self, verb: int, offset: int, operand: int, expected: int, timeout: float
    ) -> Transfer[int]:
        old = bytearray(8)
        part = self._atomic(verb, old, offset, operand, expected)
        return engine().submit([part], timeout, lambda: int.from_bytes(old, "little", signed=True))

    def _drop(self) -> list[Part]:
        return [Part(verb, self, 0, _NOWHERE, 0) for verb in (_core.WITHDRAW, _core.AWAIT_VERSION)]

    def _checked(self, offset: int, size: int, changes: bool = False) -> int:
        offset = operator.index(offset)
        if not 0 <= offset <= self._size - size:
            raise ValueError(f"{size} bytes at offset {offset} do not fit in a buffer of {self._size}")
        if changes and not self._writable:
            raise ValueError("the buffer was made from read-only memory")
        return offset

    def __getstate__(self) -> dict[str, Any]:
        self._unshared = None
        return {name: value for name, value in vars(self).items() if name not in ("_peer", "_unshared")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._peer = _engine.peer(self._address, self._credentials)

    def __del__(self) -> None:
        if self._unshared and self._unshared[1] is _engine._process:
            self._unshared[0].withdraw(self._key, self._slot_version)

    def __repr__(self) -> str:
        return f"RDMABuffer({self._size} bytes of {self._owner})"


def _destination(dst: Any) -> Local:
    local = locate(dst)
    if not local.writable:
        raise ValueError("the destination is read-only")
    return local


def _word(value: int) -> int:
    if not -(1 << 63) <= (value := operator.index(value)) < 1 << 64:
        raise OverflowError(f"{value} does not fit in 64 bits")
    return value % (1 << 64)
