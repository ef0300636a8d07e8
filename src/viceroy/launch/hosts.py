"""The machines of a run, and what they have in common with the controller's."""

import contextlib
import ipaddress
import os
import socket
import tempfile
from pathlib import Path

from viceroy import ft, gpu
from viceroy._base import routes
from viceroy._base.usage import UsageError
from viceroy.actor import (
    Actor,
    ActorError,
    SupervisionError,
    attach_to_workers,
    endpoint,
    make_credentials,
    start_worker_loop_forever,
    this_host,
)
from viceroy.actor.workers import TRUST_ALL
from viceroy.config import configured
from viceroy.ft.seat import read_credentials
from viceroy.job.worker_job import Worker, tcp
from viceroy.launch.provider import JobHosts
from viceroy.orchestrator.cluster import Cluster
from viceroy.settings.run import RunConfig
from viceroy.storage.locations import is_url


class _Probe(Actor):
    @endpoint
    def look(self, markers: list[str], count_gpus: bool) -> tuple[list[bool], int, str]:
        import torch

        usable = count_gpus and gpu.platform() != "none" and torch.cuda.is_available()
        gpus = torch.cuda.device_count() if usable else 0
        return (
            [os.path.exists(marker) for marker in markers],
            gpus,
            torch.cuda.get_device_name(0) if gpus else "",
        )


def _lighthouse_address(workers: list[str]) -> str:
    """One of the workers may be on this machine, and be known here by a loopback address."""
    own = "127.0.0.1"
    for worker in (worker for worker in workers if worker.startswith("tcp://")):
        if not ipaddress.ip_address(own := routes.own_address_toward(routes.host_of(worker))).is_loopback:
            break
    return tcp(own, 0)


def _start_worker(ca: bytes | str, private_key: bytes | None) -> str:
    """Starts one on loopback, which ends with this process."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    start_worker_loop_forever(
        address=f"tcp://127.0.0.1:fd{listener.detach()}", ca=ca, private_key=private_key
    )
    return f"tcp://127.0.0.1:{port}"


def _needs_network(config: RunConfig) -> bool:
    forced = os.environ.get("VICEROY_TRANSPORT", "").startswith(("tcp", "verbs"))
    return forced or bool({"host", "partition"} & set(config.fault))


def connect(config: RunConfig, check: bool = True) -> Cluster:
    """Attaches to `--workers`. With none, a run that needs a network or several hosts uses loopback."""
    workers, here = list(config.workers), [Worker("", socket.gethostname())]
    if not workers and not _needs_network(config):
        return Cluster([this_host()], here, "", None)
    try:
        given = None if config.credentials in ("", TRUST_ALL) else read_credentials(Path(config.credentials))
        credentials = given if workers else make_credentials()
        network = ft.Network(credentials, config.bulk)
        if not workers and "host" not in config.fault:
            return Cluster([this_host()], here, "tcp://127.0.0.1:0", network)
        ca, private_key = credentials or (TRUST_ALL, None)
        hosts = config.replicas * config.hosts_per_replica
        workers = workers or [_start_worker(ca, private_key) for _ in range(hosts)]
        mesh = attach_to_workers(workers=workers, ca=ca, private_key=private_key)
        if check:
            mesh.initialized.get()
        named = [Worker(address, address if config.workers else "127.0.0.1") for address in workers]
        lighthouse = None if config.detach else _lighthouse_address(workers)
        return Cluster([mesh.slice(hosts=i) for i in range(len(workers))], named, lighthouse, network)
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"Cannot use the workers: {error}.") from None


def allocate(config: RunConfig, provider: JobHosts, known: list[Worker] | None = None) -> Cluster:
    """Waits for the job's hosts, unless they are `known` from an earlier manager. Raises RuntimeError."""
    job = provider.job
    workers = known or job.workers()
    if known:  # They have been listening, so one that does not answer is not waited for as if starting.
        with configured(mesh_attach_config_timeout="5s"):
            mesh = job.attach(workers)
    else:
        mesh = provider.take_up(workers)
    hosts = [mesh.slice(hosts=i) for i in range(len(workers))]
    if config.launcher == "local":
        network = ft.Network(make_credentials(), config.bulk) if _needs_network(config) else None
        return Cluster(hosts, workers, None, network, provider)
    on_a_host = config.detach or job.gateway(workers[0]) is not None
    lighthouse = None if on_a_host else _lighthouse_address([worker.address for worker in workers])
    return Cluster(hosts, workers, lighthouse, ft.Network(job.credentials, config.bulk), provider)


class HostCheck:
    """Finds out what the hosts see and which GPUs they have.

    It also starts the trainers' fork servers, which import torch while the controller does other things.
    """

    def __init__(
        self, cluster: Cluster, config: RunConfig, preload: list[str], count_gpus: bool, may_fail: bool
    ) -> None:
        """With `may_fail`, `finish` waits for the imports even if nothing else has to be found out."""
        self._cluster, self._config = cluster, config
        self._stack = contextlib.ExitStack()
        markers = [self._marker_near(str(folder)) for folder in (config.out, config.checkpoints)]
        self._answers = []
        for host in cluster.hosts:
            procs = host.spawn_procs(name="probe", preload=preload)
            self._stack.callback(procs.kill)
            if count_gpus or config.remote or may_fail:
                self._answers.append(procs.spawn("probe", _Probe).look.call_one(markers, count_gpus))

    def _marker_near(self, folder: str) -> str:
        """A path that a host has only if it sees that folder."""
        with contextlib.suppress(OSError):  # One that cannot be written is reported later.
            if self._config.remote and not is_url(folder):
                parent = next(path for path in [Path(folder), *Path(folder).parents] if path.is_dir())
                return self._stack.enter_context(tempfile.TemporaryDirectory(prefix=".viceroy-", dir=parent))
        return "/"

    def finish(self) -> None:
        """Waits for the answers, and puts them in the cluster."""
        try:
            answers = [answer.get(self._config.patience) for answer in self._answers]
        except (ActorError, SupervisionError) as error:
            raise UsageError(f"A trainer cannot start: {str(error).strip().splitlines()[-1]}") from None
        names = {name for _, _, name in answers}
        self._cluster.gpu_name = names.pop() if len(names) == 1 else ""
        self._cluster.shared_out = all(sees[0] for sees, _, _ in answers)
        self._cluster.shared_checkpoints = all(sees[1] for sees, _, _ in answers)
        self._cluster.gpus = min((gpus for _, gpus, _ in answers), default=0)
        if "gpu-error" in self._config.fault and not self._cluster.gpus:
            raise UsageError("--fault gpu-error needs a GPU.")

    def close(self) -> None:
        """Ends its procs, and removes its markers."""
        self._stack.close()
