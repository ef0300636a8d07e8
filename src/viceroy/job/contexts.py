"""Named jobs side by side, in `.monarch/NAME/`. The default cache is a symlink to the current one's."""

import importlib
import os
import re
import sys
from pathlib import Path

from ._trait import DEFAULT_JOB_PATH, JobTrait

_LINK = Path(DEFAULT_JOB_PATH)
_DEFAULT = "default"


def folder(name: str) -> Path:
    """The folder of the context with that name."""
    if not re.fullmatch(r"\w[\w-]{0,99}", name) or name == "logs":
        raise ValueError(f"{name!r} cannot name a context: use letters, digits, - and _")
    return _LINK.parent / name


def current() -> str:
    """The name of the context in use."""
    return _LINK.readlink().parent.name if _LINK.is_symlink() else _DEFAULT


def names() -> list[str]:
    """The names of all contexts."""
    found = {path.name for path in _LINK.parent.glob("*") if path.is_dir()}
    return sorted(found - {"logs"} | {_DEFAULT})


def check(name: str) -> None:
    """Raises ValueError unless there is a context with that name."""
    if name not in names():
        raise ValueError(f"there is no context named {name!r}; there is {', '.join(names())}")


def state_path(name: str) -> Path:
    """The file that records the context's job."""
    check(name)
    return _LINK if name == current() else folder(name) / "state.pkl"


def use(name: str = _DEFAULT) -> None:
    """Makes that context the current one."""
    check(name)
    folder(_DEFAULT).mkdir(parents=True, exist_ok=True)
    if _LINK.exists() and not _LINK.is_symlink():
        _LINK.rename(folder(_DEFAULT) / "state.pkl")
    _LINK.unlink(missing_ok=True)
    _LINK.symlink_to(Path(name, "state.pkl"))


def _import(name: str) -> JobTrait:
    module, _, attribute = name.rpartition(".")
    if not module:
        raise ValueError(f"{name!r} is not of the form module.attribute")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    job = getattr(importlib.import_module(module), attribute, None)
    if not isinstance(job, JobTrait):
        raise ValueError(f"{name} is not a job")
    return job


def set_current_job(name: str) -> None:
    """Records `module.attribute` as the job that the commands use."""
    _import(name)
    folder(current()).mkdir(parents=True, exist_ok=True)
    (folder(current()) / "job").write_text(name)


def load_current_job() -> JobTrait:
    """The job that `viceroy apply` named in the current context."""
    try:
        name = (folder(current()) / "job").read_text()
    except FileNotFoundError:
        raise ValueError("no job is current; run `viceroy apply MODULE.ATTRIBUTE`") from None
    return _import(name.strip())
