"""Prints conversations about Python's standard library, one to a line, to try `viceroy train` on.

python examples/make_chats.py 200 > chats.jsonl
"""

import argparse
import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

Chat = dict[str, list[dict[str, str]]]


def _docstrings() -> Iterator[tuple[str, str]]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                yield f"{path.stem}.{node.name}", text


def chats(count: int, brief: bool = True) -> list[Chat]:
    """Each asks what a function or class does. The answer is its docstring, or the start of that."""
    found = [(name, text) for name, text in _docstrings() if "._" not in name]
    random.Random(0).shuffle(found)
    made = []
    for number in range(count):
        name, text = found[number % len(found)]
        answer = " ".join(text.partition("\n\n")[0].split()) if brief else text
        turns = [("user", f"What does `{name}` do?"), ("assistant", answer)]
        made.append({"messages": [{"role": role, "content": content} for role, content in turns]})
    return made


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    for chat in chats(parser.parse_args().count):
        print(json.dumps(chat))
