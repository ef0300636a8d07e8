import pytest
from suites import needs_gpu, python, stand_in

from viceroy.doctor.report import _drivers_of

pytestmark = pytest.mark.slow

DOCTOR = "-m", "viceroy", "doctor"


def test_the_report_tries_each_transport():
    report = python(*DOCTOR, GPU_PLATFORM="none").stdout
    for words in (
        "GPU_PLATFORM says so",
        "Locked memory",
        "Procs on this host: shared",
        "Between hosts: ",
        "No problems",
    ):
        assert words in report


def test_each_problem_has_a_remedy():
    grant = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"), "4,5")
    report = python(*DOCTOR, status=1, FAKE_HIP_FAIL="hipIpcOpenMemHandle", **grant, **stand_in()).stdout
    assert "HIP 7.2, from" in report
    assert "1: Stand-in" in report
    assert "Other programs need HIP_VISIBLE_DEVICES=0,1" in report
    assert "Problem: torch cannot use these GPUs\n    -> Install a build of torch for rocm" in report
    assert "GPUs on this host: shared-staged\n    -> " in report


def test_a_runtime_without_a_device_and_a_bad_platform_are_named():
    assert (
        "Problem: HIP finds no device" in python(*DOCTOR, status=1, FAKE_HIP_DEVICES="0", **stand_in()).stdout
    )
    assert "must be rocm, cuda or none" in python(*DOCTOR, status=2, GPU_PLATFORM="amd").stderr


def test_a_gpu_build_of_torch_without_a_gpu_is_no_problem():
    script = """
import ctypes, glob, os
from viceroy.doctor.report import gpus
ctypes.CDLL(glob.glob(os.environ["ROCM_PATH"] + "/lib/libamdhip64*")[0])  # As importing torch would.
[finding] = gpus()
assert "finds no device" in finding.text and not finding.serious, finding
"""
    python("-c", script, **stand_in() | {"GPU_PLATFORM": "", "FAKE_HIP_DEVICES": "0"})


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "platform", [pytest.param("none", marks=pytest.mark.heavy), pytest.param("", marks=needs_gpu)]
)
def test_the_self_test(platform):
    report = python(*DOCTOR, "--self-test", timeout=880, GPU_PLATFORM=platform).stdout
    print(report)
    assert "On this host, `--reduce " in report
    assert "A kill and a heal: ok" in report
    assert ("and its abort: ok" in report) == (platform != "none")


def test_cards_with_no_library_have_their_kernel_driver_named(tmp_path):
    (tmp_path / "uverbs0/device").mkdir(parents=True)
    (tmp_path / "uverbs0/device/driver").symlink_to(tmp_path / "drivers/bnxt_en")
    (tmp_path / "uverbs0/abi_version").write_text("8\n")
    assert _drivers_of(tmp_path).endswith("the kernel's bnxt_en with ABI 8.")
    assert not _drivers_of(tmp_path / "none")
