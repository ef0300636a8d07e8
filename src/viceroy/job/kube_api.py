"""The official Kubernetes client, in terms of plain JSON and RuntimeError."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import json
import os
import re
import select
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from viceroy._base import linux
from viceroy._base.extras import install_command

from ._file_format import stored
from .worker_job import tcp

_SECONDS = 30
_RETRY_SECONDS = 60.0
_FIELDS = ["host", "api_key", "api_key_prefix", "verify_ssl", "proxy", "tls_server_name"]
_FILES = ["ssl_ca_cert", "cert_file", "key_file"]
_reached: set[KubeConfig] = set()  # A server that has never answered is more likely wrong than restarting.


def _package() -> Any:
    try:
        import kubernetes
    except ImportError:
        raise RuntimeError(f"Kubernetes needs its client: {install_command('kubernetes')}") from None
    return kubernetes


@stored("Origin")
class _Origin(NamedTuple):
    files: str
    context: str
    server: str


@stored("KubeConfig")
@dataclass(frozen=True)
class KubeConfig:
    """How to reach a cluster: by default a pod's service account, and elsewhere the user's kubeconfig."""

    path: str | None = None
    fields: str | None = None  # Of a client's Configuration, as JSON.
    _origin: _Origin | None = dataclasses.field(default=None, init=False, repr=False)

    @staticmethod
    def from_path(path: str | os.PathLike[str]) -> KubeConfig:
        """Uses the kubeconfig in that file."""
        return KubeConfig(os.path.abspath(os.path.expanduser(path)))

    @staticmethod
    def from_config(config: Any) -> KubeConfig:
        """Uses a `kubernetes.client.Configuration`, of which it keeps a copy."""
        fields = {name: getattr(config, name, None) for name in _FIELDS}
        for name in _FILES:  # The client puts inline certificates in files that it removes at exit.
            if path := getattr(config, name):
                fields[name] = {"base64": base64.b64encode(Path(path).read_bytes()).decode()}
        return KubeConfig(fields=json.dumps(fields))

    @property
    def inside(self) -> bool:
        """Whether it stands for the service account of the pod that this process is in."""
        return not self.path and not self.fields and "KUBERNETES_SERVICE_HOST" in os.environ


def _files(kubeconfig: KubeConfig) -> str:
    paths = kubeconfig.path or os.environ.get("KUBECONFIG") or "~/.kube/config"
    return ":".join(os.path.abspath(os.path.expanduser(each)) for each in paths.split(":") if each)


def _load(files: str, context: str | None) -> Any:
    configuration = _package().client.Configuration()
    _package().config.load_kube_config(files, context, client_configuration=configuration)
    return configuration


def pinned(kubeconfig: KubeConfig) -> KubeConfig:
    """A copy that keeps leading to today's server, whichever context is current later."""
    kubeconfig = KubeConfig(kubeconfig.path, kubeconfig.fields)
    if kubeconfig.fields or kubeconfig.inside:
        return kubeconfig
    package, files = _package(), _files(kubeconfig)
    try:
        context = package.config.list_kube_config_contexts(files)[1]["name"]
        object.__setattr__(kubeconfig, "_origin", _Origin(files, context, _load(files, context).host))
    except Exception as error:
        raise RuntimeError(f"cannot read {files}: {error}") from None
    return kubeconfig


def server(kubeconfig: KubeConfig) -> str | None:
    """The address of the API server, if that has been recorded."""
    if kubeconfig.fields:
        return str(json.loads(kubeconfig.fields)["host"])
    return kubeconfig._origin.server if kubeconfig._origin and not kubeconfig.inside else None


def _find_again(origin: _Origin, files_now: str) -> Any:
    """The context may have been renamed, or be in other files on this machine."""
    causes = []
    for files in dict.fromkeys([origin.files, files_now]):
        for context in (origin.context, None):
            try:
                if (configuration := _load(files, context)).host == origin.server:
                    return configuration
                causes.append(f"it leads to {configuration.host}")
            except Exception as error:
                causes.append(str(error).rstrip("."))
    raise RuntimeError(
        f"the job was made on {origin.server} through the context {origin.context} of {origin.files}, but "
        f"now {causes[0]}. Use a context for that server, or if it has gone, delete the job's saved state"
    )


def _in_memory(data: bytes) -> str:
    """The path of a file that lasts as long as this process."""
    descriptor = linux.memfd_create("certificate")
    os.write(descriptor, data)
    return f"/proc/self/fd/{descriptor}"


@functools.lru_cache(16)
def _configuration(kubeconfig: KubeConfig) -> Any:
    package = _package()
    configuration = package.client.Configuration()
    try:
        if kubeconfig.fields:
            for name, value in json.loads(kubeconfig.fields).items():
                held = name in _FILES and isinstance(value, dict)
                setattr(configuration, name, _in_memory(base64.b64decode(value["base64"])) if held else value)
        elif kubeconfig.inside:
            package.config.load_incluster_config(configuration)
        elif kubeconfig._origin:
            configuration = _find_again(kubeconfig._origin, _files(kubeconfig))
        else:
            configuration = _load(_files(kubeconfig), None)
    except Exception as error:
        raise RuntimeError(
            f"cannot use {kubeconfig.path or 'the Kubernetes configuration'}: {error}"
        ) from None
    configuration.retries = 0  # `Api.call` does that, and knows which requests may have had an effect.
    return configuration


def plain(value: Any) -> Any:
    """A copy of one of the client's models, as JSON values. To Kubernetes a null field is an absent one."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [plain(each) for each in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return _package().client.ApiClient().sanitize_for_serialization(value)


class ApiError(RuntimeError):
    """The API server has refused a request, or has not answered."""

    def __init__(self, text: str, status: int, retry_after: str = "") -> None:
        super().__init__(text)
        self.status = status  # 0 if there was no answer.
        self.wait = int(retry_after) if retry_after.isdecimal() else 1
        self.final = 400 <= status < 500 and status != 429  # Asking again would not help.


@dataclass(frozen=True)
class Api:
    """One namespace of one cluster."""

    kubeconfig: KubeConfig
    namespace: str

    def client(self) -> Any:
        """A new `kubernetes.client.ApiClient`."""
        return _package().client.ApiClient(_configuration(self.kubeconfig))

    def own_pod(self) -> dict[str, str] | None:
        """A reference to the pod that this process is in, if that is in the namespace.

        The service account's token names it, which a host name need not.
        """
        if "KUBERNETES_SERVICE_HOST" not in os.environ:
            return None
        for token in _configuration(self.kubeconfig).api_key.values():
            with contextlib.suppress(LookupError, ValueError, TypeError):
                claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["kubernetes.io"]
                name, uid = claims["pod"]["name"], claims["pod"]["uid"]
                if claims["namespace"] == self.namespace:
                    return {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}
        return None

    def call(self, verb: str, kind: str, name: str = "", body: object = None, **query: str) -> Any:
        """Makes a request and returns its JSON.

        It tries for a minute while the server is busy or restarting.
        """
        deadline, in_doubt, renewed = time.monotonic() + _RETRY_SECONDS, False, False
        while True:
            try:
                answer = self._call_once(verb, kind, name, body, query)
                _reached.add(self.kubeconfig)
                return answer
            except ApiError as error:
                if error.status:
                    _reached.add(self.kubeconfig)
                if error.status == 409 and verb == "POST" and in_doubt:
                    return body  # An earlier try has made it.
                if error.status == 401 and not renewed and not self.kubeconfig.fields:
                    _configuration.cache_clear()  # The client reads a kubeconfig's `tokenFile` only once.
                    renewed = True
                    continue
                if error.final or self.kubeconfig not in _reached or time.monotonic() + error.wait > deadline:
                    raise
                in_doubt |= error.status != 429
                time.sleep(error.wait)

    def _call_once(self, verb: str, kind: str, name: str, body: object, query: dict[str, str]) -> Any:
        action = {"POST": "create", "GET": "read" if name else "list"}.get(verb, verb.lower())
        options: dict[str, Any] = {
            re.sub("([A-Z])", r"_\1", key).lower(): value for key, value in query.items()
        }
        options |= {key: value for key, value in {"name": name, "body": body}.items() if value}
        models = _package().client
        with self.client() as client:
            groups = {"statefulsets": models.AppsV1Api, "jobs": models.BatchV1Api}
            group = groups.get(kind, models.CoreV1Api)(client)
            method = getattr(group, f"{action}_namespaced_{kind[:-1].replace('set', '_set')}")
            try:
                answer = method(
                    namespace=self.namespace, _request_timeout=_SECONDS, _preload_content=False, **options
                )
                return json.loads(answer.data)
            except models.ApiException as error:
                words = error.reason
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    words = json.loads(error.body)["message"]
                text, headers = f"Kubernetes would not {action} {kind}: {words}", error.headers or {}
                raise ApiError(text, error.status or 0, headers.get("Retry-After", "")) from None
            except ValueError as error:
                raise ApiError(f"the {kind[:-1]} is not valid: {' '.join(str(error).split())}", 400) from None
            except Exception as error:
                raise ApiError(f"cannot reach {client.configuration.host}: {error}", 0) from None


@functools.cache
def forward(api: Api, pod: str, uid: str, port: int) -> str:
    """An address on loopback that leads to the pod's port. Once that pod has gone, it refuses connections."""
    listener = socket.create_server(("127.0.0.1", 0))

    def gone() -> bool:
        try:
            return bool(api.call("GET", "pods", pod)["metadata"]["uid"] != uid)
        except RuntimeError as error:
            return isinstance(error, ApiError) and error.status == 404

    def relay(near: socket.socket) -> None:
        from kubernetes.stream import portforward

        # A broken link is the runtime's to notice, and to dial again.
        with near, contextlib.suppress(Exception), api.client() as client:
            connect = _package().client.CoreV1Api(client).connect_get_namespaced_pod_portforward
            with contextlib.closing(portforward(connect, pod, api.namespace, ports=str(port))) as tunnel:
                ends = [near, tunnel.socket(port)]
                ends[1].setblocking(True)
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                watch = select.poll()
                for end in ends:
                    watch.register(end, select.POLLIN)
                while True:
                    for descriptor, _ in watch.poll():
                        source, sink = ends if descriptor == near.fileno() else ends[::-1]
                        if not (data := source.recv(1 << 16)):
                            return
                        sink.sendall(data)

    def serve() -> None:
        with listener:
            while (near := listener.accept()[0]) and not gone():
                threading.Thread(target=relay, args=[near], daemon=True).start()
            near.close()

    threading.Thread(target=serve, name="viceroy-forward", daemon=True).start()
    return tcp(*listener.getsockname())
