"""Text as people save it, and text that is safe to show."""

import codecs
import contextlib
import io
import itertools
import logging
import re
import sys
from collections.abc import Iterable, Iterator

from viceroy._base.usage import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {"\ufeff".encode(name): name for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
_NUL = "a NUL byte, so this is binary data, or UTF-16 or UTF-32 with no byte-order mark; save text as UTF-8"


def decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """A file's text, in pieces, with plain newlines and no byte-order marks.

    It is UTF-8, unless it begins with the mark of UTF-16 or UTF-32.
    """
    chunks = iter(chunks)
    head = next(chunks, b"")
    encoding = next((each for mark, each in _MARKS.items() if head.startswith(mark)), "utf-8")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += len(re.findall(r"\r\n?|\n", before))
            if encoding == "utf-8" and b"\0" in chunk:
                raise UsageError(f"{name} has {_NUL}.") from None
            cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}"
            raise UsageError(f"{name}, line {line}: {cause}; save the file as UTF-8.") from None
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise UsageError(f"{name}, line {line}: {_NUL}.")
        line += text.count("\n")
        yield text.replace("\ufeff", "")  # Files joined with `cat` have marks in the middle too.


def check_utf8(name: str, path: object) -> None:
    """Raises UsageError unless the path is valid UTF-8, which the core and safetensors require."""
    if re.search(r"[\ud800-\udfff]", str(path)):
        raise UsageError(f"{name} must be a path in UTF-8, and {path} is not; choose or link another name.")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters become escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str) -> None:
    """Tells the user something on stderr. A terminal that has closed is no reason to fail."""
    with contextlib.suppress(OSError, ValueError):
        print(f"viceroy: {text}\n", end="", file=sys.stderr, flush=True)  # In one write.


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """Within the block no library logs a warning, for an import whose warnings mean nothing to our user."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
