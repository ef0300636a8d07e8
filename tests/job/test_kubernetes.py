import contextlib
import importlib.util
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from cluster import (
    AWKWARD,
    FOR_EVER,
    NODE,
    SMALL,
    calm_digest,
    check_that_a_host_takes_over,
    needs,
    script,
    sh,
    until,
    viceroy,
)
from lost_nodes import check_one_copy, check_stock_script

pytestmark = needs("kubernetes")
IMPORTS = "\n        from viceroy.job.kubernetes import *"
IN_A_POD = ["env", "KUBERNETES_SERVICE_HOST=10.77.0.254", "KUBERNETES_SERVICE_PORT=6443"]  # No kube-proxy.


def kubectl(*arguments, **options):
    cluster = os.environ["CLUSTER"]
    return sh(
        "kubectl",
        f"--kubeconfig={cluster}/admin",
        f"--cache-dir={cluster}/cache",
        "--namespace=lab",
        *arguments,
        **options,
    ).stdout


def template():
    """The test cluster's image has no Python, so pods mount this one."""
    packages = Path(importlib.util.find_spec("torch").origin).parent.parent
    paths = dict.fromkeys(
        map(str, ["/usr", "/lib", "/lib64", sys.base_prefix, packages, Path(__file__).parents[2]])
    )
    mounts = [{"name": f"m{i}", "mountPath": path, "readOnly": True} for i, path in enumerate(paths)]
    volumes = [{"name": f"m{i}", "hostPath": {"path": path}} for i, path in enumerate(paths)]
    container = {
        "name": "main",
        "image": "localhost/base:1",
        "imagePullPolicy": "Never",
        "volumeMounts": mounts,
    }
    return {"spec": {"containers": [container], "volumes": volumes}}


def launcher(home, pod):
    """The flags for workers with this template."""
    (home / "pod.yaml").write_text(json.dumps(pod))
    flags = "--launcher kubernetes --namespace lab --pod-template pod.yaml"
    return [*flags.split(), "--python", sys.executable]


def shared_volume(home):
    """A folder, and a pod template that mounts it at /out. The folder has that template as pod.yaml."""
    (shared := home.parent / "shared").mkdir()
    pod = template()
    pod["spec"]["volumes"].append({"name": "out", "hostPath": {"path": str(shared)}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "out", "mountPath": "/out"})
    (shared / "pod.yaml").write_text(json.dumps(pod))
    return shared, pod


@pytest.fixture(autouse=True)
def _leaves_nothing():
    yield
    left = kubectl("get", "pods,statefulsets,secrets,jobs,services", "--output=name")
    kubectl("delete", "pods,statefulsets,secrets,jobs", "--all")
    until(lambda: not kubectl("get", "controllerrevisions", "--output=name"))
    assert not left


def test_pods_with_devices_are_reached_from_outside_and_found_again(home):
    pod = template()
    pod["spec"]["containers"][0]["resources"] = {
        "limits": {"amd.com/gpu": 1, "nvidia.com/gpu": 2, "rdma/hca": 1}
    }
    text = f"""{IMPORTS}
        text = {"$(HOME)" + AWKWARD!r}
        job = KubernetesJob("lab", python_exe=sys.executable, wrapper=["env", "WRAPPED=" + text])
        job.add_mesh("w", 2, pod_template={pod}, annotations={{"note": {AWKWARD!r}}})
        hosts = job.state().w
        code = "socket.gethostname()[-3:], os.environ['WRAPPED']"
        assert ask(hosts, code) == [("w-0", text), ("w-1", text)]
        print(job.apply_id)
    """
    first = script(home, text).stdout
    pods = json.loads(kubectl("get", "pods", "--output=json"))["items"]
    assert sorted(each["spec"]["nodeName"] for each in pods) == ["n1", "n2"]
    assert pods[0]["metadata"]["annotations"]["note"] == AWKWARD
    assert "PRIVATE" not in json.dumps(pods) + kubectl("logs", pods[0]["metadata"]["name"])

    selector = "app.kubernetes.io/instance=" + pods[0]["metadata"]["labels"]["app.kubernetes.io/instance"]
    settings = kubectl(
        "get", "secrets", '--output=go-template={{index (index .items 0).data "w.json" | base64decode}}'
    )
    ca, key = json.loads(settings)["credentials"]
    kubectl(
        "apply",
        "-f",
        "-",
        input=json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": "mine"},
                "stringData": {"ca.pem": ca, "key.pem": key},
            }
        ),
    )
    kubectl("create", "role", "reader", "--verb=get", "--resource=secrets", "--resource-name=mine")
    kubectl("create", "rolebinding", "reader", "--role=reader", "--serviceaccount=lab:default")
    script(
        home,
        f"""{IMPORTS}
        import pytest
        job = KubernetesJob("lab", secret="mine", kubeconfig=KubeConfig.from_path(os.environ["KUBECONFIG"]))
        job.add_mesh("theirs", 2, label_selector={selector!r})
        assert ask(job.state(None).theirs, "1") == [1, 1]
        pytest.raises(NotImplementedError, job.kill)
    """,
    )
    kubectl("delete", "secret", "mine")
    assert script(home, text).stdout == first
    assert "Released the pods" in viceroy(home, "kill").stdout


def test_failed_starts_name_their_cause(home):
    def fails(namespace, options, mesh):
        return script(
            home,
            f"{IMPORTS}\n        job = KubernetesJob({namespace!r}, {options})"
            f"; job.add_mesh('w', 1, {mesh}); job.state()",
            status=1,
        ).stderr

    assert "is forbidden" in fails("default", "", "image_spec=ImageSpec('localhost/base:1')")
    assert "Insufficient amd.com/gpu" in fails(
        "lab", "timeout=5", "image_spec=ImageSpec('localhost/base:1', {'amd.com/gpu': 8})"
    )
    assert "/no/python" in fails("lab", "python_exe='/no/python'", f"pod_template={template()}")


def test_each_pod_is_deleted_in_turn_and_the_digest_is_the_fault_free_one(start, home):
    flags = launcher(home, template())
    flags += ["--gpus-per-node", 1, "--gpu-type", "amd", "--resource", "rdma/hca=1", "--replicas", 2]
    kubectl("create", "--dry-run=server", "-f", "-", input=viceroy(home, "train", *flags, "--dry-run").stdout)
    # With both needed, no step is made while one is away, so the run cannot end before its faults.
    run = start(*flags, "--min-replicas", 2, "--steps", 600)
    run.wait_for_replicas(2)
    for replica in (0, 1):  # The lighthouse is on the first, and then moves to the second.
        kubectl("delete", "pod", "--wait=false", run.host(replica))
        assert run.wait_for("healed")["replica"] == replica
        run.wait_for_replicas(2)
    run.finish()
    assert len(run.all("host_replaced")) == len(run.all("lighthouse_failed")) == 2
    run.check_each_step_was_made_once()
    assert list(run.all("run_finished")[0]["digests"].values()) == [calm_digest(home, 600)] * 2
    assert (run.out / "model/model.safetensors").read_bytes() == (
        home / "calm/model/model.safetensors"
    ).read_bytes()


def test_a_controller_in_a_pod_dials_the_workers_and_has_checkpoints(home):
    shared, pod = shared_volume(home)
    (shared / "small.toml").write_text(SMALL)
    flags = "--launcher kubernetes --namespace lab --pod-template /out/pod.yaml --config /out/small.toml"
    flags += f" --python {sys.executable} --replicas 2 --steps 20 --checkpoint-every 10 --out /out/run"
    pod["spec"]["containers"][0]["command"] = [
        *IN_A_POD,
        sys.executable,
        "-m",
        "viceroy",
        "train",
        *flags.split(),
    ]
    pod["spec"]["restartPolicy"] = "Never"
    kubectl(
        "create",
        "-f",
        "-",
        input=json.dumps(pod | {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "me"}}),
    )
    phase = ["get", "pod", "me", "--output=jsonpath={.status.phase}"]
    until(lambda: kubectl(*phase) in ("Succeeded", "Failed"), 300)
    assert kubectl(*phase) == "Succeeded", kubectl("logs", "me")
    assert (shared / "run/checkpoints/step-000000010").is_dir()
    assert re.search(
        r'"role": "lighthouse", "pid": \d+, "host": "me"', (shared / "run/events.jsonl").read_text()
    )
    kubectl("delete", "pod", "me")


def start_in_a_pod(home, *python):
    """Starts `viceroy run` in the pod `me`, and waits until its script runs. Gives the shared folder."""
    shared, pod = shared_volume(home)
    (shared / "main.py").write_text(
        "import threading; open('started', 'w').close(); threading.Event().wait()"
    )
    flags = f"--launcher kubernetes --namespace lab --pod-template pod.yaml --python {sys.executable}"
    flags += " --replicas 1 --out run main.py"
    command = [*IN_A_POD, sys.executable, *python, "run", *flags.split()]
    pod["spec"]["containers"][0] |= {"command": command, "workingDir": "/out"}
    pod["spec"] |= {"restartPolicy": "Never", "hostname": "another-name"}
    pod |= {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "me"}}
    kubectl("create", "-f", "-", input=json.dumps(pod))
    until((shared / "started").exists, 300)
    return shared


def test_a_script_runs_in_the_shared_directory_and_its_workers_go_with_the_controllers_pod(home):
    start_in_a_pod(home, "-m", "viceroy")
    owners = "--output=jsonpath={.items[*].metadata.ownerReferences[*].kind}"
    assert kubectl("get", "jobs,statefulsets,secrets", owners) == "Pod Job Job"
    kubectl("delete", "pod", "me", "--force", "--grace-period=0")
    until(lambda: not kubectl("get", "pods,statefulsets,secrets,jobs", "--output=name"))


# Its lease is short, and it ends with no cleanup once the file `evict` exists, and its container with it.
EVICTED = """
import os, runpy, threading, time
from viceroy.job import kubernetes
kubernetes.LEASE_SECONDS = 30

def end():
    while not os.path.exists("evict"):
        time.sleep(0.1)
    os._exit(137)

threading.Thread(target=end, daemon=True).start()
runpy.run_module("viceroy", run_name="__main__")
"""


def test_the_workers_go_when_the_controllers_pod_fails_and_is_not_deleted(home):
    shared = start_in_a_pod(home, "-c", EVICTED)
    deadline = "--output=jsonpath={.items[0].spec.activeDeadlineSeconds}"
    until(lambda: int(kubectl("get", "jobs", deadline)) > 75)  # It has outlived its first 30 s by 15.
    assert kubectl("get", "pods", "--output=jsonpath={.items[*].status.phase}") == "Running Running"
    (shared / "evict").touch()
    until(lambda: kubectl("get", "pods,statefulsets,secrets,jobs", "--output=name").split() == ["pod/me"])
    assert kubectl("get", "pod", "me", "--output=jsonpath={.status.phase}") == "Failed"
    kubectl("delete", "pod", "me")


def pod_with(home):
    """A template for pods that see the user's folder, as that user."""
    pod = template()
    pod["spec"]["securityContext"] = {"runAsUser": 4242, "runAsGroup": 4242}
    pod["spec"]["volumes"].append({"name": "home", "hostPath": {"path": str(home.parent)}})
    pod["spec"]["containers"][0]["volumeMounts"].append({"name": "home", "mountPath": str(home.parent)})
    pod["spec"]["containers"][0]["env"] = [
        {"name": "HOME", "value": "/dev/shm"},
        {"name": "TMPDIR", "value": "/dev/shm"},
        {"name": "USER", "value": "tester"},
    ]
    return pod


@pytest.mark.parametrize("check", [check_one_copy, check_stock_script])
def test_one_copy_of_the_model_outlives_a_crashed_node(start, home, check):
    with contextlib.ExitStack() as stack:

        def crash(host):
            node = kubectl("get", "pod", host, "--output=jsonpath={.spec.nodeName}")
            sh(NODE, "crash", node[1:])
            stack.callback(kubectl, "wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")
            stack.callback(sh, NODE, "start", node[1:])

        check(start, home, launcher(home, pod_with(home)), crash)


def test_a_pod_takes_over_a_detached_run_from_this_machine(start, home):
    run = start(*launcher(home, pod_with(home)), "--replicas", 2, "--detach", *FOR_EVER)
    run.wait_for_replicas(2)
    check_that_a_host_takes_over(run, home)
    assert not run.all("failure") + run.all("lighthouse_failed")


def test_a_crashed_node_costs_only_its_replica(start, home):
    run = start(*launcher(home, template()), "--replicas", 2, *FOR_EVER)
    run.wait_for_replicas(2)
    node = kubectl("get", "pod", run.host(1), "--output=jsonpath={.spec.nodeName}")
    sh(NODE, "crash", node[1:])
    alone = run.wait_for_replicas(1)
    assert run.wait_for("host_replaced")["by"] != node
    assert run.wait_for_replicas(2)["step"] > alone["step"] + 10
    run.process.send_signal(signal.SIGINT)
    run.finish(130)
    run.check_each_step_was_made_once()
