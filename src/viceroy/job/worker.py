"""What a job runs on each machine: `python -m viceroy.job.worker [SETTINGS]`.

The settings, and with them the credentials, are a line of JSON in that file or on standard input.
"""

import contextlib
import errno
import json
import os
import select
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from viceroy import _core
from viceroy._base.text import say
from viceroy.actor.workers import TRUST_ALL, drain_workers, start_worker
from viceroy.job import _lease
from viceroy.job.processes import MARK
from viceroy.job.worker_job import SETTINGS_FORMAT, Sidecar, is_own, tcp


def _announce(output: int = 1, **fields: object) -> None:
    with contextlib.suppress(OSError):
        os.write(output, f"{MARK}{json.dumps(fields)}\n".encode())


def _pass_on_warning(logs: str) -> None:
    _announce(warned=True)
    # The job may have lost the node whose srun carries this output.
    with contextlib.suppress(OSError), open(f"{logs}/slurm-{os.environ.get('SLURM_JOB_ID')}.log", "a") as log:
        log.write(f"{MARK}{json.dumps({'warned': True})}\n")


def _sidecar(settings: dict[str, Any]) -> Sidecar | None:
    """The sidecar to run on this machine. Its key is the one in the settings files that jobs have stored."""
    sidecar = Sidecar(*settings["companion"]) if settings.get("companion") else None
    return sidecar if sidecar and (not sidecar.needs or is_own(sidecar.needs)) else None


def _run_sidecar(sidecar: Sidecar, must_stay: bool) -> None:
    """Runs the sidecar, and then ends the worker.

    If the sidecar was killed, the worker stays, unless `must_stay` says that nothing else would ever end it.
    """
    with contextlib.suppress(OSError):
        if sidecar.run() < 0 and not must_stay:
            return
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)


def _write_beside(path: str) -> None:
    """Sends the output to a file, for a worker that is to outlive the ssh that carries it."""
    with Path(path).with_name(f"worker-{socket.gethostname()}.log").open("ab") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)


def _listen(settings: dict[str, Any]) -> str:
    name, bind = settings.get("name") or socket.gethostname(), settings.get("bind") or ""
    if interface := settings.get("interface"):
        if interface not in (known := dict(reversed(_core.interface_addresses()))):
            raise ValueError(
                f"no interface {interface!r} has an address; these do: {', '.join(sorted(known))}"
            )
        name = known[interface]
        os.environ.update(VICEROY_HOST=name, GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=f"={interface}")
    elif settings.get("ssh") and len(ends := os.environ.get("SSH_CONNECTION", "").split()) == 4:
        name = ends[2]  # The address that has just worked. The user's name for it may be only ssh's.
    both = not bind and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in bind else socket.AF_INET
    try:
        listener = socket.create_server((bind, settings["port"]), family=family, dualstack_ipv6=both)
    except OSError as error:
        if error.errno != errno.EADDRINUSE or settings.get("fixed_port"):
            raise
        listener = socket.create_server((bind, 0), family=family, dualstack_ipv6=both)  # Another job has it.
    return tcp(name, f"fd{listener.detach()}")


def _leave(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _leave_with_output(drains: bool) -> None:
    """Ends the worker when its output is closed, which is all that sshd does once its client has gone."""
    watch = select.poll()
    watch.register(1, 0)
    watch.poll()
    if drains:  # A run's trainers may have yet to save.
        return drain_workers()
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)


def _serve(settings: dict[str, Any], workspace: str) -> None:
    sys.path.insert(0, workspace := os.environ.setdefault("WORKSPACE_DIR", workspace))
    os.makedirs(workspace, exist_ok=True)
    with contextlib.suppress(OSError):
        os.chdir(settings.get("directory") or ".")
    sys.path.insert(1, os.getcwd())
    ca, key = (
        [pem.encode() for pem in settings["credentials"]] if settings["credentials"] else (TRUST_ALL, None)
    )
    # All that the worker starts inherits this, and so outlives a scheduler's warning.
    signal.signal(signal.SIGTERM, signal.SIG_IGN if settings.get("warned") else _leave)
    address, sidecar, output = settings.get("address") or _listen(settings), _sidecar(settings), os.dup(1)
    if sidecar and settings.get("ssh"):
        _write_beside(sidecar.output)
    if settings.get("lease"):
        _lease.begin(settings["lease"])
    address, wait = start_worker(key, ca, address)
    if settings.get("warned"):
        signal.signal(signal.SIGTERM, lambda *_: _pass_on_warning(settings["logs"]))
    if sidecar:
        threading.Thread(target=_run_sidecar, args=[sidecar, settings.get("ssh")], daemon=True).start()
    elif settings.get("ssh"):
        threading.Thread(target=_leave_with_output, args=[settings.get("drains")], daemon=True).start()
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    _announce(output, address=address, host=host, rank=int(os.environ.get("SLURM_PROCID", 0)))
    wait()


def main(arguments: Sequence[str]) -> None:
    """Runs a worker until it is shut down or signalled."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, _leave)
    try:
        settings = json.loads(Path(arguments[0]).read_text() if arguments else sys.stdin.readline())
        if settings["format"] != SETTINGS_FORMAT:
            raise ValueError("it has another version of Viceroy than the client")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with tempfile.TemporaryDirectory(
            prefix="viceroy-workspace-", ignore_cleanup_errors=True
        ) as workspace:
            _serve(settings, workspace)
    except KeyboardInterrupt:
        pass
    except (OSError, ValueError, RuntimeError) as error:
        if _lease.expired.is_set():  # It is no failure, after which the worker would be started again.
            return say(f"the worker on {socket.gethostname()} has ended, since its controller has gone")
        sys.exit(f"viceroy: the worker on {socket.gethostname()} failed: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
