"""Finds which of some modules a fork server cannot import, by trying each in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence

from viceroy.actor import forkserver

PREPARES = {"viceroy.titan": "torchtitan"}
"""Each of these must be imported before a package, so a fork server that lacks it must lack that too."""

_MOST_SECONDS = 600


def unusable(first: Sequence[str], modules: Sequence[str]) -> list[str]:
    """Those that raise after the `first` ones, or leave a thread, a socket or a GPU open."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([sys.path, first, modules])]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_MOST_SECONDS, check=False)
    return done.stdout.split()


def _imports_well(module: str) -> bool:
    """After a yes this process is a fork that has the module. After a no it is one that never tried it."""
    verdict, tell = os.pipe()
    if not (child := os.fork()):
        try:
            if forkserver.import_for_forks([module]) is None:
                os.write(tell, b"y")
                os.close(tell)
                os.close(verdict)
                return True
        except BaseException:
            os._exit(1)
        os._exit(1)
    os.close(tell)
    os.waitpid(child, 0)
    os.set_blocking(verdict, False)  # A process that the module has started may hold the other end.
    with open(verdict, "rb", buffering=0) as pipe:
        if pipe.read(1):  # That fork has tried the rest.
            os._exit(0)
    return False


def _main() -> None:
    sys.path[:], first, modules = json.loads(sys.argv[1])
    report = os.dup(1)
    for stream in (1, 2):  # What the modules print has been seen before.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    forkserver.import_all(first)
    barred = set()
    for module in modules:
        if module.partition(".")[0] in barred or not _imports_well(module):
            os.write(report, f"{module}\n".encode())
            barred.add(PREPARES.get(module))
    os._exit(0)


if __name__ == "__main__":
    _main()
