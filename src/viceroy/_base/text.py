"""Text as people save it, and text that is safe to show."""

import codecs
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from viceroy._base.usage import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """The text of a UTF-8, UTF-16 or UTF-32 file, in pieces, with plain newlines and no byte-order marks."""
    chunks = iter(chunks)
    head = next(chunks, b"")
    encoding = _encoding(head[:4096])
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for chunk in itertools.chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line += len(re.findall(r"\r\n?|\n", before))
            if encoding == "utf-8" and b"\0" in chunk:
                raise UsageError(f"{name} is binary data, not text.") from None
            cause = f"byte 0x{error.object[error.start]:02x} is not valid {encoding.upper()}"
            raise UsageError(f"{name}, line {line}: {cause}; save the file as UTF-8.") from None
        if (nul := text.find("\0")) >= 0:
            line += text.count("\n", 0, nul)
            raise UsageError(f"{name}, line {line}: a NUL byte, so this is binary data or damaged text.")
        line += text.count("\n")
        yield text.replace("\ufeff", "")  # Files joined with `cat` have marks in the middle too.


def _encoding(head: bytes) -> str:
    for encoding in _WIDE:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" in head:
        # Without a mark, only text that is mostly ASCII shows its width and byte order beyond doubt.
        for encoding in _WIDE:
            text = head.decode(encoding, "replace")
            if 2 * len(text.encode("ascii", "ignore")) > len(text) and not _CONTROL.search(text):
                return encoding
    return "utf-8"


def check_utf8(name: str, path: object) -> None:
    """The core and safetensors take paths as UTF-8."""
    if re.search(r"[\ud800-\udfff]", str(path)):
        raise UsageError(f"{name} must be a path in UTF-8, and {path} is not; choose or link another name.")


def printable(text: str) -> str:
    """One line that cannot steer a terminal: control characters become escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
