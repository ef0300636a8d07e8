"""No module imports one that imports it in turn, not even inside a function."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "src"


def statements(node):
    """All that may run. What is imported only for a type checker is never loaded."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING":
            continue
        if not isinstance(child, ast.expr):
            yield child
            yield from statements(child)


def imports_of(root):
    """Each module under that folder, and those of them that it imports."""
    files = {
        ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): file
        for file in root.rglob("*.py")
    }
    graph = {}
    for module, file in files.items():
        package, used = ".".join(file.parent.relative_to(root).parts), set()
        for node in statements(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package)
                used |= {name if (name := f"{base}.{each.name}") in files else base for each in node.names}
        graph[module] = used & files.keys() - {module}
    return graph


def test_there_is_none():
    graphlib.TopologicalSorter(imports_of(SOURCE)).prepare()


def test_one_that_hides_in_a_function_is_found(tmp_path):
    (tmp_path / "pkg").mkdir()
    (tmp_path / "pkg/a.py").write_text("from . import b")
    (tmp_path / "pkg/b.py").write_text("def late():\n    from pkg.a import name")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_of(tmp_path)).prepare()
