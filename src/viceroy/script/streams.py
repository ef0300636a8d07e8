"""torchrun's `--redirects`, `--tee` and `--local-ranks-filter`.

Run as a program, this file copies one stream to a file and to the terminal. It is a process, since a thread
would lose the last lines of a script that crashes.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

_NAMES = {1: "stdout.log", 2: "stderr.log"}
_END_SECONDS = 2.0


@contextlib.contextmanager
def directed(folder: Path, to_file: int, tee: int, shown: bool, prefix: str) -> Iterator[None]:
    """Around a script. `to_file` and `tee` are 1 for standard output, 2 for errors, or 3 for both."""
    with contextlib.ExitStack() as stack:
        for stream, name in _NAMES.items():
            if shown and not (to_file | tee) & stream:
                continue
            path = folder / name if (to_file | tee) & stream else Path(os.devnull)
            path.parent.mkdir(parents=True, exist_ok=True)
            terminal = stack.enter_context(open(os.dup(stream), "wb"))
            if shown and tee & stream:
                command = [sys.executable, "-I", "-S", __file__, str(path), prefix]
                copier = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=terminal)
                stack.callback(_wait_for, copier)
                assert copier.stdin
                target = copier.stdin
            else:
                target = path.open("ab")
            with target:
                os.dup2(target.fileno(), stream)
            stack.callback(os.dup2, terminal.fileno(), stream)
        yield


def _wait_for(copier: "subprocess.Popen[bytes]") -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):  # A child of the script still has the stream.
        copier.wait(_END_SECONDS)


def _copy(path: str, prefix: bytes) -> None:
    at_start = True
    with open(path, "ab", buffering=0) as file:
        while data := os.read(0, 1 << 16):
            file.write(data)
            lines = data.splitlines(keepends=True)
            sys.stdout.buffer.write(prefix * at_start + prefix.join(lines))
            sys.stdout.buffer.flush()
            at_start = data.endswith((b"\n", b"\r"))


if __name__ == "__main__":
    for number in (
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGUSR1,
        signal.SIGUSR2,
    ):
        signal.signal(number, signal.SIG_IGN)  # They are meant for the script, which may have more to say.
    _copy(sys.argv[1], os.fsencode(sys.argv[2]))
