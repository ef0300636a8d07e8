"""Which of this machine's addresses and interfaces leads to another."""

import os
import socket
from urllib.parse import urlsplit

from viceroy import _core
from viceroy._base import sockets


def host_of(address: str) -> str:
    """The host in a worker's address. For a local socket that is loopback."""
    return urlsplit(address.split("@")[0]).hostname or "127.0.0.1"


def is_here(name: str, address: str) -> bool:
    """Whether the host with that name or address is this machine."""
    names = {"127.0.0.1", "::1", "localhost", socket.gethostname(), os.environ.get("SLURMD_NODENAME")}
    return bool(names & {name, host_of(address)})


def own_address_toward(host: str) -> str:
    """The address at which that host can reach this one."""
    return os.environ.get("VICEROY_HOST") or sockets.address_toward(host)  # By its worker's --interface.


def use_interface_toward(host: str) -> None:
    """Tells Gloo and NCCL which interface leads to the host.

    Left to themselves, they go by this host's name or take the first interface.
    """
    interfaces = {address: name for name, address in _core.interface_addresses()}
    name = interfaces.get(own_address_toward(host)) or interfaces.get(sockets.address_toward(host))
    if not name:
        raise RuntimeError(f"no network interface has an address that leads to {host}")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
