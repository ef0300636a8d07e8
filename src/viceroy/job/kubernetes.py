"""Hosts from Kubernetes: a Secret, and a StatefulSet for each mesh. It needs the `kubernetes` package."""

from __future__ import annotations

import base64
import contextlib
import copy
import datetime
import json
import math
import os
import re
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from viceroy._base.text import say

from ._file_format import stored
from ._interface import on_interface
from ._trait import JobTrait
from .kube_api import Api, ApiError, KubeConfig, forward, pinned, plain, server
from .worker_job import RENEWALS, Start, Worker, WorkerJob, beside_worker, changing, tcp

__all__ = ["ImageSpec", "KubeConfig", "KubernetesJob"]

_RDMA_RESOURCES = "rdma/", "amd.com/nic", "amd.com/vnic", "nvidia.com/hostdev"
_SETTINGS = "/etc/viceroy"
_WORKER_BOOTSTRAP_SCRIPT = f"from viceroy.job.worker import main; main(['{_SETTINGS}/worker.json'])"
_PORT = 26600
_INDEX = "apps.kubernetes.io/pod-index"
_NAME, _MESH, _JOB = "app.kubernetes.io/name", "monarch.pytorch.org/mesh-name", "app.kubernetes.io/instance"
_POLL_SECONDS = 0.5
_RETURN_SECONDS = 10.0  # How long Kubernetes has to remove a lost worker's pod, or to make one.
_LEAVE_SECONDS = 30.0
# Until Kubernetes knows that a node is dead, it may place a pod there, and then leaves it for five minutes.
_UNSEEN, _UNSEEN_SECONDS = "not taken up", 20.0
_RENEW_AGAIN_SECONDS = 2.0
_UNANSWERED_SECONDS = 3600.0
LEASE_SECONDS = _UNANSWERED_SECONDS  # An outage of the API server that is longer ends a healthy run.
# The seconds for which a pod may be held up so. The kubelet tries again, and a registry may only be busy.
_PATIENCE = {"InvalidImageName": 0.0, "ErrImageNeverPull": 0.0, "CrashLoopBackOff": 0.0}
_PATIENCE |= dict.fromkeys(["ImagePullBackOff", "CreateContainerConfigError", "CreateContainerError"], 120.0)

Json = dict[str, Any]


@dataclass(frozen=True)
class ImageSpec:
    """The image that a mesh's pods run."""

    image: str
    resources: Mapping[str, str | int] | None = None
    """For each pod, such as {"amd.com/gpu": 8, "rdma/hca": 1}."""


@stored("Mesh")
@dataclass(frozen=True)
class _Mesh:
    port: int
    selector: str | None
    rank_label: str
    template: Json | None  # None if its pods are there already.
    labels: Mapping[str, str]
    annotations: Mapping[str, str]


def _ready(pod: Json) -> bool:
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]


def _holdup(pod: Json) -> tuple[str, str]:
    """Why it is not ready: a reason, and more words."""
    status = pod["status"]
    for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
        if waiting := container.get("state", {}).get("waiting"):
            last = container.get("lastState", {}).get("terminated", {}).get("message")
            return waiting.get("reason", "waiting"), " ".join((last or waiting.get("message", "")).split())
    for condition in status.get("conditions", []):
        if condition["status"] == "False" and condition["type"] == "PodScheduled":
            return condition.get("reason", "Unscheduled"), condition.get("message", "")
    if pod["spec"].get("nodeName") and "startTime" not in status:
        return _UNSEEN, f"the node {pod['spec']['nodeName']} has not answered"
    return "starting", ""


def _overdue(pod: Json) -> bool:
    """A pod on a dead node is never seen to end, and until then its StatefulSet makes no other."""
    due = pod["metadata"].get("deletionTimestamp")
    return bool(due and datetime.datetime.fromisoformat(due).timestamp() + 5 < time.time())


def _has_terminal() -> bool:
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NOCTTY))
    except OSError:
        return False
    return True


@stored("KubernetesJob")
class KubernetesJob(WorkerJob):
    """Pods as hosts. A client outside the cluster reaches them by the API server's port forwarding.

    `secret` names a Secret with the `ca.pem` and `key.pem` of pods that are there already.
    """

    _clients_own = (*WorkerJob._clients_own, "_timeout", "_attach_to")

    def __init__(
        self,
        namespace: str,
        timeout: float | None = None,
        kubeconfig: KubeConfig | None = None,
        attach_to: str | None = None,
        *,
        python_exe: str = "python",
        setup: Sequence[str] = (),
        wrapper: Sequence[str] = (),
        interface: str | None = None,
        secret: str | None = None,
    ) -> None:
        super().__init__({})
        self._namespace, self._timeout, self._attach_to = namespace, timeout, attach_to
        self._kubeconfig, self._secret = kubeconfig or KubeConfig(), secret
        self._how = Start(python_exe, setup, wrapper, interface)
        self._specs: dict[str, _Mesh] = {}

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str = _INDEX,
        image_spec: ImageSpec | None = None,
        port: int = _PORT,
        pod_template: Any = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """Adds a mesh of pods.

        With neither `image_spec` nor `pod_template`, it attaches to pods that are there already.
        """
        if not re.fullmatch(r"[a-z][a-z0-9]{0,62}", name):
            raise ValueError(
                f"a mesh's name is 1 to 63 lowercase letters and digits, from a letter; not {name!r}"
            )
        if image_spec and pod_template:
            raise ValueError("give image_spec or pod_template, not both")
        template = plain(pod_template) if pod_template else None
        if image_spec:
            limits = dict(image_spec.resources or {})
            template = {
                "spec": {"containers": [{"image": image_spec.image, "resources": {"limits": limits}}]}
            }
        if template and (label_selector or pod_rank_label != _INDEX):
            raise ValueError("label_selector and pod_rank_label are only for pods that are there already")
        if not template and (labels or annotations):
            raise ValueError("labels and annotations need image_spec or pod_template")
        if template is not None and not (
            isinstance(pod := template.get("spec"), dict) and pod.get("containers")
        ):
            raise ValueError("a pod template needs spec.containers, the first of which runs the worker")
        if not 0 < port < 65536:
            raise ValueError(f"{port} is not a port")
        spec = _Mesh(port, label_selector, pod_rank_label, template, labels or {}, annotations or {})
        try:
            if template:
                self._pod_template(name, spec, {}, ())
        except (AttributeError, LookupError, TypeError) as error:
            raise ValueError(
                f"the pod template has a field that is missing or of the wrong kind: {error}"
            ) from None
        self._add(name, num_replicas)
        self._specs[name] = spec

    @property
    def _api(self) -> Api:
        return Api(self._kubeconfig, self._namespace)

    @property
    def _name(self) -> str:
        return f"viceroy-{(self.apply_id or 'new')[:8]}"

    def _set_name(self, mesh: str) -> str:
        return f"{self._name}-{list(self._specs).index(mesh)}{mesh[:24]}"

    def _own(self) -> list[str]:
        return [name for name, spec in self._specs.items() if spec.template]

    def _requirements(self) -> object:
        return self._namespace, self._how, self._specs, self._secret

    def can_run(self, spec: JobTrait) -> bool:
        """Whether these pods are there, are in the cluster that `spec` means, and are what it asks for."""
        if not isinstance(spec, KubernetesJob):
            return False
        mine, theirs = self._kubeconfig, pinned(spec._kubeconfig)
        if server(mine) and server(theirs):
            if server(mine) != server(theirs):
                return False
            self._kubeconfig = theirs  # The saved credentials may have expired.
        elif (mine.path, mine.fields) != (theirs.path, theirs.fields):
            return False
        return super().can_run(spec)

    def _pod_template(self, mesh: str, wanted: _Mesh, labels: Json, avoid: Collection[str]) -> Json:
        template = copy.deepcopy(wanted.template or {})
        metadata, pod = template.setdefault("metadata", {}), template["spec"]
        metadata["labels"] = {**metadata.get("labels", {}), **wanted.labels, **labels}
        metadata["annotations"] = {**metadata.get("annotations", {}), **wanted.annotations}
        for container in pod["containers"] + pod.get("initContainers", []):
            for amounts in filter(None, map(container.get("resources", {}).get, ["limits", "requests"])):
                amounts |= {name: str(amount) for name, amount in amounts.items()}  # As the client insists.
        worker = pod["containers"][0]
        # Kubernetes would expand $(NAME), and turn $$ into $.
        command = [word.replace("$", "$$") for word in self._how.with_setup(f"{_SETTINGS}/worker.json")]
        probe = {"tcpSocket": {"port": wanted.port}, "periodSeconds": 1, "failureThreshold": 600}
        usual = {"name": "worker", "command": command, "terminationMessagePolicy": "FallbackToLogsOnError"}
        worker |= {
            key: value for key, value in (usual | {"startupProbe": probe}).items() if key not in worker
        }
        if any(key.startswith(_RDMA_RESOURCES) for key in worker.get("resources", {}).get("limits", {})):
            capabilities = worker.setdefault("securityContext", {}).setdefault("capabilities", {})
            if "IPC_LOCK" not in (added := capabilities.setdefault("add", [])):
                added.append("IPC_LOCK")
        mounts, volumes = worker.setdefault("volumeMounts", []), pod.setdefault("volumes", [])
        items = [{"key": f"{mesh}.json", "path": "worker.json"}]
        mounts.append({"name": "viceroy", "mountPath": _SETTINGS, "readOnly": True})
        volumes.append({"name": "viceroy", "secret": {"secretName": self._name, "items": items}})
        if all(each["mountPath"] != "/dev/shm" for each in mounts):  # NCCL needs more than the usual 64 MiB.
            mounts.append({"name": "viceroy-shm", "mountPath": "/dev/shm"})
            volumes.append({"name": "viceroy-shm", "emptyDir": {"medium": "Memory"}})
        pod.setdefault("terminationGracePeriodSeconds", 5)
        if "serviceAccountName" not in pod:
            pod.setdefault("automountServiceAccountToken", False)
        affinity = pod.setdefault("affinity", {})
        apart = {
            "labelSelector": {"matchLabels": {_JOB: self._name}},
            "topologyKey": "kubernetes.io/hostname",
        }
        affinity.setdefault(
            "podAntiAffinity",
            {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]},
        )
        if avoid:
            needs = affinity.setdefault("nodeAffinity", {})
            terms = needs.setdefault(
                "requiredDuringSchedulingIgnoredDuringExecution", {"nodeSelectorTerms": [{}]}
            )
            for term in terms["nodeSelectorTerms"]:
                term.setdefault("matchFields", []).extend(
                    {"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in sorted(avoid)
                )
        return template

    def _stateful_set(self, mesh: str, avoid: Collection[str] = ()) -> Json:
        wanted, labels = self._specs[mesh], {_NAME: "viceroy-worker", _JOB: self._name, _MESH: mesh}
        return {
            "apiVersion": "apps/v1",
            "kind": "StatefulSet",
            "metadata": {
                "name": self._set_name(mesh),
                "labels": {**wanted.labels, **labels},
                "annotations": dict(wanted.annotations),
            },
            "spec": {
                "replicas": self._meshes[mesh],
                "serviceName": self._name,  # There is none: pods are dialled by address.
                "podManagementPolicy": "Parallel",
                "updateStrategy": {"type": "OnDelete"},
                "selector": {"matchLabels": labels},
                "template": self._pod_template(mesh, wanted, labels, avoid),
            },
        }

    def _manifests(self) -> list[Json]:
        common = {"fixed_port": True, "interface": self._how.interface, "directory": self._start_in}
        settings = {
            f"{m}.json": self._settings(port=self._specs[m].port, **common).decode() for m in self._own()
        }
        metadata = {"name": self._name, "labels": {_JOB: self._name}}
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": settings}
        return [secret, *map(self._stateful_set, self._own())] if settings else []

    def dry_run(self) -> str:
        """The manifests, as JSON and without the credentials."""
        blank = copy.copy(self)
        blank.credentials = b"(made at launch)", b"(made at launch)"
        items = [
            each | {"metadata": each["metadata"] | {"namespace": self._namespace}}
            for each in blank._manifests()
        ]
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2)

    def _create(self, client_script: str | None) -> None:
        if client_script is not None:
            raise RuntimeError("a KubernetesJob has no batch mode")
        self._kubeconfig = pinned(self._kubeconfig)
        api = self._api
        if self._secret:
            data = api.call("GET", "secrets", self._secret).get("data", {})
            if not {"ca.pem", "key.pem"} <= data.keys():
                raise ValueError(f"the Secret {self._secret} must hold ca.pem and key.pem")
            self.credentials = base64.b64decode(data["ca.pem"]), base64.b64decode(data["key.pem"])
        elif len(self._own()) == len(self._specs):
            self._new_credentials()
        elif self._own():
            raise ValueError(
                "a job with both its own pods and others needs `secret`, the others' credentials"
            )
        # Whatever would release the job from this pod ends with the pod.
        owner = api.own_pod() if self._transient else None
        try:
            if self._leased and not _has_terminal():  # Ctrl-Z or a debugger would stop the renewals.
                owner = self._take_lease(owner)
            for manifest in self._manifests():
                manifest["metadata"] |= {"ownerReferences": [owner]} if owner else {}
                api.call("POST", manifest["kind"].lower() + "s", body=manifest)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._kill()
            raise

    @property
    def _leased(self) -> bool:
        """Not for a controller outside the cluster, whose credentials may expire while its run is well."""
        return self._drains and self._transient and self._kubeconfig.inside and bool(self._own())

    def _take_lease(self, owner: Json | None) -> Json | None:
        """Makes a Job of no pods, which Kubernetes deletes once this process stops putting off its deadline.

        A pod that is evicted or killed is not deleted, so it will not do as the only owner. Returns the
        owner for the rest.
        """
        api, name, mine = self._api, self._name, self.apply_id
        began = time.clock_gettime(time.CLOCK_BOOTTIME)

        def renew() -> Any:
            seconds = math.ceil(time.clock_gettime(time.CLOCK_BOOTTIME) - began + LEASE_SECONDS)
            patch = [{"op": "replace", "path": "/spec/activeDeadlineSeconds", "value": seconds}]
            return api.call("PATCH", "jobs", name, patch)

        def keep_renewing() -> None:
            while self.apply_id == mine:
                try:
                    renew()
                    time.sleep(LEASE_SECONDS / RENEWALS)
                except RuntimeError:  # When the server is back, little of the lease may be left.
                    time.sleep(_RENEW_AGAIN_SECONDS)

        # It never runs. A cluster's policies check it all the same, and they must admit the workers' pods.
        pod = self._stateful_set(self._own()[0])["spec"]["template"]["spec"] | {"restartPolicy": "Never"}
        spec = {
            "parallelism": 0,
            "completions": 1,
            "activeDeadlineSeconds": math.ceil(LEASE_SECONDS),
            "ttlSecondsAfterFinished": 0,
            "template": {"spec": pod},
        }
        kind = {"apiVersion": "batch/v1", "kind": "Job"}
        metadata = {"name": name, "labels": {_JOB: name}, "ownerReferences": [owner] if owner else []}
        try:
            api.call("POST", "jobs", body=kind | {"metadata": metadata, "spec": spec})
            uid = renew()["metadata"]["uid"]  # Nothing may depend on a lease that cannot be renewed.
        except ApiError as error:
            say(f"{error}. So if this pod is evicted, the workers stay until `viceroy stop`")
            return owner
        threading.Thread(target=keep_renewing, name="viceroy-lease", daemon=True).start()
        return kind | {"name": name, "uid": uid}

    def _pods(self, mesh: str) -> dict[int, Json]:
        """By rank. An API server that is busy or restarting says nothing about the pods."""
        spec, deadline, told = self._specs[mesh], time.monotonic() + _UNANSWERED_SECONDS, False
        usual = f"{_JOB}={self._name}" if spec.template else f"{_NAME}=monarch-worker"
        while True:
            try:
                pods = self._api.call("GET", "pods", labelSelector=spec.selector or f"{usual},{_MESH}={mesh}")
                break
            except ApiError as error:
                if error.final or time.monotonic() > deadline or not (spec.template or told):
                    raise
                if not told:
                    say(f"{error}; asking again")
                told = True
            self._pause(2.0)
        ranked = [(pod["metadata"].get("labels", {}).get(spec.rank_label, ""), pod) for pod in pods["items"]]
        return {
            int(rank): pod for rank, pod in sorted(ranked, key=lambda p: _ready(p[1])) if rank.isdecimal()
        }

    def _worker(self, mesh: str, rank: int, pod: Json) -> Worker:
        env = {each["name"]: each.get("value") for each in pod["spec"]["containers"][0].get("env", [])}
        spec = self._specs[mesh]
        port = spec.port if spec.template else env.get("MONARCH_PORT") or spec.port
        key = mesh, rank, pod["metadata"]["name"], pod["metadata"]["uid"], int(port)
        return Worker(tcp(pod["status"]["podIP"], port), pod["spec"]["nodeName"], key)

    def _await(self, mesh: str, ranks: Sequence[int], limit: float | None, not_uid: str = "") -> list[Worker]:
        started, told, own = time.monotonic(), "", self._specs[mesh].template
        since: dict[tuple[str, str], float] = {}  # For a pod and a reason.
        while True:
            pods = self._pods(mesh)
            late = [
                r
                for r in ranks
                if r not in pods or not _ready(pods[r]) or pods[r]["metadata"]["uid"] == not_uid
            ]
            if not late:
                workers = [self._worker(mesh, rank, pods[rank]) for rank in ranks]
                return on_interface(self, workers) if self._how.interface else workers
            news = f"the mesh {mesh} has no pod of rank {late[0]}"
            if own and late[0] not in pods and time.monotonic() - started > _RETURN_SECONDS:
                news += self._refusal(mesh)
            for pod in (pods[rank] for rank in reversed(late) if rank in pods):
                reason, words = _holdup(pod)
                news = f"pod {pod['metadata']['name']} is not ready: {reason}{words and f' ({words})'}"
                uid, now = pod["metadata"]["uid"], time.monotonic()
                leaving = uid == not_uid or "deletionTimestamp" in pod["metadata"]
                held = now - since.setdefault((uid, reason), now)
                if own and not leaving and reason in _PATIENCE and held >= _PATIENCE[reason]:
                    raise RuntimeError(news)
                if own and (_overdue(pod) or (reason == _UNSEEN and held >= _UNSEEN_SECONDS)):
                    self._delete("pods", pod["metadata"]["name"], uid, gracePeriodSeconds=0)
            if limit is not None and time.monotonic() - started > limit:
                raise RuntimeError(f"{news}, after {limit:g} s")
            if time.monotonic() - started > 3 and told != (told := news):
                say(news)
            self._pause(_POLL_SECONDS)

    def _refusal(self, mesh: str) -> str:
        """Only an event tells of a pod that a quota or a policy has kept from being made."""
        self._api.call("GET", "statefulsets", self._set_name(mesh))
        with contextlib.suppress(ApiError):
            about = f"involvedObject.name={self._set_name(mesh)},reason=FailedCreate"
            for event in self._api.call("GET", "events", fieldSelector=about)["items"][-1:]:
                return f" ({event['message']})"
        return ""

    def workers(self) -> list[Worker]:
        """Waits until every pod is ready. If one cannot start, it kills the job and raises."""
        try:
            return [
                w
                for mesh, size in self._meshes.items()
                for w in self._await(mesh, range(size), self._timeout)
            ]
        except RuntimeError:
            with contextlib.suppress(RuntimeError):
                self.kill()
            raise

    def gateway(self, worker: Worker) -> str | None:
        """From outside the cluster, a local port that is forwarded to the worker's pod."""
        if beside_worker():
            return None
        if self._attach_to or self._kubeconfig.inside:
            return self._attach_to
        return forward(self._api, *worker.key[2:])  # One each, so that no pod's loss cuts off the others.

    def replace(self, lost: Worker, avoid: Collection[str] = ()) -> Worker:
        """Waits for the pod that takes a lost one's place. A lost pod that does not leave is deleted."""
        mesh, rank, name, uid, _ = lost.key
        if not self._specs[mesh].template:
            return self._await(mesh, [rank], None, uid)[0]
        deadline = time.monotonic() + _RETURN_SECONDS * (lost.host not in avoid)
        while (pod := self._pods(mesh).get(rank)) and pod["metadata"]["uid"] == uid:
            if "deletionTimestamp" in pod["metadata"]:
                break
            if time.monotonic() >= deadline:
                with changing:  # Its node may be dead, which the scheduler takes a while to believe.
                    template = self._stateful_set(mesh, avoid)["spec"]["template"]
                    patch = [{"op": "replace", "path": "/spec/template", "value": template}]
                    self._api.call("PATCH", "statefulsets", self._set_name(mesh), patch)
                    self._delete("pods", name, uid)
                break
            self._pause(_POLL_SECONDS)
        return self._await(mesh, [rank], None, uid)[0]

    def alive(self) -> bool:
        """Whether the job's StatefulSets still exist."""
        try:
            for mesh in self._own():
                self._api.call("GET", "statefulsets", self._set_name(mesh))
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    def _delete(self, kind: str, name: str, uid: str | None = None, **options: object) -> bool:
        """Whether it was there."""
        try:
            body = {"propagationPolicy": "Background", "preconditions": {"uid": uid}, **options}
            self._api.call("DELETE", kind, name, body)
        except ApiError as error:
            if error.status not in (404, 409):  # It has gone already.
                raise
            return False
        return True

    def _kill(self) -> None:
        if not self._own():
            raise NotImplementedError("this job only attached to its pods, and does not remove them")
        found = self._delete("secrets", self._name)  # First, since this process may be in one of the pods.
        for mesh in self._own():
            found |= self._delete("statefulsets", self._set_name(mesh))
        if self._drains and self._transient:
            with contextlib.suppress(ApiError):  # A lease that stays ends by itself.
                self._delete("jobs", self._name)
        if not found and not server(self._kubeconfig):
            say(f"{self} are not in this cluster; if they are in another, they still run")
        deadline = time.monotonic() + _LEAVE_SECONDS
        while pods := self._api.call("GET", "pods", labelSelector=f"{_JOB}={self._name}")["items"]:
            late = time.monotonic() > deadline
            for pod in (pod for pod in pods if late or _overdue(pod)):
                self._delete("pods", pod["metadata"]["name"], gracePeriodSeconds=0)
            if late:
                break
            time.sleep(_POLL_SECONDS)

    def __str__(self) -> str:
        return f"the pods of {self._name if self._own() else ', '.join(self._specs)} in {self._namespace}"
