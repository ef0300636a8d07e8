"""Runs the workloads that cross hosts on one system, and writes their costs as workloads.py does.

It must be the first process of its own network, UTS and pid namespaces. The workers share a second network
namespace, so all that the controller sends them crosses one counted link.
"""

import contextlib
import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from systems import Meshes
from workloads import SIZE, Costs, seconds_of

HOSTS = 16
NEAR, FAR, FIRST_PORT = "10.0.0.1", "10.0.0.2", 26600


def access(system: str, folder: str) -> dict[str, Any]:
    """Monarch has no authentication."""
    keys = {"ca": Path(folder, "ca.pem"), "private_key": Path(folder, "key.pem")}
    return keys if system == "viceroy" else {"ca": "trust_all_connections"}


def shell(text: str) -> None:
    subprocess.run(["sh", "-ec", text], check=True)


class Cluster:
    def __init__(self, system: str, folder: str) -> None:
        self.name, self.folder, self.started = system, folder, 0
        if system == "viceroy":
            subprocess.run(
                [sys.executable, "-m", system, "credentials", folder], check=True, capture_output=True
            )
        holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "sh", "-c", "echo; read -r _"], stdin=-1, stdout=-1
        )
        holder.stdout.readline()
        self.holder, self.enter = holder, f"nsenter --net --uts --target {holder.pid}"
        shell(f"ip link add wire type veth peer name wire netns {holder.pid}")
        for prefix, address in (("", NEAR), (self.enter, FAR)):
            shell(f"{prefix} hostname {address}; {prefix} ip addr add {address}/24 dev wire")
            shell(f"{prefix} ip link set lo up; {prefix} ip link set wire up")
        importlib.import_module(f"{system}.actor").enable_transport("tcp")
        self.system = Meshes(system)

    def start(self, count: int) -> Any:
        """One proc with an actor on each of that many new hosts."""
        ports = range(FIRST_PORT + self.started, FIRST_PORT + self.started + count)
        self.started += count
        command = [*self.enter.split(), sys.executable, __file__, "worker", self.name, self.folder]
        for port, worker in [(port, subprocess.Popen([*command, str(port)])) for port in ports]:
            while not listens(port):
                if worker.poll() is not None:
                    sys.exit(f"a worker ended with status {worker.returncode}")
                time.sleep(0.1)
        workers = [f"tcp://{FAR}:{port}" for port in ports]
        hosts = self.system.api.attach_to_workers(workers=workers, **access(self.name, self.folder))
        procs = hosts.spawn_procs({"n": 1}, **self.system.light)
        return procs, procs.spawn("worker", self.system.worker)


def listens(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((FAR, port), 1):
        return True
    return False


def bytes_sent() -> int:
    return int(Path("/proc/net/dev").read_text().partition("wire:")[2].split()[8])


def remote_call(cluster: Cluster) -> Costs:
    group = cluster.start(1)
    send = group[1].echo.call_one
    assert send(1).get() == 1
    costs = {"remote_call": seconds_of(lambda: send(1).get(), 2000, warm_up=200)}
    cluster.system.stop(group)
    return costs


def broadcast(cluster: Cluster) -> Costs:
    import numpy

    group, array, copies = cluster.start(HOSTS), numpy.ones(SIZE, numpy.uint8), []
    assert cluster.system.call_all(group, "echo", 1) == [1] * HOSTS
    for _ in range(3):
        before = bytes_sent()
        assert list(group[1].do.call("touch", array).get().values()) == [SIZE // 4096] * HOSTS
        copies.append((bytes_sent() - before) / SIZE)
    cluster.system.stop(group)
    return {"broadcast": copies}


def main(name: str, out: str, *chosen: str) -> None:
    # With its default of 16, Monarch sends every host a copy. With 1 it fails.
    os.environ["HYPERACTOR_MESH_MAX_CAST_FANOUT"] = "2"
    with tempfile.TemporaryDirectory() as folder, open(out, "a") as file:
        cluster = Cluster(name, folder)
        for workload in (remote_call, broadcast):
            if workload.__name__ in chosen:
                print(json.dumps({name: workload(cluster)}), file=file, flush=True)
    os._exit(0)  # The namespace's end takes the workers with it.


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["worker", system, folder, port]:
            api = importlib.import_module(f"{system}.actor")
            api.run_worker_loop_forever(address=f"tcp://{FAR}:{port}", **access(system, folder))
        case arguments:
            main(*arguments)
