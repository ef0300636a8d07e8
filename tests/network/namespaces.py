"""Workers in namespaces of their own, on links that can be slowed, delayed and cut."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HOST = """
mount -t tmpfs none /dev/shm; mount -t tmpfs none "$1"; hostname "host$2"; ip link set lo up; echo; read wired
ip addr add 10.0.0.$2/24 dev wire; ip link set wire up; echo
export OMP_NUM_THREADS=1  # Each host would take all the cores that they share.
XDG_CACHE_HOME="$1/cache" exec "$3" -m viceroy worker tcp://10.0.0.$2:26600 --credentials "$4"
"""
_SYSTEM = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}


def lacks(*programs):
    """Why such a network cannot be made here, if it cannot."""
    if missing := [name for name in ("ip", *programs) if not shutil.which(name, path=_SYSTEM["PATH"])]:
        return f"needs {missing[0]}"
    wires = "ip link add type bridge && ip link add type veth"
    made = subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-c", wires], check=False)
    return "cannot make a network here" if made.returncode else None


def _pids_in(namespace):
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == namespace:
                yield int(link.parts[2])


class Cluster:
    """Host n, from 0, is 10.0.0.n+1 on a switch. A command behind `inside` runs there, as 10.0.0.254.

    The hosts share no network, pids or memory, and do not see the folder `hidden`. `scratch` is another.
    """

    def __init__(self, stack, hidden, scratch):
        self._stack, self._hidden, self._scratch = stack, hidden, scratch
        self._credentials = scratch / "credentials"
        subprocess.run(
            [sys.executable, "-m", "viceroy", "credentials", self._credentials], stdout=-3, check=True
        )
        switch = self._start("unshare", "--map-root-user", "--net", "sh", "-c", "echo; read end")
        self.inside = self._entering(switch)
        self.ip("link set lo up", "link add switch up type bridge", "addr add 10.0.0.254/24 dev switch")
        self.workers = []

    @staticmethod
    def _entering(process):
        return ["nsenter", "--target", str(process.pid), "--user", "--net", "--preserve-credentials"]

    def _start(self, *arguments):
        process = self._stack.enter_context(subprocess.Popen(arguments, stdin=-1, stdout=-1, bufsize=0))
        self._stack.callback(process.kill)
        assert process.stdout.readline()
        return process

    def _run(self, host, command, lines):
        inside = self.inside if host is None else self._entering(self.workers[host])
        subprocess.run([*inside, *command], input="\n".join([*lines, ""]), text=True, check=True, env=_SYSTEM)

    def ip(self, *commands):
        self._run(None, ["ip", "-batch", "-"], commands)

    def flags(self, count, megabits=0, delay_ms=0, loss=0):
        """Starts that many hosts. Each sends and receives at that rate, and what it sends takes that long.

        With a delay, `loss` is the share of its frames that never arrive.
        """
        for number in range(1, count + 1):
            unshare = "unshare --net --mount --pid --ipc --uts --kill-child --mount-proc sh -ec".split()  # noqa: SIM905
            arguments = [self._hidden, str(number), sys.executable, self._credentials]
            self.workers.append(worker := self._start(*self.inside, *unshare, HOST, "sh", *arguments))
            if delay_ms:
                self._start(
                    *self.inside, self._delay_program(), "wire", f"port{number}", str(delay_ms), str(loss)
                )
                self.ip(f"link set port{number} master switch up", f"link set wire netns {worker.pid}")
            else:
                self.ip(f"link add port{number} master switch up type veth peer name wire netns {worker.pid}")
            worker.stdin.write(b"\n")
            assert worker.stdout.readline()
            for host, device in [(number - 1, "wire"), (None, f"port{number}")] if megabits else ():
                limit = f"root tbf rate {megabits}mbit burst 256kb latency 50ms"
                self._run(host, ["tc", "-batch", "-"], [f"qdisc add dev {device} {limit}"])
        addresses = ",".join(f"tcp://10.0.0.{number}:26600" for number in range(1, count + 1))
        return ["--workers", addresses, "--credentials", self._credentials]

    def _delay_program(self):
        if not (program := self._scratch / "delay").exists():
            source = Path(__file__).with_name("delay.cpp")
            subprocess.run(
                [os.environ.get("CXX", "g++"), "-std=c++20", "-O2", "-o", program, source], check=True
            )
        return program

    def filter(self, host, *rules):
        """Replaces the nftables rules for what arrives at that host."""
        chain = ["table ip t { chain c { type filter hook input priority 0", *rules, "}; }"]
        self._run(host, ["nft", "-f", "-"], ["flush ruleset", *chain])

    @staticmethod
    def number_of(name):
        """That of the host with this name, or None for this machine."""
        return int(found[1]) - 1 if (found := re.fullmatch(r"host(\d+)", name)) else None

    def pid_outside(self, host, pid):
        for each in _pids_in(os.readlink(f"/proc/{self.workers[host].pid}/ns/pid_for_children")):
            with contextlib.suppress(OSError):
                if f"NSpid:\t{each}\t{pid}\n" in Path(f"/proc/{each}/status").read_text():
                    return each
        raise LookupError(pid)
