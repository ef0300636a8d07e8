import ast
import functools
import inspect
import runpy
from pathlib import Path

HERE = Path(__file__).parent
API = runpy.run_path(str(HERE / "api.py"))


def test_the_public_api_is_as_recorded():
    now, recorded = set(API["lines"]()), set((HERE / "api.txt").read_text().splitlines())
    assert not recorded - now, "these are gone or have changed, which may break users' programs"
    assert not now - recorded, "if these are meant to be public: python tests/project/api.py > api.txt"


def test_what_the_released_example_of_grpo_imports_is_still_there():
    from viceroy.train.config import Shape
    from viceroy.train.model import build_model

    assert list(build_model(Shape(dim=8, layers=1, heads=2, kv_heads=2, hidden_dim=8), 0, "cpu").parameters())


@functools.cache
def documented_classes(file):
    """From the source, since a dataclass with no docstring makes one up."""
    nodes = ast.walk(ast.parse(Path(file).read_text()))
    return {node.name for node in nodes if isinstance(node, ast.ClassDef) and ast.get_docstring(node)}


def lacks_docstring(value):
    value = getattr(value, "fget", None) or getattr(value, "func", value)
    module = getattr(value, "__module__", None) or ""
    if not module.startswith("viceroy.") or module == "viceroy._core":
        return False
    if inspect.isclass(value):
        return value.__name__ not in documented_classes(inspect.getfile(value))
    return inspect.isfunction(value) and value.__name__ not in ("__init__", "<lambda>") and not value.__doc__


def test_every_exported_name_has_a_docstring():
    """Ruff asks for one only in public modules, and most of these come from private ones."""
    assert [name for name, value in API["values"]() if lacks_docstring(value)] == []
