"""Keeps what is made from data: tokens, and indexes of them.

A cached file has its numbers, notes in JSON, the numbers' SHA-256, and then the sizes of the first two.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from viceroy._base.usage import UsageError
from viceroy.train.data.shards import Shard, digest_from, layout_of

VERSION = 4  # Raise it when the same files would give another cached file.
_TRAILER = struct.Struct("<32sQQ")

# Kept open, with a shared lock: a restarted trainer opens the file by name, so no other run may evict it.
_in_use: dict[Path, IO[bytes]] = {}


def kept(
    key: object, version: object, make: Callable[[IO[bytes]], dict[str, Any]]
) -> tuple[Shard, dict[str, Any]]:
    """The file that `make` has written, now or earlier, and the notes that it returned.

    The notes have the `dtype` of its numbers, and `masked` if those have flags. A new `version` replaces the
    files that have the same `key`.
    """
    place, which = folder(), hash_of(key)
    path = place / f"{which}-{hash_of(version)}.tokens"
    try:
        if not (trailer := _claim(path)):
            _evict(place, which)
            with _publish(path) as out:
                text = json.dumps(make(out)).encode()
                made = out.tell()
                digest = digest_from(out, 0)
                out.write(text + _TRAILER.pack(digest, made, len(text)))
            trailer = _claim(path)
    except OSError as error:
        raise UsageError(f"Cannot keep tokens in {place}: {error.strerror}; set XDG_CACHE_HOME.") from None
    if not trailer:
        raise UsageError(f"{path} was removed while it was being prepared; did the data change meanwhile?")
    (digest, size, length), held = trailer, _in_use[path].fileno()
    notes = json.loads(os.pread(held, length, size))
    dtype, masked = notes["dtype"], notes.get("masked", False)
    count = size // layout_of(dtype, masked).itemsize
    return Shard(str(path), 0, count, dtype, os.fstat(held).st_ino, digest.hex(), masked), notes


def hash_of(value: object) -> str:
    """A short digest of a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:20]


def folder() -> Path:
    """The cache's folder: the user's usual one, or a temporary one if that cannot be written to."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    usual = Path(home, "viceroy", f"tokens-{VERSION}").absolute()
    with contextlib.suppress(OSError):
        usual.mkdir(0o700, parents=True, exist_ok=True)
        if os.access(usual, os.W_OK | os.X_OK):
            return usual
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"viceroy-{os.getuid()}-tokens-{VERSION}")
        spare.mkdir(0o700, exist_ok=True)
        if spare.lstat().st_uid == os.getuid():  # Anybody could have made it, and filled it.
            return spare
    raise UsageError(f"Cannot write to {usual}; set XDG_CACHE_HOME to a folder where tokens can be kept.")


def _claim(path: Path) -> tuple[bytes, int, int] | None:
    """The file's trailer, if it is there and whole. It then stays until this process ends."""
    try:
        file = path.open("rb", buffering=0)
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):  # Where there are no locks, nothing is evicted either.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    before = file.seek(max(0, os.fstat(file.fileno()).st_size - _TRAILER.size))
    digest, size, length = _TRAILER.unpack(file.read().ljust(_TRAILER.size))
    if not length or size + length != before:
        file.close()
        path.unlink(missing_ok=True)
        return None
    if earlier := _in_use.get(path):
        earlier.close()
    _in_use[path] = file
    return digest, size, length


def _evict(place: Path, which: str) -> None:
    """Removes the tokens of these files' earlier contents, unless a run is using them."""
    for path in place.glob(f"{which}-*.tokens"):
        with contextlib.suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


@contextlib.contextmanager
def _publish(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is whole. Of runs that race, the first wins."""
    with contextlib.ExitStack() as stack:
        parent = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, parent)
        out: IO[bytes]
        try:
            # With no name, not even SIGKILL leaves anything behind.
            out = stack.enter_context(open(os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o600), "r+b"))
            source = f"/proc/self/fd/{out.fileno()}"
        except OSError:  # NFS has no such files.
            out = stack.enter_context(tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial"))
            source = out.name
        yield out
        out.flush()
        os.fsync(out.fileno())
        # Locked before it is visible, or a run that lost the race could evict it as stale.
        with contextlib.suppress(OSError):
            fcntl.flock(out, fcntl.LOCK_SH)
        with contextlib.suppress(FileExistsError):
            os.link(source, path.name, dst_dir_fd=parent)  # Only with a folder does Python follow the link.
        _claim(path)
