"""Tells the run's log how gradients and heals travel, as the all-reduce has found it."""

from viceroy.ft._collective.backend import CollectiveBackend
from viceroy.ft.seat import Seat, launcher


class RouteReport:
    """The first rank speaks for its replica."""

    def __init__(self, seat: Seat, backend: CollectiveBackend | None) -> None:
        self._speaks = bool(launcher.seat) and seat.rank == 0
        self._library = backend.name if backend else ""
        self._tls = bool(seat.network and seat.network.credentials and seat.network.bulk != "plain")
        self._last: tuple[bool, list[str]] = False, []

    def update(self, route: tuple[bool, list[str]]) -> None:
        """Takes whether the last all-reduce went through the library, and the paths of Viceroy's own."""
        if not self._speaks or route == self._last:
            return
        self._last = through_library, paths = route
        paths = ["tls" if path == "tcp" and self._tls else path for path in paths]
        gradients = [self._library] if through_library else paths
        launcher.on_event({"event": "route", "gradients": gradients, "heals": paths})
