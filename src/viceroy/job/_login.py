"""Jobs on machines that are there already, with a process on this one for each."""

from __future__ import annotations

import shlex
import socket
import time
from abc import abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from ._file_format import stored
from .processes import Log, Process, end
from .worker_job import START_SECONDS, Start, Worker, WorkerJob, beside_worker, changing, tcp

# After the user's own arguments, which therefore win. There is no terminal to ask for a password on.
_SSH_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]
_RETRY_SECONDS = 5.0


@stored("ProcessState")
@dataclass(frozen=True)
class ProcessState:
    """The process on this machine that runs one worker, and how that worker is reached."""

    pid: int
    channel: str  # The worker's address; empty if its log will tell.
    log: Log | None = None


@stored("LoginJob")
class LoginJob(WorkerJob):
    """The base of jobs on machines that are there already. A subclass gives `_start_host`."""

    def __init__(self) -> None:
        super().__init__({})
        self._hosts: dict[str, list[str]] = {}
        self._started: dict[str, tuple[Process, ProcessState]] = {}
        self._logs: list[Path] = []

    def add_mesh(self, name: str, hosts: Sequence[str]) -> None:
        """Adds a mesh of the machines with these names."""
        if isinstance(hosts, str):
            raise TypeError("hosts is a list of names, not one string")
        self._add(name, len(hosts))
        self._hosts[name] = list(hosts)

    @abstractmethod
    def _start_host(self, host: str) -> ProcessState:
        """Starts a process here that runs a worker there, and whose end ends the worker."""

    def _names(self) -> list[str]:
        return [host for hosts in self._hosts.values() for host in hosts]

    def _requirements(self) -> object:
        return self._hosts

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError(f"{self} has no batch mode")
        self._logs = []
        try:
            for host in dict.fromkeys(self._names()):
                self._start(host)
        except BaseException:
            self._kill()
            raise

    def _start(self, host: str) -> None:
        state = self._start_host(host)
        self._started[host] = Process.of(state.pid), state

    def _run(
        self, command: Sequence[str], settings: bytes, env: dict[str, str] | None = None
    ) -> ProcessState:
        folder = self.folder or self._default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._logs.append(path := folder / f"worker-{(self.apply_id or '')[:8]}-{len(self._logs)}.log")
        return ProcessState(Process.start(command, path, settings, env).pid, "", Log(path))

    def _await(self, host: str) -> Worker:
        process, state = self._started[host]
        deadline = time.monotonic() + START_SECONDS
        while state.log:
            alive = process.alive()
            if said := state.log.news("address"):
                return Worker(said[0]["address"], host)
            if not alive or time.monotonic() > deadline:
                raise RuntimeError(f"the worker on {host} did not start: {state.log.tail()}")
            self._pause(0.01)
        return Worker(state.channel, host)

    def workers(self) -> list[Worker]:
        """Waits until every worker listens. If one cannot start, it kills the job and raises."""
        try:
            return [self._await(host) for host in self._names()]
        except RuntimeError:
            self.kill()
            raise

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """Starts another worker on the same machine, once that can be reached again."""
        if lost.host in avoid:
            raise RuntimeError(f"there is no machine to take the place of {lost.host}")
        deadline = time.monotonic() + START_SECONDS
        while True:
            with changing:
                self._check_active()
                self._end([self._started[lost.host][0]])
                self._start(lost.host)
                self._save()
            try:
                return self._await(lost.host)
            except RuntimeError:
                if time.monotonic() > deadline:
                    raise
            self._pause(_RETRY_SECONDS)

    def alive(self) -> bool:
        """Whether the process of every worker still runs."""
        return all(process.alive() for process, _ in self._started.values())

    def logs(self) -> list[Path]:
        """The files on this machine that hold the workers' output."""
        return self._logs

    def dry_run(self) -> str:
        """The names of the machines."""
        return "\n".join(self._names())

    def _end(self, processes: Iterable[Process]) -> None:
        """Ends these processes.

        A worker with a sidecar ends with that, so one that another machine started is left alone.
        """
        end(each for each in processes if not self.sidecar or each.is_here)

    def _kill(self) -> None:
        self._end(process for process, _ in self._started.values())
        self._started = {}


@stored("Tunnel")
class Tunnel:
    """An `ssh -L` to one worker. It lasts as long as the job."""

    def __init__(self, ssh: Sequence[str], host: str, address: str, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.address = tcp("127.0.0.1", port)
        forward = ["-N", "-oExitOnForwardFailure=yes", "-oControlPath=none", "-L"]
        log.parent.mkdir(parents=True, exist_ok=True)
        self.process = Process.start(
            [*ssh, *_SSH_OPTIONS, *forward, f"127.0.0.1:{port}:{urlsplit(address).netloc}", "--", host], log
        )


@stored("SSHJob")
class SSHJob(LoginJob):
    """Hosts that `ssh` reaches. With `out_of_cluster`, all traffic goes through ssh to the first host."""

    def __init__(
        self,
        python_exe: str = "python",
        ssh_args: Sequence[str] = (),
        monarch_port: int = 22222,
        transport: str = "tcp",
        *,
        setup: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        interface: str | None = None,
        out_of_cluster: bool = False,
    ) -> None:
        super().__init__()
        if transport != "tcp":
            raise ValueError(f"the transport must be tcp, not {transport!r}")
        self._how = Start(python_exe, setup, wrapper, interface)
        self._ssh, self._port, self._outside = ["ssh", *ssh_args], monarch_port, out_of_cluster
        self._tunnel: Tunnel | None = None

    def _requirements(self) -> object:
        return self._hosts, self._how, self._ssh, self._port, self._outside

    def _command(self, host: str) -> list[str]:
        return [*self._ssh, *_SSH_OPTIONS, "--", host, "exec " + shlex.join(self._how.with_setup())]

    def _create(self, client_script: str | None) -> None:
        self._new_credentials()
        super()._create(client_script)

    def _start_host(self, host: str) -> ProcessState:
        settings = self._settings(port=self._port, interface=self._how.interface, ssh=True)
        return self._run(self._command(host), settings)

    def gateway(self, worker: Worker) -> str | None:
        """With `out_of_cluster`, the near end of a tunnel to the first host."""
        if not self._outside or beside_worker():
            return None
        if self._tunnel is None or not self._tunnel.process.alive():
            first = self._await(self._names()[0])
            self._tunnel = Tunnel(self._ssh, first.host, first.address, self._logs[0].with_name("tunnel.log"))
            self._save()
        return self._tunnel.address

    def dry_run(self) -> str:
        """The ssh command for each machine."""
        return "\n".join(shlex.join(self._command(host)) for host in dict.fromkeys(self._names()))

    def _kill(self) -> None:
        super()._kill()
        self._end([self._tunnel.process] if self._tunnel else [])
        self._tunnel = None

    def __str__(self) -> str:
        return f"the workers on {', '.join(dict.fromkeys(self._names()))}"
