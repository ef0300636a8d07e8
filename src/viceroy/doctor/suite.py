"""The transfer suite: the checks that every transport must pass, between any two kinds of memory.

python -m viceroy.doctor.suite TRANSPORT HERE THERE [--worker ADDRESS]
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import viceroy
from viceroy.actor import HostMesh, attach_to_workers, this_host
from viceroy.doctor.owner import KINDS, Neighbour, Owner, contents, make, pattern
from viceroy.rdma import RDMAAction, RDMABuffer, RDMAError, Transfer, bytes_moved

PROMPT = 20  # Seconds. Far less than a transfer's timeout.
LARGE = (9 << 20) + 13


class Failed(Exception):
    """A check has found a fault."""


def require(condition: bool, what: str) -> None:
    """Raises `Failed` unless the condition holds. Unlike `assert`, it also works under `python -O`."""
    if not condition:
        raise Failed(what)


@contextlib.contextmanager
def raises(kind: type[Exception], words: str) -> Iterator[None]:
    """Requires the block to raise `kind`, with one of the "|"-separated `words` in its message."""
    try:
        yield
    except kind as error:
        require(any(word in str(error) for word in words.split("|")), f"expected {words!r} in: {error}")
    else:
        raise Failed(f"expected {kind.__name__}")


class Setting:
    """What each check is given: an owner, the two kinds of memory, and the transport that must run."""

    def __init__(self, hosts: HostMesh, here: str, there: str, expected: str) -> None:
        self.hosts, self.here, self.there, self.expected = hosts, here, there, expected
        self.preload = ["torch"] if there == "torch" else []
        self.procs = hosts.spawn_procs(preload=self.preload)
        self.owner = self.procs.spawn("owner", Owner, there)
        self.neighbour = hosts.spawn_procs(preload=[]).spawn("neighbour", Neighbour)

    def another_owner(self) -> Owner:
        """A new owner in a proc of its own, which a check may kill."""
        return self.hosts.spawn_procs(preload=self.preload).spawn("victim", Owner, self.there)

    def export(self, size: int, owner: Owner | None = None) -> RDMABuffer:
        """A new buffer that holds `pattern(size)`, by default from the usual owner."""
        buffer: RDMABuffer = (owner or self.owner).export.call_one(size).get()
        return buffer

    def local(self, data: bytes) -> Any:
        """This process's kind of memory, filled with `data`."""
        return make(self.here, data)

    def finish(self, transfer: Transfer[None], size: int = LARGE) -> None:
        """Waits for the transfer, and requires that the expected transport carried it."""
        transfer.get()
        # Between cards, a small piece of unregistered memory is quicker copied than registered.
        allowed = {self.expected} | (
            {"verbs-staged"} if self.expected == "verbs" and size < 4 << 20 else set()
        )
        require(
            set(transfer.transport.split("+")) <= allowed,
            f"it took {transfer.transport}, not {self.expected}",
        )

    def read(self, buffer: RDMABuffer) -> bytes:
        """The whole buffer, by a one-sided read."""
        local = self.local(bytes(buffer.size()))
        self.finish(buffer.read_into(local), buffer.size())
        return contents(local)

    def owners_bytes(self) -> bytes:
        """The owner's memory by an actor call, which does not rely on the transport under test."""
        data: bytes = self.owner.contents.call_one().get()
        return data


def reads_see_the_current_bytes(s: Setting) -> None:
    """A read fills only the buffer's length, and sees what the owner has written since the last."""
    buffer, longer = s.export(4096), s.local(b"?" * 5000)
    s.finish(buffer.read_into(longer), 4096)
    require(contents(longer) == pattern(4096) + b"?" * 904, "the bytes differ")
    s.owner.overwrite.call_one(b"new!" * 1024).get()
    require(s.read(buffer) == b"new!" * 1024, "it read old bytes")


def large_transfers_arrive_whole(s: Setting) -> None:
    """A read and a write of many chunks, whose bytes `bytes_moved` must count."""
    buffer, before, data = s.export(LARGE), bytes_moved().get(s.expected, 0), pattern(LARGE)[::-1]
    require(s.read(buffer) == pattern(LARGE), "a read differs")
    s.finish(buffer.write_from(s.local(data)))
    require(s.owner.holds_reversed_pattern.call_one().get(), "a write differs")
    require(bytes_moved()[s.expected] - before == 2 * LARGE, "the count of bytes is wrong")


def ranges_land_in_their_places(s: Setting) -> None:
    """Reads and writes of random lengths at random offsets, against a local copy."""
    size, chance = 1_300_001, random.Random(1)
    buffer, model = s.export(size), bytearray(pattern(size))
    for _ in range(16):
        length = 1 + chance.randrange(1 << chance.randrange(21))
        offset, data = chance.randrange(size - length + 1), chance.randbytes(length)
        s.finish(buffer.write_from(s.local(data), offset=offset), length)
        model[offset : offset + length] = data
        offset, local = chance.randrange(size - length + 1), s.local(bytes(length))
        s.finish(buffer.read_into(local, offset=offset), length)
        require(contents(local) == model[offset : offset + length], f"{length} bytes at {offset} differ")
    require(s.owners_bytes() == model, "a write strayed")


def a_batch_mixes_reads_and_writes(s: Setting) -> None:
    """One `RDMAAction` of 600 small parts, which is submitted twice."""
    source, target, action = s.export(3000), s.export(3000), RDMAAction()
    pieces = [s.local(bytes(10)) for _ in range(300)]
    for index, piece in enumerate(pieces):
        action.read_remote(piece, source, offset=10 * index)
        action.write_remote(target, s.local(b"%10d" % index), offset=10 * index)
    for _ in range(2):
        s.finish(action.submit(), 10)
    require(b"".join(map(contents, pieces)) == pattern(3000), "the reads differ")
    require(s.owners_bytes() == b"".join(b"%10d" % index for index in range(300)), "the writes differ")


def atomics_exclude_one_another(s: Setting) -> None:
    """The owner and the reader add to one word at the same time, and no addition may be lost."""
    buffer, old = s.export(16), s.local(bytes(8))
    buffer.write_from(s.local(bytes(16))).get()
    theirs = s.owner.count.call_one(buffer, 8, 100)
    ours = [buffer.fetch_add(1, offset=8) for _ in range(100)]
    require(sorted([*theirs.get(), *(add.get() for add in ours)]) == list(range(200)), "an addition was lost")
    require(buffer.compare_and_swap(1, 7).get() == 0, "a failed swap gave the wrong value")
    require(buffer.compare_and_swap(0, -5).get() == 0, "a failed swap changed the value")
    RDMAAction().fetch_add(buffer, old, 2).submit().get()
    require(contents(old) == (-5).to_bytes(8, "little", signed=True), "the old value is wrong")
    require(
        s.owners_bytes() == (-3 % 2**64 + (200 << 64)).to_bytes(16, "little"), "the owner sees other values"
    )


def a_range_out_of_bounds_touches_nothing(s: Setting) -> None:
    """Both the API and the transport refuse such a range."""
    buffer, local = s.export(1000), s.local(b"?" * 600)
    with raises(ValueError, "do not fit"):
        buffer.read_into(local, offset=401)
    damaged = copy.copy(buffer)
    damaged._size = 2000  # So that only the transport can tell.
    for transfer in (
        damaged.read_into(local, offset=401),
        damaged.write_from(local, offset=401),
        damaged.fetch_add(1, offset=1000),
    ):
        with raises(RDMAError, "no such bytes"):
            transfer.get(PROMPT)
    require(contents(local) == b"?" * 600 and s.owners_bytes() == pattern(1000), "memory was touched")


def a_dropped_buffer_touches_nothing(s: Setting) -> None:
    """Transfers fail after a drop by either side, even once a new buffer has the same key."""
    for drop in (lambda buffer: buffer.drop(), s.owner.drop.call_one):
        buffer, local = s.export(1000), s.local(b"?" * 1000)
        s.read(buffer)
        drop(buffer).get(PROMPT)
        for successor in (False, True):
            if successor:
                require(s.export(1000)._key == buffer._key, "its key was not used again")
            for transfer in (buffer.read_into(local), buffer.write_from(local), buffer.fetch_add(1)):
                with raises(RDMAError, "dropped"):
                    transfer.get(PROMPT)
            buffer.drop().get(PROMPT)
            require(
                contents(local) == b"?" * 1000 and s.owners_bytes() == pattern(1000), "memory was touched"
            )


def no_write_lands_after_a_drop(s: Setting) -> None:
    """The owner drops a buffer while writes are under way, and its memory must not change afterwards."""
    buffer, sources = s.export(LARGE), [s.local(bytes([value]) * LARGE) for value in (1, 2)]
    s.finish(buffer.write_from(sources[0]))
    writes = [buffer.write_from(source) for source in sources * 4]
    digest = s.owner.drop_and_digest.call_one(buffer).get(PROMPT)
    for write in writes:
        error = write.exception(PROMPT)
        require(error is None or "dropped" in str(error), f"a write failed otherwise: {error}")
    require(s.owner.digest.call_one().get() == digest, "the memory changed after its drop")


def registrations_end_with_their_buffer_or_actor(s: Setting) -> None:
    """Neither a drop nor the end of the owning actor leaves a registration behind."""
    before = s.owner.registrations.call_one().get()
    for _ in range(20):
        buffer = s.export(1 << 16)
        s.read(buffer)
        buffer.drop().get()
    guest = s.procs.spawn("guest", Owner, s.there)
    buffer = s.export(100, guest)
    require(s.owner.registrations.call_one().get() == before + 1, "registrations were left over")
    guest.stop().get()
    with raises(RDMAError, "owner has ended"):
        buffer.read_into(s.local(bytes(100))).get(PROMPT)
    buffer.drop().get(PROMPT)
    require(s.owner.registrations.call_one().get() == before, "an actor's registration outlived it")


def the_owner_runs_no_python(s: Setting) -> None:
    """Transfers work while the owner's GIL is held."""
    owner = s.another_owner()
    buffer, pid = s.export(4096, owner), owner.pid.call_one().get()
    owner.hold_the_interpreter.broadcast()
    s.neighbour.await_pause.call_one(pid).get(PROMPT)
    s.finish(buffer.write_from(s.local(bytes(4096))), 4096)
    require(
        buffer.fetch_add(1).get(PROMPT) == 0 and s.read(buffer) == b"\1" + bytes(4095), "the bytes differ"
    )
    s.neighbour.kill.call_one(pid).get()


def a_frozen_owner_holds_up_only_its_own(s: Setting) -> None:
    """Other owners' buffers still work, and a read that has timed out writes nothing after the thaw."""
    owner, local = s.another_owner(), s.local(b"?" * 1000)
    buffer, pid = s.export(1000, owner), owner.pid.call_one().get()
    s.neighbour.freeze.call_one(pid).get()
    hasty, patient = buffer.read_into(local, timeout=0.2), buffer.fetch_add(0)
    require(s.read(s.export(1000)) == pattern(1000), "another owner's bytes differ")
    with raises(TimeoutError, "does not answer"):
        hasty.get(PROMPT)
    s.neighbour.thaw.call_one(pid).get()
    patient.get(PROMPT)
    require(s.read(buffer) == pattern(1000), "the bytes differ")
    require(contents(local) == b"?" * 1000, "a read that had timed out went on")
    s.neighbour.kill.call_one(pid).get()


def an_owner_killed_in_a_transfer_fails_it_promptly(s: Setting) -> None:
    """The running transfer fails long before its timeout, and later ones touch no memory."""
    owner, local = s.another_owner(), s.local(bytes(LARGE))
    buffer, pid, endless = s.export(LARGE, owner), owner.pid.call_one().get(), RDMAAction()
    s.finish(buffer.read_into(local))
    for _ in range(200):
        endless.read_remote(local, buffer)
    running, killed = endless.submit(), s.neighbour.kill.call_one(pid)
    with raises(RDMAError, "has gone"):
        for _ in range(10_000):
            running.get(PROMPT)
            running = endless.submit()
    killed.get()
    local = s.local(b"?" * LARGE)
    for transfer in (buffer.read_into(local), buffer.write_from(local), buffer.fetch_add(1)):
        with raises(RDMAError, "has gone"):
            transfer.get(PROMPT)
    require(contents(local) == b"?" * LARGE, "memory was touched")


def transfers_follow_the_callers_stream(s: Setting) -> None:
    """A transfer waits for the work that is queued on the caller's GPU stream."""
    import torch

    from viceroy._base import torch_private

    buffer, local, seen = s.export(LARGE), s.local(bytes(LARGE)), s.local(bytes(LARGE))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch_private.spin_on_gpu(200_000_000)
        local.fill_(7)
        s.finish(buffer.write_from(local))
        require(s.owners_bytes() == b"\7" * LARGE, "a write ran ahead of the stream")
        buffer.write_from(seen).get()
        torch_private.spin_on_gpu(200_000_000)
        seen.copy_(local)
        s.finish(buffer.read_into(local))
        require(bool((seen == 7).all() and (local == 0).all()), "a read ran ahead of the stream")


CHECKS: list[Callable[[Setting], None]] = [
    reads_see_the_current_bytes,
    large_transfers_arrive_whole,
    ranges_land_in_their_places,
    a_batch_mixes_reads_and_writes,
    atomics_exclude_one_another,
    a_range_out_of_bounds_touches_nothing,
    a_dropped_buffer_touches_nothing,
    no_write_lands_after_a_drop,
    registrations_end_with_their_buffer_or_actor,
    the_owner_runs_no_python,
    a_frozen_owner_holds_up_only_its_own,
    an_owner_killed_in_a_transfer_fails_it_promptly,
]


def _usual_path(transport: str, here: str, there: str) -> str:
    if transport != "shared" or here == there == "host":
        return transport
    return "shared-staged" if "host" in (here, there) else "gpu-ipc"


def main() -> int:
    """Runs the checks. It prints the transport and each check's outcome, and returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("transport")
    parser.add_argument("here", choices=KINDS, help="this process's memory")
    parser.add_argument("there", choices=KINDS, help="the owner's memory")
    parser.add_argument("--expect", help="the transport that must run, if it is not the usual one")
    parser.add_argument("--probe", action="store_true", help="expect whichever one a first read takes")
    parser.add_argument("--worker", help="run the owners on this worker, which trusts all connections")
    parser.add_argument("--plain", action="store_true", help="do not encrypt TCP")
    parser.add_argument("--only", default="", help="run the checks whose names hold this")
    flags = parser.parse_args()
    viceroy.config.configure(rdma_transport=flags.transport, rdma_bulk="plain" if flags.plain else "auto")
    viceroy.actor.unhandled_fault_hook = lambda failure: None  # Owners are killed on purpose.
    hosts = (
        attach_to_workers(ca="trust_all_connections", workers=[flags.worker]) if flags.worker else this_host()
    )
    expected = flags.expect or _usual_path(flags.transport, flags.here, flags.there)
    setting, failures = Setting(hosts, flags.here, flags.there, expected), 0
    if flags.probe:
        first = setting.export(LARGE).read_into(setting.local(bytes(LARGE)))
        first.get()
        setting.expected = first.transport
    print(setting.expected)
    checks = [*CHECKS, transfers_follow_the_callers_stream] if flags.here == "torch" else CHECKS
    for check in (check for check in checks if flags.only in check.__name__):
        start = time.monotonic()
        try:
            check(setting)
            print(f"ok      {check.__name__} ({time.monotonic() - start:.2f} s)", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
