"""Prints every public name with its parameters, and every command with its flags."""

import importlib
import inspect

from viceroy import cli

MODULES = "actor config ft gpu inspection job job.kubernetes rdma spmd tensor"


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


def names():
    for short in MODULES.split():
        module = importlib.import_module(f"viceroy.{short}")
        for name in module.__all__:
            value = getattr(module, name)
            ours = {}
            for base in reversed(value.__mro__) if inspect.isclass(value) else ():
                if base.__module__.startswith("viceroy"):
                    ours |= dict.fromkeys(inspect.get_annotations(base)) | vars(base)
            yield f"{short}.{name}{parameters(value)}"
            for member, part in ours.items():
                function = getattr(part, "__func__", part)
                if not member.startswith("_") or (member == "__init__" and inspect.isfunction(function)):
                    yield f"{short}.{name}.{member}{parameters(function)}"


def flags(parser, path="viceroy"):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, command in action.choices.items():
                yield from flags(command, f"{path} {name}")
        else:
            yield f"{path} {' '.join(action.option_strings) or action.dest.upper()}"


if __name__ == "__main__":
    print(*sorted({*names(), *flags(cli._parser())}), sep="\n")
