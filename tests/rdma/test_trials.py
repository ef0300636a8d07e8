"""The trial of a fast path, with the faults of the stand-in in tests/hip."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from suites import python, stand_in

from viceroy._base import fast_paths

pytestmark = pytest.mark.slow

FAULTS = {
    "crash": ({"FAKE_HIP_CRASH": "hipIpcOpenMemHandle"}, "it crashed (Segmentation fault)"),
    "crash of the exporter": ({"FAKE_HIP_CRASH": "hipIpcGetMemHandle"}, "its exporter crashed"),
    "hang": ({"FAKE_HIP_HANG": "hipIpcCloseMemHandle", "VICEROY_TRIAL_TIMEOUT": "3"}, "it hung for 3 s"),
    "wrong bytes": ({"FAKE_HIP_WRONG_IPC": "1"}, "a read gave wrong bytes"),
}
READ = """
import warnings
from viceroy import _core
from viceroy.actor import this_host
from viceroy.doctor.owner import Owner, pattern
buffer = this_host().spawn_procs().spawn("owner", Owner, "gpu").export.call_one(5 << 20).get()
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    (transfer := buffer.read_into(local := _core.DeviceBytes(bytes(buffer.size()), 0))).get()
assert bytes(local) == pattern(buffer.size())
print(transfer.transport, *(one.message for one in warned))
"""
CHECK = """
import sys
from viceroy._base import fast_paths
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("tried"))
print(fast_paths.check(0, retry_after=eval(sys.argv[1])), fast_paths.outcome(fast_paths.GPU_IPC, 0).status)
"""


@pytest.fixture
def host(tmp_path):
    """The variables of a host on which nothing has been tried yet."""
    return stand_in() | {"TMPDIR": str(tmp_path)}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_driver_costs_only_speed(host, fault):
    variables, cause = FAULTS[fault]
    said = python("-c", READ, **host, **variables).stdout
    assert said.startswith("shared-staged")
    assert f"GPU IPC failed its trial on this host: {cause}" in said


def test_a_hosts_processes_share_one_trial_and_later_ones_pay_nothing(host):
    def check(gpu):
        return python("-c", CHECK, None, **host, **FAULTS["hang"][0], HIP_VISIBLE_DEVICES=str(gpu)).stdout

    with ThreadPoolExecutor() as pool:
        said = list(pool.map(check, range(3)))
    said.append(check(3))
    assert "".join(said).split().count("tried") == 1
    assert all("it hung" in each for each in said)


def test_a_failure_is_tried_again_when_it_is_old_or_the_settings_change(host):
    assert "failed" in python("-c", CHECK, None, **host, FAKE_HIP_WRONG_IPC="1").stdout
    assert python("-c", CHECK, None, **host, HSA_ENABLE_IPC_MODE_LEGACY="0").stdout == "tried\n{} passed\n"
    assert python("-c", CHECK, 600, **host).stdout == "{'GPU IPC': 'a read gave wrong bytes'} failed\n"
    assert python("-c", CHECK, 0, **host).stdout == "tried\n{} passed\n"
    assert python("-c", CHECK, 0, **host).stdout == "{} passed\n"


def test_a_full_gpu_is_not_blamed_on_the_path(host):
    assert python("-c", CHECK, None, **host, FAKE_HIP_FAIL="hipMalloc").stdout == "tried\n{} untried\n"


def test_the_doctor_names_a_failure_and_clears_it(host):
    doctor = "-m", "viceroy", "doctor"
    report = python(*doctor, status=1, **host, FAKE_HIP_WRONG_IPC="1").stdout
    assert "Problem: GPU IPC is off, since a read gave wrong bytes" in report
    assert "GPUs on this host: shared-staged" in report
    again = "from viceroy.doctor.report import trials; print(*trials())"
    assert "GPU IPC: no crash" in python("-c", again, **host).stdout
    assert python("-c", CHECK, None, **host).stdout == "{} passed\n"


def test_a_rank_puts_a_failure_in_the_runs_log(host):
    script = """
import torch
from viceroy import ft
from viceroy.ft._fast_paths import check_fast_paths
from viceroy.runlog.events import from_json
from viceroy.runlog.wording import news
ft.launcher.on_event = lambda event: print(news(from_json(event)))
check_fast_paths(ft.Seat("unix:///none", "job", 2), torch.device("cuda", 1))
"""
    said = python("-c", script, **host, **FAULTS["crash"][0]).stdout
    assert said.startswith("replica 2 goes without GPU IPC, which failed its trial on ")
    assert said.endswith(": it crashed (Segmentation fault)\n")


def test_a_host_with_no_gpu_and_no_card_starts_no_process(monkeypatch, tmp_path):
    monkeypatch.setattr(fast_paths, "_CARDS", tmp_path)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert fast_paths.check(None) == {}
