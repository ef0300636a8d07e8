"""What `os` lacks, always or in a Python built against an old C library, as conda's is."""

import contextlib
import ctypes
import os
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
    """For `preexec_fn`. The parent is the thread that started this process."""
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (_SIGKILL, 0, 0, 0))))


def memory_limit() -> int:
    """The host's memory in bytes, or as much of it as this process's control group allows."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # Version 1 names its controllers.
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", controllers, folder, name).read_text()))
    return min(limits)


def memory_available() -> int:
    """The bytes that the host could give without swapping, and at most `memory_limit`."""
    sizes = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return min(memory_limit(), int(sizes["MemAvailable"].split()[0]) << 10)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, number: int) -> None:
    _checked(_libc.syscall(*map(ctypes.c_long, (_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0))))
