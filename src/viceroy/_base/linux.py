"""What `os` lacks, always or in a Python built against an old C library, as conda's is."""

import bisect
import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434  # The same on every architecture.


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def die_with_parent() -> None:
    """As `preexec_fn`, has the child killed when the thread that started it ends."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (_SIGKILL, 0, 0, 0))))


def mapped_files() -> Callable[[int], bool]:
    """Tells whether an address shows a file, as of now. Shared memory does not count."""
    edges = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, *_, name = line.split(maxsplit=5)
        if name.startswith(b"/") and not name.startswith((b"/dev/", b"/memfd:", b"/SYSV")):
            edges += [int(each, 16) for each in span.split(b"-")]
    return lambda address: bisect.bisect_right(edges, address) % 2 == 1


def _control_groups() -> Iterator[tuple[int, int]]:
    """The limit of each that holds this process, and how much of that is used and cannot be reclaimed."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)  # Only version 1 names its controllers.
        group = Path(path.lstrip("/"))
        for folder in (Path("/sys/fs/cgroup", controllers, each) for each in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):
                limit = int((folder / ("memory.limit_in_bytes" if controllers else "memory.max")).read_text())
                used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                yield limit, sum(int(used.get(key, 0)) for key in ("anon", "shmem", "total_rss"))


def memory_limit() -> int:
    """The host's memory in bytes, or as much of it as this process's control group allows."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(limit for limit, _ in _control_groups())])


def memory_available() -> int:
    """The bytes that this process could still take, without swapping or passing its control group's limit."""
    sizes = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    on_host = int(sizes["MemAvailable"].split()[0]) << 10
    return min([on_host, *(limit - used for limit, used in _control_groups())])


def memfd_create(name: str) -> int:
    """Makes a file that is only in memory, and returns its descriptor."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """A descriptor that stands for the process, and is readable once that has ended."""
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    """Signals the process of that descriptor, and never a later one with its pid."""
    _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))
