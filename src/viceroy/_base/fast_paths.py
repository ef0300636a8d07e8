"""Tries GPU IPC, verbs and GPU-direct in a throw-away process, so that a faulty driver costs only speed.

A host's processes share one trial of each path through a locked file, which holds the outcome until the host
boots again, or the driver or the settings change.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal, NamedTuple

from viceroy import _core
from viceroy._base import linux
from viceroy._base.vendors import DEVICE_VARIABLES

GPU_IPC, VERBS, GPU_DIRECT = "GPU IPC", "verbs", "GPU-direct"
_NATIVE = {GPU_IPC: "gpu_ipc", VERBS: "verbs", GPU_DIRECT: "gpu_direct"}

# How the names of the variables that steer each path begin.
_GPU_VARIABLES = ("HSA_", "HIP_", "GPU_", "CUDA_", "NCCL_P2P_", "VICEROY_GPU_")
_CARD_VARIABLES = (
    "VICEROY_RDMA_",
    "NCCL_IB_",
    "NCCL_NET_GDR_",
    "NCCL_DMABUF_",
    "NCCL_TOPO_FILE",
    "RCCL_FORCE_",
)
_CARDS = Path("/sys/class/infiniband")
_SECONDS_TO_DIE = 5.0

# It loads only the native module and the caller's GPU runtime, so it starts in some milliseconds.
_PROGRAM = """
import ctypes, importlib.util, os, sys
core, runtime, path, device = sys.argv[1:]
say = lambda text: os.write(1, f"\\nviceroy-trial: {text}\\n".encode())
try:
    if runtime:
        ctypes.CDLL(runtime)
    spec = importlib.util.spec_from_file_location("_core", core)
    spec.loader.exec_module(_core := importlib.util.module_from_spec(spec))
    _core.try_fast_path(getattr(_core.FastPath, path), int(device), lambda: say("ready"))
    say("passed")
except Exception as error:
    say(error)
os._exit(0)
"""


class Outcome(NamedTuple):
    """What came of one path's trial."""

    status: Literal["passed", "failed", "untried"]
    """A path stays on if it is untried: the trial ended in its set-up, as it does on a full GPU."""
    cause: str = ""


_lock = threading.Lock()
_outcomes: dict[str, Outcome] = {}


def check(
    gpu: int | None, *, ipc: bool = True, verbs: bool = True, retry_after: float | None = None
) -> dict[str, str]:
    """Turns off, in this process, each of those paths that failed. Returns their names, with the causes.

    `gpu` is the device that will be used, if any. A stored outcome other than a pass is tried again if it is
    more than `retry_after` seconds old.
    """
    failed = {}

    def works(path: str) -> bool:
        if (found := outcome(path, None if path == VERBS else gpu, retry_after)).status == "failed":
            failed[path] = found.cause
        return path not in failed

    if ipc and gpu is not None:
        works(GPU_IPC)
    if verbs and has_cards() and works(VERBS) and gpu is not None:
        works(GPU_DIRECT)
    return failed


def has_cards() -> bool:
    """Whether the kernel lists an RDMA card. It opens none."""
    try:
        return any(_CARDS.iterdir())
    except OSError:
        return False


def outcome(path: str, gpu: int | None, retry_after: float | None = None, *, afresh: bool = False) -> Outcome:
    """This host's outcome for one path, which is turned off if it failed. `afresh` ignores a stored one."""
    with _lock:
        if afresh or path not in _outcomes:
            _outcomes[path] = found = _shared_trial(path, gpu, retry_after, afresh)
            if found.status == "failed":
                reason = f"{path} failed its trial on this host: {found.cause}"
                _core.turn_off(getattr(_core.FastPath, _NATIVE[path]), reason)
        return _outcomes[path]


def _time_limit() -> float:
    text = os.environ.get("VICEROY_TRIAL_TIMEOUT") or "30"
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(text)) < 1e6:
            return seconds
    raise ValueError(f"VICEROY_TRIAL_TIMEOUT must be a positive number of seconds, not {text!r}")


def _shared_trial(path: str, gpu: int | None, retry_after: float | None, afresh: bool) -> Outcome:
    runtime = ("", "") if gpu is None else _core.gpu_runtime()
    asked_at = time.time()
    with _locked_record(_record_name(path, runtime), _time_limit() + 2 * _SECONDS_TO_DIE) as record:
        if record and not afresh:
            with contextlib.suppress(ValueError, TypeError):  # It is empty, or its writer was killed.
                when, *fields = json.load(record)
                stored = Outcome(*fields)
                if stored.status == "passed" or retry_after is None or asked_at - when <= retry_after:
                    return stored
        found = _run_trial(path, gpu, runtime[0])
        if record:
            with contextlib.suppress(OSError):
                os.ftruncate(record.fileno(), 0)
                os.pwrite(record.fileno(), json.dumps([time.time(), *found]).encode(), 0)
        return found


def _record_name(path: str, runtime: tuple[str, str]) -> str:
    """It leaves out which devices a process sees, so that trainers with a GPU each share one trial."""
    starts = (_GPU_VARIABLES if path != VERBS else ()) + (_CARD_VARIABLES if path != GPU_IPC else ())
    variables = {name: value for name, value in os.environ.items() if name.startswith(starts)}
    facts: list[object] = [socket.gethostname(), runtime]
    facts += sorted(item for item in variables.items() if item[0] not in DEVICE_VARIABLES)
    with contextlib.suppress(OSError):
        facts.append(os.stat(_core.__file__).st_mtime_ns)
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
    return f"{_NATIVE[path]}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


@contextlib.contextmanager
def _locked_record(name: str, patience: float) -> Iterator[IO[bytes] | None]:
    """None if there is no private folder for it, or if the process that holds its lock is frozen."""
    with contextlib.ExitStack() as stack:
        record = None
        with contextlib.suppress(OSError):
            folder = Path(tempfile.gettempdir(), f"viceroy-trials-{os.geteuid()}")
            folder.mkdir(0o700, exist_ok=True)
            status = folder.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022:
                file = stack.enter_context(open(os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600), "rb"))
                if _wait_for_lock(file, time.monotonic() + patience):
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # A forked child would keep it locked.
                    record = file
        yield record


def _wait_for_lock(file: IO[bytes], deadline: float) -> bool:
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.01)
    return False


def _run_trial(path: str, gpu: int | None, runtime: str) -> Outcome:
    arguments = [_core.__file__, runtime, _NATIVE[path], str(-1 if gpu is None else gpu)]
    with open(linux.memfd_create("trial"), "rb") as output:
        try:
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                env=os.environ | ({"GPU_PLATFORM": _core.gpu_platform()} if runtime else {}),
                start_new_session=True,  # A signal to the trainer's group must not look like a crash.
            )
        except OSError as error:
            return Outcome("untried", str(error))
        try:
            status = process.wait(_time_limit())
            ending = f"it crashed ({signal.strsignal(-status)})" if status < 0 else f"it exited with {status}"
        except subprocess.TimeoutExpired:
            ending = f"it hung for {_time_limit():g} s"
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # It is stuck in the driver.
                process.wait(_SECONDS_TO_DIE)
        output.seek(0)
        lines = output.read(1 << 20).decode(errors="replace").splitlines()
    said = [line.removeprefix("viceroy-trial: ") for line in lines if line.startswith("viceroy-trial: ")]
    if "passed" in said:
        return Outcome("passed")
    cause = next((line for line in said if line != "ready"), ending)
    return Outcome("failed" if "ready" in said else "untried", cause)


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock_after_fork)
