"""Logging on the procs of the active mesh, in order with its operations."""

import logging
from typing import Any

from viceroy.tensor import remote


@remote(propagate="inspect")
def log_remote(*args: Any, level: int = logging.WARNING, **kwargs: Any) -> None:
    """Takes the arguments of `logging.log`. A distributed tensor is shown as each proc's own."""
    logging.getLogger("viceroy.builtins").log(level, *args, **kwargs)


@remote(propagate="inspect")
def set_logging_level_remote(level: int) -> None:
    """Sets the level below which `log_remote` prints nothing."""
    logging.basicConfig()
    logging.getLogger("viceroy.builtins").setLevel(level)
