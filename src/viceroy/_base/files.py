"""Writing files that hold secrets."""

import os
import tempfile
from pathlib import Path


def write_private(path: str | os.PathLike[str], data: bytes) -> None:
    """Replaces the file in one step, following a symlink. Only this user can read it."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary, target)
    except BaseException:
        os.unlink(temporary)
        raise
