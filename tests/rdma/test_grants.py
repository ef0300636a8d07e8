"""Each proc gets its own GPU out of what the scheduler granted."""

import json

import pytest
from suites import python, stand_in

pytestmark = pytest.mark.slow

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))
SCRIPT = """
import json, os
from viceroy import gpu
from viceroy.actor import Actor, endpoint, this_host

class Looker(Actor):
    @endpoint
    def look(self):
        return {name: value for name, value in os.environ.items() if "VISIBLE" in name}, gpu.my_device()

meshes = [this_host().spawn_procs({"gpus": 2}, bootstrap) for bootstrap in (None, gpu.use_only_my_device)]
print(json.dumps([list(procs.spawn("looker", Looker).look.call().get().values()) for procs in meshes]))
"""


def physical(platform, variables, count=8):
    """The devices that a runtime would find. A list ends at its first entry that is out of range."""
    devices = list(range(count))
    for name in [ROCR, HIP if HIP in variables else CUDA] if platform == "rocm" else [CUDA]:
        if name in variables:
            picks = [int(entry) for entry in variables[name].split(",")]
            devices = [devices[pick] for at, pick in enumerate(picks) if max(picks[: at + 1]) < len(devices)]
    return devices


@pytest.mark.parametrize(
    ("platform", "variables", "granted"),
    [
        ("rocm", {ROCR: "4,6"}, [4, 6]),
        ("rocm", {HIP: "4,6"}, [4, 6]),
        ("rocm", {CUDA: "4,6"}, [4, 6]),
        ("rocm", {ROCR: "4,6", HIP: "4,6", CUDA: "4,6"}, [4, 6]),
        ("rocm", {ROCR: "1,2", CUDA: "1,2"}, [1, 2]),
        ("rocm", {ROCR: "4,5,6,7", HIP: "1,3"}, [5, 7]),
        ("rocm", {ROCR: "4,5,6,7", CUDA: "6,7"}, [6, 7]),
        ("rocm", {HIP: "2,3", CUDA: "0,1,2,3"}, [2, 3]),
        ("rocm", {}, [0, 1]),
        ("cuda", {ROCR: "0", HIP: "0", CUDA: "4,6"}, [4, 6]),
    ],
)
def test_each_proc_has_a_distinct_device_of_the_grant(platform, variables, granted):
    environment = stand_in() | {"GPU_PLATFORM": platform} | variables
    usual, narrowed = json.loads(python("-c", SCRIPT, **environment).stdout)
    assert [physical(platform, seen)[index] for seen, index in usual] == granted
    assert [physical(platform, seen) for seen, _ in narrowed] == [[device] for device in granted]


def test_a_grant_ends_at_its_first_invalid_entry():
    script = f"""
import os
from viceroy import gpu
for platform, name in ("cuda", {CUDA!r}), ("rocm", {HIP!r}), ("rocm", {ROCR!r}):
    for grant, count in {{"0,2,-1,1": 2, "GPU-8932f937,none,1": 1, "NoDevFiles": 0, "": 0}}.items():
        os.environ.update({{"GPU_PLATFORM": platform, name: grant}})
        assert gpu.count() == count, (name, grant)
    del os.environ[name]
"""
    python("-c", script, before=["env", "-u", CUDA, "-u", HIP, "-u", ROCR])


def test_an_empty_grant_gives_no_device():
    script = "from viceroy import gpu; assert gpu.count() == 0; gpu.my_device()"
    for variables in ({"GPU_PLATFORM": "cuda", CUDA: "-1"}, {"GPU_PLATFORM": "none", CUDA: "0"}):
        assert "has no GPU" in python("-c", script, status=1, **variables).stderr
