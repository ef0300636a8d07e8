"""The HIP path, against the stand-in in tests/hip."""

import os
import subprocess

import pytest
from suites import BUILD, python, stand_in, suite

pytestmark = pytest.mark.slow

PRELUDE = """
import ctypes, glob, os, time, warnings
from viceroy import _core, rdma
from viceroy.actor import this_host
from viceroy.doctor.owner import Owner, pattern
hip = ctypes.CDLL(glob.glob(os.environ["ROCM_PATH"] + "/lib/libamdhip64*")[0])
owner = this_host().spawn_procs().spawn("owner", Owner, "gpu")
SIZE = 5 << 20
buffer = owner.export.call_one(SIZE).get()
local = _core.DeviceBytes(bytes(SIZE), 1)
"""
SHAREABLE_SEGMENTS = {"FAKE_HIP_SEGMENTS": "1", "FAKE_HIP_REPAIRED": "1"}


@pytest.mark.parametrize(
    ("major", "segments", "case"),
    [(6, False, "shared gpu gpu"), (7, True, "shared gpu gpu"), (7, True, "tcp gpu gpu")],
)
def test_the_transfer_suite(major, segments, case):
    assert suite(*case.split(), **stand_in(major), **(SHAREABLE_SEGMENTS if segments else {})) == ""


@pytest.mark.parametrize("major", [6, 7])
@pytest.mark.parametrize("segments", [{}, {"FAKE_HIP_SEGMENTS": "1"}], ids=["whole", "segments"])
def test_releases_that_crash_when_asked_for_a_segment_are_not_asked(major, segments):
    expected = "shared-staged" if segments else "gpu-ipc"
    script = f"""
for _ in range(2):
    (transfer := buffer.read_into(local)).get()
    assert bytes(local) == pattern(SIZE) and transfer.transport == {expected!r}
"""
    python("-c", PRELUDE + script, **stand_in(major), **segments)


@pytest.mark.parametrize("kinds", ["host gpu", "gpu host"])
def test_host_and_gpu_memory_mix(kinds):
    assert suite("shared", *kinds.split(), "--only", "ranges", **stand_in()) == ""


def test_the_kernels_and_the_all_reduce():
    command = [BUILD / "core_tests", "--gtest_filter=*Gpu*-*Verbs*"]
    done = subprocess.run(command, env=os.environ | stand_in(), capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout
    assert "SKIPPED" not in done.stdout
    assert "OK ] Gpu.SumsHaveTheHostsBits" in done.stdout


@pytest.mark.parametrize(
    "call",
    [
        "hipIpcGetMemHandle",
        "hipIpcOpenMemHandle",
        "hipMemExportToShareableHandle",
        "hipMemImportFromShareableHandle",
        "hipMemMap",
        "hipMemSetAccess",
    ],
)
def test_a_refusal_to_share_means_a_fallback_and_one_warning(call):
    script = """
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for _ in range(2):
        (transfer := buffer.read_into(local)).get()
assert bytes(local) == pattern(SIZE) and transfer.transport == "shared-staged"
assert [one.category for one in warned] == [rdma.RDMAReadTransferWarning]
assert hip.fake_hip_mappings() == 0
"""
    segments = {} if "Ipc" in call else SHAREABLE_SEGMENTS
    python("-c", PRELUDE + script, FAKE_HIP_FAIL=call, **stand_in(), **segments)


def test_a_failing_device_fails_the_transfer_and_not_the_next():
    script = """
os.environ["FAKE_HIP_FAIL"] = "hipStreamQuery"  # Its streams then seem busy, and are not kept as spares.
local = _core.DeviceBytes(bytes(SIZE), 1)
for call in "hipStreamCreateWithPriority", "hipMemcpyAsync", "hipStreamSynchronize", "hipSetDevice":
    os.environ["FAKE_HIP_FAIL"] = call
    error = buffer.read_into(local).exception(20)
    assert isinstance(error, rdma.RDMAError) and "HIP could not" in str(error), (call, error)
os.environ["FAKE_HIP_FAIL"] = ""
buffer.read_into(local).get()
assert bytes(local) == pattern(SIZE)
buffer.drop(timeout=20).get()
"""
    python("-c", PRELUDE + script, **stand_in())


def test_the_callers_stream_device_and_error_state_are_respected():
    script = """
class OnStream:
    def __init__(self, memory):
        self.memory, self.__cuda_array_interface__ = memory, memory.__cuda_array_interface__ | {"stream": 1}

gate, key = os.pipe()
hip.fake_hip_block(None, gate)
hasty, patient = (buffer.write_from(OnStream(local), timeout=timeout) for timeout in (0.1, 60))
assert "GPU stream" in str(hasty.exception())
assert owner.contents.call_one().get() == pattern(SIZE)
os.write(key, b"!")
patient.get()
assert owner.contents.call_one().get() == bytes(SIZE)

os.environ["FAKE_HIP_FAIL"] = "hipStreamQuery"
try:
    buffer.write_from(OnStream(local))
    raise AssertionError("a failed stream was taken for a busy one")
except RuntimeError as error:
    assert "could not query a stream" in str(error)

assert bytes(_core.DeviceBytes(b"freed at once", 1)) == b"freed at once"
assert _core.DeviceBytes(b"", 1).__cuda_array_interface__["data"][0] != 0
rdma.RDMABuffer(local)
device = ctypes.c_int(-1)
assert (hip.hipGetLastError(), hip.hipGetDevice(ctypes.byref(device)), device.value) == (0, 0, 0)
"""
    python("-c", PRELUDE + script, **stand_in(), FAKE_HIP_REPAIRED="1")


@pytest.mark.parametrize("segments", [{}, SHAREABLE_SEGMENTS], ids=["whole", "segments"])
def test_an_idle_reader_unmaps_what_was_dropped_and_what_the_dead_held(segments):
    script = """
import viceroy.actor
viceroy.actor.unhandled_fault_hook = lambda failure: None
other, pid = owner.export.call_one(SIZE).get(), owner.pid.call_one().get()
for handle, end in (buffer, lambda: owner.drop.call_one(buffer).get()), (other, lambda: os.kill(pid, 9)):
    (transfer := handle.read_into(local)).get()
    assert transfer.transport == "gpu-ipc" and bytes(local) == pattern(SIZE) and hip.fake_hip_mappings() > 0
    end()
    while hip.fake_hip_mappings() > 0:
        time.sleep(0.001)
"""
    python("-c", PRELUDE + script, timeout=60, **stand_in(), **segments)


WAITS = """
import signal, viceroy.actor
viceroy.actor.unhandled_fault_hook = lambda failure: None
def until(condition):
    while not condition():
        time.sleep(0.001)
def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    until(lambda: ") T " in open(f"/proc/{pid}/stat").read())
def hold(call):
    gate, key = os.pipe()
    hip.fake_hip_hold(call, gate)
    return lambda: os.write(key, b"!")
def read(handle):
    (transfer := handle.read_into(into := _core.DeviceBytes(bytes(SIZE), 1))).get(8)
    assert transfer.transport == "gpu-ipc" and bytes(into) == pattern(SIZE)
def another():
    actor = this_host().spawn_procs().spawn("other", Owner, "gpu")
    return actor.export.call_one(SIZE).get(), actor.pid.call_one().get()
"""


def test_an_open_that_waits_for_its_exporter_holds_up_no_other_read():
    script = """
OPEN = b"hipIpcOpenMemHandle"
for fate in signal.SIGKILL, signal.SIGCONT:
    (stuck, pid), (healthy, _) = another(), another()
    release = hold(OPEN)
    transfer = stuck.read_into(local)
    until(hip.fake_hip_has_held)
    freeze(pid)
    release()
    read(healthy)  # Within 8 s, and the other open waits for 10.
    os.kill(pid, fate)
    error = transfer.exception(8)
    assert "has gone" in str(error) if fate == signal.SIGKILL else transfer.transport == "gpu-ipc", error
assert bytes(local) == pattern(SIZE)
"""
    python("-c", PRELUDE + WAITS + script, **stand_in())


def test_stuck_streams_hold_up_neither_reads_nor_a_drop():
    script = """
read(buffer)
gate, key = os.pipe()
for _ in range(4):  # One on each of the hardware queues that torch's streams use.
    hip.hipStreamCreateWithPriority(ctypes.byref(stream := ctypes.c_void_p()), 1, 0)
    hip.fake_hip_block(stream, gate)
other = owner.export.call_one(SIZE).get()
read(other)
buffer.drop().get(8)  # The close that follows waits for those streams.
read(other)
read(another()[0])
assert hip.fake_hip_mappings() == 3
os.write(key, b"!!!!")
until(lambda: hip.fake_hip_mappings() == 2)
"""
    python("-c", PRELUDE + WAITS + script, timeout=60, **stand_in())


@pytest.mark.parametrize("ending", ["os.kill(pid, signal.SIGCONT)", "os.kill(pid, signal.SIGKILL)"])
def test_memory_is_exported_on_demand_and_outlives_its_last_mapping(ending):
    script = f"""
from viceroy.actor import Actor, endpoint
class Reader(Actor):
    @endpoint
    def read(self, handle):
        (transfer := handle.read_into(_core.DeviceBytes(bytes(SIZE), 0))).get()
        return transfer.transport, os.getpid()

before = hip.fake_hip_allocations()
mine = rdma.RDMABuffer(_core.DeviceBytes(pattern(SIZE), 0))
assert hip.fake_hip_exports() == 0
transport, pid = this_host().spawn_procs().spawn("reader", Reader).read.call_one(mine).get()
assert transport == "gpu-ipc" and hip.fake_hip_exports() == 1
freeze(pid)
mine.drop().get(20)
time.sleep(1.5)  # The stand-in aborts 1 s after a free of memory that is mapped.
assert hip.fake_hip_allocations() == before + 1
{ending}
until(lambda: hip.fake_hip_allocations() == before)
"""
    python("-c", PRELUDE + WAITS + script, timeout=60, **stand_in())


def test_nccls_switch_for_peer_access_stages_only_between_two_gpus():
    script = """
with warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    for device, expected in (1, "gpu-ipc"), (0, "shared-staged"):
        (transfer := buffer.read_into(into := _core.DeviceBytes(bytes(SIZE), device))).get()
        assert bytes(into) == pattern(SIZE) and transfer.transport == expected
assert len(warned) == 1 and "NCCL_P2P_DISABLE is set" in str(warned[0].message)
"""
    python("-c", PRELUDE + script, NCCL_P2P_DISABLE="1", **stand_in())


def test_the_runtime_that_is_loaded_already_is_adopted():
    library = BUILD / "hip-6/lib/libamdhip64.so.6"
    script = f"""
import ctypes
from viceroy import _core, gpu
assert gpu.platform() == "none"
ctypes.CDLL({str(library)!r})
assert gpu.platform() == "rocm" and _core.describe_gpus()["version"] == "6.2"
"""
    python("-c", script, ROCM_PATH=stand_in(7)["ROCM_PATH"])
