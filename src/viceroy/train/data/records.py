"""From a record of JSON, Parquet or Arrow to a document."""

from collections.abc import Sequence

from viceroy._base.usage import UsageError
from viceroy.train.data import chat
from viceroy.train.data.writers import TokenWriter, Writer

TOOLS = "tools"


def find_field(names: Sequence[str], field: str, where: str) -> int:
    """The index of the field that holds the text. `where` names the record in errors."""
    if names.count(field) == 1:
        return names.index(field)
    found = [i for i, name in enumerate(names) if name.strip().casefold() == field.strip().casefold()]
    if len(found) > 1:
        raise UsageError(f"{where}: the text could be {' or '.join(repr(names[i]) for i in found[:4])}.")
    if not found and field == "text" and "messages" in names:
        return names.index("messages")
    if not found:
        present = ", ".join(repr(name[:40]) for name in names[:10]) or "no fields"
        raise UsageError(f"{where}: no field {field!r} (it has {present}); name the text with --text-field.")
    return found[0]


def add(text: object, tools: object, where: str, writer: Writer) -> None:
    """Adds the text field's value to the writer: a string, a conversation, or nothing for a null."""
    if text is None or text == []:
        return
    try:
        if isinstance(text, list) and chat.is_conversation(text):
            if not isinstance(writer, TokenWriter):
                raise UsageError(f"{where} is a conversation; give a --tokenizer that has a chat template.")
            writer.add([_plain(writer.tokenizer.write_out(text, tools, where))], templated=True)
            return
        if isinstance(text, bytes):
            text = text.decode()
        if not isinstance(text, str):
            kinds = {bool: "true or false", int: "a number", float: "a number"}
            kinds |= {list: "a list", tuple: "an object", dict: "an object"}
            raise UsageError(
                f"{where}: the text field is {kinds.get(type(text), 'other data')}, not a string or a list"
                " of messages with roles."
            )
        writer.add([_plain(text)])
    except UnicodeError as error:
        raise UsageError(f"{where}: the text field is not valid Unicode ({error}).") from None


def _plain(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "")
