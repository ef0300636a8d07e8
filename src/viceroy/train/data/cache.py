"""Tokenises each source once. A cached file is its tokens, their SHA-256, and then their size in bytes."""

import contextlib
import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from viceroy._base.usage import UsageError
from viceroy.train.data.formats import convert_all
from viceroy.train.data.progress import show_progress
from viceroy.train.data.shards import Shard, digest_from
from viceroy.train.data.sources import Source, describe
from viceroy.train.data.tokenizer import Tokenizer
from viceroy.train.data.writers import open_writer

VERSION = 2  # Raise it when the same files would give another cached file.
_DIGEST_BYTES, _COUNT_BYTES = 32, 8

# Kept open, with a shared lock: a restarted trainer opens the file by name, so no other run may evict it.
_in_use: dict[Path, IO[bytes]] = {}


def tokens_of(
    patterns: Sequence[str],
    split: str,
    files: Sequence[Source],
    field: str,
    tokenizer: Tokenizer | None,
    data_format: int,
) -> Shard:
    """Reads the files that the patterns gave, unless they are cached. Bad data raises UsageError."""
    place = folder()
    which = hash_of(
        [data_format, split, field, *map(os.path.abspath, patterns), tokenizer and tokenizer.recipe]
    )
    path = place / f"{which}-{hash_of([file.fingerprint for file in files])}.tokens"
    try:
        if (size := _claim(path)) is None:
            _evict(place, which)
            with _publish(path) as out, show_progress(files) as advance:
                convert_all(files, field, open_writer(out, tokenizer, place, data_format), place, advance)
                if not (made := out.tell()):
                    raise UsageError(f"{describe(patterns)} is empty: its {split} data holds no text.")
                out.write(digest_from(out, 0) + made.to_bytes(_COUNT_BYTES, "little"))
            size = _claim(path)
    except OSError as error:
        raise UsageError(f"Cannot keep tokens in {place}: {error.strerror}; set XDG_CACHE_HOME.") from None
    if size is None:
        raise UsageError(f"{path} was removed while it was being prepared; did the data change meanwhile?")
    dtype = tokenizer.dtype if tokenizer else "u1"
    held = _in_use[path].fileno()
    digest = os.pread(held, _DIGEST_BYTES, size).hex()
    return Shard(str(path), 0, size // int(dtype[-1]), dtype, os.fstat(held).st_ino, digest)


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


def _claim(path: Path) -> int | None:
    """The size of the tokens, if the file is there and whole. It then stays until this process ends."""
    try:
        file = path.open("rb", buffering=0)
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):  # Where there are no locks, nothing is evicted either.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    tokens = file.seek(max(0, os.fstat(file.fileno()).st_size - _DIGEST_BYTES - _COUNT_BYTES))
    if not tokens or int.from_bytes(file.read()[_DIGEST_BYTES:], "little") != tokens:
        file.close()
        path.unlink(missing_ok=True)
        return None
    if earlier := _in_use.get(path):
        earlier.close()
    _in_use[path] = file
    return tokens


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
