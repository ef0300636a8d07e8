"""Runs clang-tidy on the C++ files that are named, with the flags that build/ compiles them with.

The build's precompiled headers are GCC's, which clang cannot read. Parsing those headers again for each file
would be a good part of the time, so this first precompiles them with clang.
"""

import collections
import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = ["clang-tidy-22", "--quiet"]
LEAST_FILES = 3  # For fewer, precompiling costs more than it saves.

Flags = tuple[str, ...]


def take(words: list[str], option: str) -> str:
    """Removes the option and its value, and returns the value. Empty if the option is not there."""
    if option not in words:
        return ""
    words.pop(index := words.index(option))
    return words.pop(index)


def groups_of(files: set[str]) -> dict[tuple[Flags, str], list[str]]:
    """The files that the build compiles, by their flags and by the header that it precompiles for them."""
    groups = collections.defaultdict(list)
    for entry in json.loads(Path("build/compile_commands.json").read_text()):
        if (file := os.path.realpath(entry["file"])) in files:
            words = shlex.split(entry["command"])[1:]
            take(words, "-o")
            take(words, "-c")
            header = take(words, "-include")
            groups[tuple(words), header].append(file)
    return groups


def precompiled(flags: Flags, header: str, output: Path) -> list[str]:
    """Precompiles the header, and returns the flags that use the result."""
    source = output.with_suffix(".h")
    source.write_text(f'#include "{header}"\n')
    command = ["clang++-22", *flags, "-fpch-instantiate-templates", "-x", "c++-header", source, "-o", output]
    subprocess.run(command, check=True)
    return ["-include-pch", str(output)]


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    sys.stdout.buffer.write(done.stdout)
    sys.stdout.flush()
    return done.returncode == 0


def main(names: list[str]) -> int:
    files = set(map(os.path.realpath, names))
    groups = groups_of(files)
    unbuilt = files.difference(*groups.values())  # Clang-tidy takes their flags from a file nearby.
    commands = [[*TIDY, "-p", "build", file] for file in sorted(unbuilt)]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for number, ((flags, header), members) in enumerate(groups.items()):
            worth_it = header and len(members) >= LEAST_FILES
            extra = precompiled(flags, header, Path(folder, f"{number}.pch")) if worth_it else []
            commands += [[*TIDY, file, "--", *flags, *extra] for file in members]
        return 0 if all(list(pool.map(passes, commands))) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
