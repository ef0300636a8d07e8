"""Lets a lower layer call a function of a higher one without importing it.

Monarch's API puts methods of the tensor engine and of jobs on the actor API's own objects, and a program may
call one without having imported anything but `viceroy.actor`. So the package registers each by its path, and
the module behind it is loaded at the first call.
"""

TYPE_CHECKING = False  # A host agent imports this module, and should not pay for `typing`.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_paths: dict[str, str] = {}


def register(name: str, path: str) -> None:
    """Makes `name` stand for the function at `path`, which has the form `module:function`."""
    _paths[name] = path


def load(name: str) -> "Callable[..., Any]":
    """The function that was registered under this name."""
    from importlib import import_module

    module, _, attribute = _paths[name].partition(":")
    function: Callable[..., Any] = getattr(import_module(module), attribute)
    return function
