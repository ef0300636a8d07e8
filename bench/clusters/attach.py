"""Attaches 64 hosts and calls all of them, beside Monarch. `make bench` runs it.

Each host is a worker in network and UTS namespaces of its own, which is idle before the clock starts.
"""

import argparse
import contextlib
import importlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from rows import against, print_table

PEERS_PYTHON = Path(__file__).resolve().parents[2] / ".venv-peers/bin/python"
PORT, TARGET = 26600, 5
HOST = """hostname "h$0"; echo; read -r wired; ip link set lo up
ip addr add "10.0.0.$0/24" dev wire; ip link set wire up; exec "$@"
"""


def access(system: str, folder: Path) -> dict:
    """Monarch has no authentication."""
    keys = {"ca": folder / "ca.pem", "private_key": folder / "key.pem"}
    return keys if system == "viceroy" else {"ca": "trust_all_connections"}


def worker(system: str, folder: Path, number: int) -> None:
    api = importlib.import_module(f"{system}.actor")
    api.run_worker_loop_forever(address=f"tcp://10.0.0.{number}:{PORT}", **access(system, folder))


def client(system: str, folder: Path, count: int) -> None:
    api = importlib.import_module(f"{system}.actor")

    class Name(api.Actor):
        @api.endpoint
        def get(self) -> str:
            return socket.gethostname()

    api.enable_transport("tcp")
    api.this_host().initialized.get()  # The client's own start is not timed.
    start = time.perf_counter()
    workers = [f"tcp://10.0.0.{number}:{PORT}" for number in range(1, count + 1)]
    hosts = api.attach_to_workers(workers=workers, **access(system, folder))
    procs = hosts.spawn_procs()
    names = list(procs.spawn("name", Name).get.call().get().values())
    seconds = time.perf_counter() - start
    assert names == [f"h{number}" for number in range(1, count + 1)], names
    procs.stop().get()
    print(seconds, flush=True)


def wait_until_idle() -> None:
    def busy() -> int:
        user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
        return user + nice + system

    for _ in range(60):
        before = busy()
        time.sleep(0.5)
        if busy() - before < 0.15 * os.sysconf("SC_CLK_TCK"):
            return
    print("The machine is not idle.", file=sys.stderr)


def wait_until_listening(number: int, host: subprocess.Popen) -> None:
    while host.poll() is None:
        with contextlib.suppress(OSError), socket.create_connection((f"10.0.0.{number}", PORT), 1):
            return
        time.sleep(0.1)
    sys.exit(f"worker {number} ended with status {host.returncode}")


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def measure(system: str, folder: Path, count: int, trials: int) -> None:
    """As the first process of its own pid namespace, so the workers end with it."""
    python = [sys.executable if system == "viceroy" else PEERS_PYTHON, __file__, system, folder]
    names = "".join(f"10.0.0.{number} h{number}\n" for number in range(1, count + 1))
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n10.0.0.254 client\n{names}")
    subprocess.run(["mount", "--bind", folder / "hosts", "/etc/hosts"], check=True)
    socket.sethostname("client")
    ip("link set lo up", "link add switch up type bridge", "addr add 10.0.0.254/24 dev switch")
    hosts = {}
    for number in range(1, count + 1):
        command = [
            "unshare",
            "--net",
            "--uts",
            "sh",
            "-ec",
            HOST,
            str(number),
            *python,
            "worker",
            str(number),
        ]
        hosts[number] = host = subprocess.Popen(command, stdin=-1, stdout=-1, bufsize=0)
        host.stdout.readline()
        ip(f"link add port{number} master switch up type veth peer name wire netns {host.pid}")
        host.stdin.write(b"\n")
    for number, host in hosts.items():
        wait_until_listening(number, host)
    for _ in range(trials):
        wait_until_idle()
        subprocess.run([*python, "client", str(count)], check=True, timeout=600)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=64)
    parser.add_argument("--trials", type=int, default=3)
    flags, seconds = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [sys.executable, "-m", "viceroy", "credentials", folder], check=True, capture_output=True
        )
        for system in ("viceroy", "monarch"):
            apart = [
                "unshare",
                "--map-root-user",
                "--net",
                "--uts",
                "--mount",
                "--pid",
                "--kill-child",
                "--mount-proc",
            ]
            inner = [sys.executable, __file__, system, folder, "measure", str(flags.hosts), str(flags.trials)]
            done = subprocess.run([*apart, *inner], capture_output=True, text=True, timeout=1800, check=False)
            if done.returncode:
                sys.exit(f"{system} failed:\n{done.stderr[-4000:]}")
            seconds[system] = [float(line) for line in done.stdout.split()]
            if "not idle" in done.stderr:
                print("The machine was not idle before every trial.")
    what = f"Attach {flags.hosts} hosts, start a proc on each and call all"
    print_table([against(what, seconds["viceroy"], "Monarch", seconds["monarch"], TARGET)])


if __name__ == "__main__":
    match sys.argv[1:]:
        case [system, folder, "worker" | "client" | "measure" as role, *numbers]:
            globals()[role](system, Path(folder), *map(int, numbers))
        case _:
            main()
