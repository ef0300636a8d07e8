"""The real TorchFT's lighthouse, as an actor in the controller, which need not import TorchTitan for it."""

import contextlib
import os
from collections.abc import Iterator

from viceroy._base import routes
from viceroy.actor import Actor, endpoint

# It must outlast a step, or each replica that rejoins can push out the slowest one. Replicas that have
# stopped their heartbeats are not waited for.
_JOIN_TIMEOUT_MS = 60_000
_HEARTBEAT_TIMEOUT_MS = 1000
_TICK_MS = 10


@contextlib.contextmanager
def quiet_torchft() -> Iterator[None]:
    """Around its import. By default its native half logs dozens of lines a step."""
    chosen = "RUST_LOG" in os.environ
    os.environ.setdefault("RUST_LOG", "warn")
    try:
        yield
    finally:
        if not chosen:  # A fork server serves only procs whose variables are those that its imports read.
            del os.environ["RUST_LOG"]


class TorchFTLighthouse(Actor):
    """It also remembers how far the job has come, which TorchFT forgets with the last replica to know."""

    def __init__(self, viceroys: str, min_replicas: int) -> None:
        """It listens where Viceroy's own lighthouse, at `viceroys`, is reached from."""
        with quiet_torchft():
            from torchft.coordination import LighthouseServer

        remote = viceroys.startswith("tcp://")
        host = routes.own_address_toward(routes.host_of(viceroys)) if remote else "127.0.0.1"
        self._server = LighthouseServer(
            bind=f"{host}:0",
            min_replicas=min_replicas,
            join_timeout_ms=_JOIN_TIMEOUT_MS,
            quorum_tick_ms=_TICK_MS,
            heartbeat_timeout_ms=_HEARTBEAT_TIMEOUT_MS,
        )
        self._address = f"http://{host}:{self._server.address().rpartition(':')[2]}"
        self._rounds, self._finished = 0, False

    @endpoint
    def address(self) -> str:
        """Where TorchFT's managers find it."""
        return self._address

    @endpoint
    def committed(self, rounds: int) -> None:
        """A replica has made that many commits."""
        self._rounds = max(self._rounds, rounds)

    @endpoint
    def finished(self) -> None:
        """A replica has taken the last step."""
        self._finished = True

    @endpoint
    def progress(self) -> tuple[int, bool]:
        """The number of commits, and whether a replica has taken the last step."""
        return self._rounds, self._finished
