"""The interface and the GPU that a replica's process group is told to use."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from viceroy.orchestrator import process_groups

pytestmark = pytest.mark.slow

SET_UP = """
ip link add near type veth peer name far && ip link set near up && ip link set far up || exit 77
ip address add 192.0.2.1/24 dev near && ip address add 198.51.100.1/24 dev near || exit 77
ip address add 2001:db8::1/64 dev far nodad || exit 77
exec "$@"
"""
PROGRAM = """
import os, sys
from viceroy._base.routes import use_interface_toward
use_interface_toward(sys.argv[1])
print(os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"])
"""


@pytest.mark.parametrize(
    ("host", "own", "interface"),
    [("198.51.100.2", "", "near"), ("2001:db8::2", "", "far"), ("192.0.2.2", "a-name", "near")],
)
def test_it_is_found_by_a_second_address_by_ipv6_and_behind_a_name(host, own, interface):
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", SET_UP, "-"]
    variables = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    done = subprocess.run(
        [*isolated, sys.executable, "-c", PROGRAM, host],
        env=variables | {"VICEROY_HOST": own},
        capture_output=True,
        text=True,
        timeout=60,
    )
    if done.returncode == 77 or done.stderr.startswith("unshare:"):
        pytest.skip("needs network namespaces with veth and IPv6")
    assert done.stdout == f"{interface} ={interface}\n", done.stderr


def test_a_group_on_gpus_is_made_with_its_own_gpu_as_the_local_rank(monkeypatch):
    seen = []
    monkeypatch.setattr(os, "environ", {"LOCAL_RANK": "0"})
    monkeypatch.setattr(process_groups, "_stores", [None])
    monkeypatch.setattr(
        "torch.distributed.init_process_group", lambda *_, **__: seen.append(os.getenv("LOCAL_RANK"))
    )
    process_groups.join_ranks(SimpleNamespace(rank=0, ranks=2), torch.device("cuda", 4), None)
    assert seen == ["4"]
