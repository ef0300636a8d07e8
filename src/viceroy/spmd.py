"""Runs programs that were written for torchrun on a proc mesh."""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib.machinery
import io
import multiprocessing
import os
import runpy
import socket
import sys
import types
import zipfile

from viceroy._base.import_hooks import after_import
from viceroy.actor import Actor, ProcMesh, context, endpoint, returns_future
from viceroy.actor.main_thread import on_main_thread

__all__ = ["AddrType", "SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async"]


class AddrType(enum.Enum):
    """The kind of address for `MASTER_ADDR`."""

    Default = "default"  # IPv6 if the host has it.
    IPv4 = "ipv4"
    IPv6 = "ipv6"


def _own_address(kind: AddrType) -> tuple[socket.AddressFamily, str]:
    families = {AddrType.IPv4: [socket.AF_INET], AddrType.IPv6: [socket.AF_INET6]}
    found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
    for wanted in families.get(kind, [socket.AF_INET6, socket.AF_INET]):
        for family, _, _, _, (address, *_) in found:
            # A link-local address is of no use to another host.
            if family == wanted and not str(address).startswith("fe80:"):
                return family, str(address)
    raise RuntimeError(f"{socket.gethostname()} has no {kind.name} address")


def set_torchrun_variables(master_addr: str, master_port: int, rank: int, ranks: int, per_host: int) -> None:
    """Sets what torchrun would, in the process of that rank."""
    variables = {
        "MASTER_ADDR": master_addr,
        "MASTER_PORT": master_port,
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": rank // per_host,
        "GROUP_WORLD_SIZE": ranks // per_host,
        "ROLE_NAME": "rank",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": ranks,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})


class SPMDActor(Actor):
    """Runs one rank of a torchrun program. The last dimension of its mesh is the one within a host."""

    def __init__(self) -> None:
        point = context().actor_instance.rank
        self.rank, self.world_size = point.rank, point.extent.nelements
        self.local_world_size = point.extent.sizes[-1] if point else 1
        self.group_rank, self.local_rank = divmod(self.rank, self.local_world_size)
        self.group_world_size = self.world_size // self.local_world_size

    @endpoint
    def get_host_port(self, use_ipaddr: AddrType | None) -> tuple[str, int]:
        """This host's name or address, and a port that is free on it."""
        family, host = _own_address(use_ipaddr) if use_ipaddr else (socket.AF_INET, socket.gethostname())
        with socket.socket(family) as probe:
            probe.bind(("", 0))
            return host, probe.getsockname()[1]

    @endpoint
    def setup_env(self, master_addr: str, master_port: int) -> None:
        """Sets torchrun's variables in this proc."""
        self._set_variables(master_addr, master_port)

    @endpoint
    def main(self, master_addr: str, master_port: int, script_args: list[str]) -> bool:
        """Runs `[path, ...]` or `["-m", module, ...]` as `__main__`, on the proc's main thread."""
        if script_args in ([], ["-m"]):
            raise ValueError("script_args must name a script, or -m and a module")
        self._set_variables(master_addr, master_port)
        try:
            run_as_main(script_args)
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise RuntimeError(f"{' '.join(script_args)} exited with {exit.code!r}") from exit
        return True

    def _set_variables(self, master_addr: str, master_port: int) -> None:
        set_torchrun_variables(master_addr, master_port, self.rank, self.world_size, self.local_world_size)


def _run_file(path: str) -> None:
    """As under `python`, `__file__` is absolute and `sys.argv[0]` is as given. With runpy they are equal."""
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    before, main = sys.modules["__main__"], types.ModuleType("__main__")
    main.__file__, main.__loader__ = path, importlib.machinery.SourceFileLoader("__main__", path)
    sys.modules["__main__"] = main
    try:
        exec(code, vars(main))
    finally:
        sys.modules["__main__"] = before


def _defined_in_main(name: str) -> object:
    """Not its imports: pickle names `torch.channels_last` after the first module that has a `torch`."""
    if isinstance(found := getattr(sys.modules["__main__"], name), types.ModuleType):
        raise AttributeError(name)
    return found


@functools.cache
def _free_ddp_safely() -> None:
    """Has a DDP model free its reducer before its process group.

    The last owner of a destroyed group joins Gloo's workers, which may need the GIL to finish. The group's
    Python object releases the GIL for that. The reducer does not, and would deadlock.
    """

    def free_reducer(model: object) -> None:
        for name in ("logger", "reducer"):
            vars(model).pop(name, None)

    def add_finalizer() -> None:
        sys.modules[module].DistributedDataParallel.__del__ = free_reducer

    module = "torch.nn.parallel.distributed"
    after_import({module: [add_finalizer]})


@on_main_thread
def run_as_main(arguments: list[str]) -> None:
    """Runs `[path, ...]` or `["-m", module, ...]` as `python` would, on the main thread."""
    _free_ddp_safely()
    # As under `python`. With a proc's own method, a DataLoader's workers would run the script again.
    multiprocessing.set_start_method(None, force=True)
    # Workers that are not plain forks send back the script's classes under this name.
    alias = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
    vars(alias)["__getattr__"] = _defined_in_main
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = list(arguments)
        sys.path.insert(0, os.path.dirname(path := os.path.abspath(arguments[0])))
        if os.path.isdir(path) or path.endswith(".pyc") or zipfile.is_zipfile(path):
            runpy.run_path(path, run_name="__main__")
        else:
            _run_file(path)


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Sets torchrun's variables in every proc. The default master is rank 0's host, at a free port."""
    if (master_addr is None) != (master_port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    actors = proc_mesh.spawn("spmd_setup", SPMDActor)
    try:
        if master_addr is None or master_port is None:
            master_addr, master_port = await actors.flatten("r").slice(r=0).get_host_port.call_one(use_ipaddr)
        await actors.setup_env.call(master_addr, master_port)
    finally:
        with contextlib.suppress(TimeoutError):
            await actors.stop()


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Sets torchrun's variables in every proc, and waits for that."""
    returns_future(setup_torch_elastic_env_async)(proc_mesh, master_addr, master_port, use_ipaddr).get()
