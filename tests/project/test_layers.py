"""Each folder uses only those below it, as docs/architecture.md draws them."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
CORE = [
    "base shape",
    "net gpu",
    "host verbs",
    "actor memory",
    "memory/shm memory/tcp protocol",
    "memory/rdma platform",
    "memory/routing collective heal",
    "rank",
]
PYTHON = [
    "_core",
    "_base compat",
    "__init__",
    "config gpu storage",
    "actor ft",
    "inspection rdma spmd tensor",
    "job builtins",
    "settings",
    "runlog orchestrator launch script train",
    "dashboard doctor",
    "titan cli",
    "__main__",
]
# Only for the types of `ProcMesh.activate` and its like.
LATE = {("actor", "tensor")}
# These were one folder, and still import each other.
TRAINING = {"runlog", "orchestrator", "launch", "script", "train"}


def heights(layers):
    return {name: height for height, layer in enumerate(layers) for name in layer.split()}


def test_the_page_draws_each_folder_in_its_layer():
    picture = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    python, core = re.split(r"\n ─.*\n", picture)
    for drawn, layers, home in [(python, PYTHON, ROOT / "src/viceroy"), (core, CORE, ROOT / "core")]:
        rows = [set(re.findall(r"([\w/]+):", row)) for row in drawn.strip().splitlines()]
        folders = [{name for name in layer.split() if (home / name).is_dir()} for layer in layers]
        assert rows[::-1] == [layer for layer in folders if layer]


def test_the_core():
    height = heights(CORE)
    for file in (ROOT / "core").rglob("*.*"):
        user = str(file.parent.relative_to(ROOT / "core"))
        for used in set(re.findall(r'#include "([\w/]+)/', file.read_text())) - {user}:
            assert height[used] < height[user], f"{file} uses {used}"
        assert not re.search(r"#include <(Python\.h|nanobind|torch|ATen)", file.read_text()), file


def imports(file, package):
    """Each module's parts, and whether it is imported inside a function or only for types."""
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level]] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from (([*base, name.name], node not in tree.body) for name in node.names)
        elif isinstance(node, ast.Import):
            yield from ((name.name.split("."), node not in tree.body) for name in node.names)


def test_the_python_package():
    height, late_ones = heights(PYTHON), set()
    for file in (ROOT / "src/viceroy").rglob("*.py"):
        parts = file.relative_to(ROOT / "src").with_suffix("").parts
        assert parts[1] in height, f"give {parts[1]} a layer"
        for (top, *rest), late in imports(file, parts[:-1]):
            if (
                top == "viceroy"
                and rest
                and rest[0] != parts[1]
                and not {rest[0], parts[1]} <= TRAINING
                and height.get(rest[0], -1) >= height[parts[1]]
            ):
                assert late, f"{file} uses {rest[0]}"
                late_ones.add((parts[1], rest[0]))
    assert late_ones == LATE
