"""Only one module uses torch's private names, and it fails at import if one has gone."""

import ast
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).parents[2] / "src/viceroy"
HOME = SOURCE / "_base/torch_private.py"
# Private attributes of objects that are not torch's: named tuples, argparse, fsspec and the frameworks.
OTHER_LIBRARIES = {
    "_asdict", "_fields", "_make", "_replace", "_actions", "_strip_protocol", "_forward_backward_body",
    "_original_data", "_get_running_loop", "_handle_undeliverable_message", "_tr_loss", "_fs", "_iterator",
    "_combined_loader", "_data_fetcher", "_checkpoint_connector", "_logger_connector",
    "_is_expert_parallel", "_keys_to_ignore_on_load_unexpected", "_supports_flash_attn", "_no_split_modules",
}  # fmt: skip
# The manual names it as a module to preload, which a process that has no torch must be able to ask for.
PRELOADED = "torch._dynamo"
DOTTED = re.compile(r"torch(\.\w+)*\._[a-zA-Z][\w.]*")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def attributes(tree):
    """Each private attribute that the code uses, and the expression that it is an attribute of."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            yield node, node.attr, node.value
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            name = node.args[1] if len(node.args) > 1 else None  # They may be unpacked.
            if isinstance(name, ast.Constant) and is_private(name.value):
                yield node, name.value, node.args[0]


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "id", getattr(node, "attr", ""))


def uses_of_torch(tree, ours, known):
    """`ours` are the names that Viceroy defines. `known` are torch's, even if Viceroy defines them too."""
    origins = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                top = next(filter(None, path)) if not getattr(node, "level", 0) else "viceroy"
                origins[alias.asname or alias.name.split(".")[0]] = top
                if top == "torch" and any(map(is_private, path)):
                    yield node
        elif isinstance(node, ast.Constant) and node.value != PRELOADED and DOTTED.fullmatch(str(node.value)):
            yield node
    for node, name, owner in attributes(tree):
        origin = origins.get(re.split(r"\W", ast.unparse(owner))[0])
        if origin in sys.stdlib_module_names or name in OTHER_LIBRARIES:
            continue
        if origin == "torch" or name not in ours or (name in known and ast.unparse(owner) != "self"):
            yield node


def test_no_other_module_uses_one():
    trees = {file: ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
    del trees[HOME]
    ours = {name for file, tree in trees.items() for name in (*file.with_suffix("").parts, *defined(tree))}
    known = {"_version", "_local_tensor", "_schema"}
    found = [
        f"{file.relative_to(SOURCE)}:{node.lineno}: {ast.unparse(node)}"
        for file, tree in trees.items()
        for node in uses_of_torch(tree, ours, known)
    ]
    assert not found, "move these into _base/torch_private.py"


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree as pytree",
        "import torch.distributed as dist; dist.distributed_c10d._ours()",
        "tensor._cdata",
        "tensor._version",
        "getattr(model, '_orig_mod', model)",
        "patch('torch._utils._get_available_device_type')",
    ],
)
def test_that_check_notices_each_kind_of_use(code):
    assert list(uses_of_torch(ast.parse(code), {"_ours", "_version"}, {"_version"}))


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch, "_foreach_norm"), (torch.distributed.distributed_c10d, "_new_process_group_helper")],
)
def test_a_missing_one_fails_the_import_by_name(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ImportError, match=f"torch {re.escape(torch.__version__)}.*{name}"):
        runpy.run_path(str(HOME))


def test_the_wrapper_of_a_compiled_model_is_seen_through():
    from viceroy._base import torch_private

    model = torch.nn.Linear(1, 1)
    assert torch_private.uncompiled(torch.compile(model, backend="eager")) is model


@pytest.mark.slow
def test_it_loads_no_more_of_torch_than_torch_itself_does():
    program = (
        "import sys, torch; before = set(sys.modules); import viceroy._base.torch_private; "
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert [name for name in loaded if not name.startswith("viceroy")] == []
