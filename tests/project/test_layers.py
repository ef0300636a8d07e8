"""Each folder uses only those below it, as docs/architecture.md draws them. import-linter checks Python's."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
CORE = [
    "base shape",
    "net gpu",
    "host verbs",
    "actor memory",
    "memory/shm memory/tcp protocol",
    "memory/rdma platform",
    "memory/routing collective heal snapshot",
    "rank",
]
CONTRACTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
PYTHON = [row.replace("|", "") for row in reversed(CONTRACTS[0]["layers"])]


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
