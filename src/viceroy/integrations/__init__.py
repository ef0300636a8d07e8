"""Adapters with which a framework's own loop is restored under `viceroy run --nproc-per-node`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Framework:
    """A library, and the module whose `attach()` is called right after the library has been imported."""

    name: str
    """For messages."""
    module: str
    """The library's module whose import is waited for."""
    distribution: str
    oldest: str | None
    """The range of versions that are tested. Each end is compared on as many parts as it has."""
    newest: str | None
    adapter: str


FRAMEWORKS: tuple[Framework, ...] = ()
