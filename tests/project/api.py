"""Prints every public name with its parameters, and every command with its flags."""

import importlib
import inspect

from viceroy import cli

MODULES = "actor config ft gpu inspection job job.kubernetes job.spmd rdma spmd tensor"
# The manual shows only these members of the base classes that are not exported.
SHOWN_OF_BASE = {
    "WorkerJob": ["dedicate", "dry_run"],
    "ProcessGroup": ["errored", "register"],
}


def parameters(function):
    if not inspect.isfunction(function):
        return ""
    plain = (bool, int, float, str, bytes, type(None))
    shown = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty or type(each.default) in plain else ...,
        )
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def members(cls, exported):
    """Those that the manual shows. One that comes from an exported class is listed only with that class."""
    found = {}
    for base in reversed(cls.__mro__):
        own = dict.fromkeys(inspect.get_annotations(base)) | vars(base)
        if base is cls or (base.__module__.startswith("viceroy") and base not in exported):
            shown = own if base is cls else SHOWN_OF_BASE.get(base.__name__, own)
            found |= {name: own[name] for name in shown}
        else:
            found = {name: part for name, part in found.items() if name not in own}
    return found


def values():
    """Each public name, and what it stands for."""
    modules = {short: importlib.import_module(f"viceroy.{short}") for short in MODULES.split()}
    exported = [getattr(module, name) for module in modules.values() for name in module.__all__]
    for short, module in modules.items():
        for name in module.__all__:
            value = getattr(module, name)
            ours = members(value, exported) if inspect.isclass(value) else {}
            yield f"{short}.{name}", value
            for member, part in ours.items():
                function = getattr(part, "__func__", part)
                if not member.startswith("_") or (member == "__init__" and inspect.isfunction(function)):
                    yield f"{short}.{name}.{member}", function


def flags(parser, path="viceroy"):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, command in action.choices.items():
                yield from flags(command, f"{path} {name}")
        else:
            yield f"{path} {' '.join(action.option_strings) or action.dest.upper()}"


def lines():
    return sorted({*(name + parameters(value) for name, value in values()), *flags(cli._parser())})


if __name__ == "__main__":
    print(*lines(), sep="\n")
