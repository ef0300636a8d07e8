"""Finds the variables that a script sets for torch before it imports that.

The fork server imports torch before the script's first line, so it must be started with them.
"""

import ast
import os
import sys


def _text(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _imports_a_library(statement: ast.stmt) -> bool:
    names = []
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    return any(name.partition(".")[0] not in sys.stdlib_module_names for name in names)


def set_first(source: bytes) -> dict[str, str]:
    """Those that its top level gives a fixed text, before any import from outside the standard library."""
    try:
        statements = ast.parse(source).body
    except (SyntaxError, ValueError):  # Python's compiler is about to say so.
        return {}
    found: dict[str, str] = {}
    for statement in statements:
        if _imports_a_library(statement):
            break
        match statement:
            case ast.Assign([ast.Subscript(holder, key)], value):
                wins = True
            case ast.Expr(ast.Call(ast.Attribute(holder, "setdefault"), [key, value])):
                wins = False
            case _:
                continue
        name, text = _text(key), _text(value)
        if not name or text is None or ast.unparse(holder) not in ("os.environ", "environ"):
            continue
        if wins or (name not in found and name not in os.environ):
            found[name] = text
    return found
