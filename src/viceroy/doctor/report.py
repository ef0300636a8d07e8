"""What this machine has, and what stands in the way of using it."""

from __future__ import annotations

import os
import platform
import re
import resource
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from viceroy import __version__, _core, gpu, rdma
from viceroy._base import fast_paths
from viceroy._base.vendors import DEVICE_VARIABLES, VENDORS
from viceroy.actor import this_host
from viceroy.config import configured
from viceroy.doctor import speeds
from viceroy.doctor.owner import Owner, contents, make, pattern


class Finding(NamedTuple):
    """One line of the report, with advice if something can be improved."""

    text: str
    remedy: str = ""
    serious: bool = False
    """Something that the machine has cannot be used. Otherwise a remedy only makes things faster."""


def _size(count: int) -> str:
    if count == resource.RLIM_INFINITY:
        return "unlimited"
    return f"{count / 2**30:.0f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"


def _text(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""


def torch_platform() -> str:
    """The GPU platform for which torch was built, or "none"."""
    import torch

    return next((key for key, one in VENDORS.items() if getattr(torch.version, one.torch_version)), "none")


def software() -> Iterator[Finding]:
    """The versions of Viceroy, Python, Linux and torch, and whether TLS is missing."""
    import torch

    vendor = VENDORS.get(torch_platform())
    built = f"{vendor.name} {getattr(torch.version, vendor.torch_version)}" if vendor else "the CPU"
    yield Finding(f"Viceroy {__version__}, Python {platform.python_version()}, Linux {platform.release()}")
    yield Finding(f"torch {torch.__version__}, built for {built}")
    try:
        _core.make_credentials()
    except ValueError:
        yield Finding(
            "Built without TLS", "Install OpenSSL 3's headers (libssl-dev), and build Viceroy again."
        )


def _why_no_gpu(error: Exception) -> Finding:
    vendor = VENDORS[gpu.platform()]
    driver = vendor.driver_files[0]
    hidden = [name for name in DEVICE_VARIABLES if name in os.environ]
    chosen = bool(os.environ.get("GPU_PLATFORM"))
    present = [key for key, one in VENDORS.items() if os.path.exists(one.driver_files[0])]
    if present and gpu.platform() not in present and not chosen:
        remedy = f"This machine's driver is for {present[0]}. Install a build of torch for that."
    elif "cannot load" in str(error) or "too old" in str(error):
        remedy = vendor.install_advice
    elif os.path.exists(driver) and not os.access(driver, os.R_OK | os.W_OK):
        remedy = f"This user cannot open {driver}. Add it to that file's group, and log in again."
    elif hidden:
        remedy = f"Check {', '.join(f'{name}={os.environ[name]}' for name in hidden)}."
    else:
        remedy = (
            f"There is no GPU behind {driver}. Load the kernel's driver, or give the container that device."
        )
    # It is no problem if torch is built for GPUs and the machine has none.
    return Finding(str(error), remedy, os.path.exists(driver) or chosen)


def gpus() -> Iterator[Finding]:
    """The GPUs and their runtime, and whether torch and Viceroy's kernels can use them."""
    if gpu.platform() == "none":
        yield Finding("None, since GPU_PLATFORM says so" if os.environ.get("GPU_PLATFORM") else "None")
        return
    mended = gpu.grant(os.environ, gpu.platform())
    for name, value in mended.items():
        if value == os.environ[name]:
            yield Finding(f"{name}={value}")
        else:
            remedy = f"Viceroy's procs take it as {value}. Other programs need {name}={value}."
            yield Finding(f"{name}={os.environ[name]} does not agree with the other variables", remedy)
    os.environ.update(mended)
    try:
        found = _core.describe_gpus()
    except RuntimeError as error:
        yield _why_no_gpu(error)
        return
    yield Finding(f"{found['name']} {found['version']}, from {found['library']}")
    for index, device in enumerate(found["devices"]):
        yield Finding(
            f"{index}: {device['name']}, {device['architecture']}, {_size(device['memory'])}, {device['bus']}"
        )
    if torch_platform() != gpu.platform():
        yield Finding("torch cannot use these GPUs", f"Install a build of torch for {gpu.platform()}.", True)
    try:
        _core.load_kernels(0)
        yield Finding("Viceroy's kernels compile and load")
    except RuntimeError as error:
        yield Finding(str(error), "Use a build of torch that knows this GPU.", True)


def gpu_count() -> int:
    """The number of GPUs, which is zero if their runtime does not load."""
    try:
        return len(_core.describe_gpus()["devices"])
    except RuntimeError:
        return 0


def trials() -> Iterator[Finding]:
    """Tries each fast path anew, and stores the outcome for this host's trainers."""
    device = 0 if gpu_count() else None
    paths = [fast_paths.GPU_IPC] if device is not None else []
    if fast_paths.has_cards():
        paths += [fast_paths.VERBS] if device is None else [fast_paths.VERBS, fast_paths.GPU_DIRECT]
    if not paths:
        yield Finding("None to try")
    for path in paths:
        status, cause = fast_paths.outcome(path, None if path == fast_paths.VERBS else device, afresh=True)
        if status == "passed":
            yield Finding(f"{path}: no crash, hang or wrong bytes")
        elif status == "untried":
            yield Finding(f"{path} could not be tried, and stays on: {cause}")
        else:
            remedy = "Runs take a slower path. Change the driver or its settings, and run the doctor again."
            yield Finding(f"{path} is off, since {cause}", remedy, True)
            if path == fast_paths.VERBS:
                return


_CARD_REMEDIES = {
    "failed its trial": "See Fast paths.",
    "_DISABLE is set": "Set VICEROY_RDMA_DISABLE=0 to use the cards.",
    "link is down": "Check the cable, and on InfiniBand that a subnet manager runs.",
    "not a number": "Correct or unset that variable.",
    "GID": "Give the card's network interface an IP address, or set VICEROY_RDMA_GID.",
    "VICEROY_RDMA_CARDS": "Correct or unset that variable.",
    "libibverbs": "Install libibverbs1 and ibverbs-providers, and give a container /dev/infiniband.",
    "memory": "Raise `ulimit -l`, or give the container IPC_LOCK.",
    "": "A card without reliable connections, such as EFA, serves only NCCL. See `ibv_devinfo`.",
}


def _drivers_of(devices: Path) -> str:
    """Advice on the kernel's drivers. A distribution's library refuses the ABIs of Broadcom's and AMD's."""
    drivers = {
        f"{(each / 'device/driver').resolve().name} with ABI {_text(str(each / 'abi_version')).strip()}"
        for each in devices.glob("uverbs*")
    }
    advice = "If those are installed, add the library from the cards' maker, or mount the host's."
    return f" {advice} It must suit the kernel's {' and '.join(sorted(drivers))}." if drivers else ""


def cards() -> Iterator[Finding]:
    """The RDMA cards, why any are unusable, and whether they reach GPU memory directly."""
    found = _core.describe_cards()
    if not found["listed"]:
        yield Finding("None")
    for card in found["cards"]:
        text = (
            "{name} port {port}: {link}, GID {gid_index} ({gid}), MTU {mtu}, {rate:g} Gbit/s, "
            "traffic class {traffic_class}, service level {service_level}"
        )
        yield Finding(text.format(**card))
    for reason in found["left_out"]:
        yield Finding(f"Not used is {reason}")
    kernel = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if found["cards"] and kernel < (5, 12) and not {"RDMAV_FORK_SAFE", "IBV_FORK_SAFE"} & os.environ.keys():
        remedy = "Set RDMAV_FORK_SAFE=1 if your program forks, or use Linux 5.12 or newer."
        yield Finding("On this kernel, a fork can leave a card with stale pages", remedy)
    for problem in found["problems"]:
        remedy = next(remedy for words, remedy in _CARD_REMEDIES.items() if words in problem)
        if "has no driver" in problem:
            remedy += _drivers_of(Path("/sys/class/infiniband_verbs"))
        yield Finding(
            problem, remedy, not found["cards"] and not re.search("its trial|_DISABLE is set", problem)
        )
    for device in range(gpu_count() if found["cards"] else 0):
        nearest, means, refusal = _core.try_gpu_direct(device)
        text = f"GPU {device} is nearest to {', '.join(nearest)}"
        if means:
            yield Finding(f"{text}, and goes direct by {means}")
        else:
            remedy = VENDORS[gpu.platform()].direct_advice if "peer memory" in refusal else ""
            if "farther" in refusal:
                remedy = (
                    "In a virtual machine set NCCL_TOPO_FILE. To compare speeds, set NCCL_NET_GDR_LEVEL=SYS."
                )
            yield Finding(f"{text}, but its memory must pass through the host: {refusal}", remedy)


def limits() -> Iterator[Finding]:
    """The limits on locked memory, open files and /dev/shm."""
    locked, files = (resource.getrlimit(which) for which in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE))
    capabilities = int(_text("/proc/self/status").partition("CapEff:")[2].split()[0], 16)
    bound = locked[0] != resource.RLIM_INFINITY and not capabilities >> 14 & 1  # CAP_IPC_LOCK
    remedy = "Cards copy what they cannot pin. Set `ulimit -l unlimited`, or give the container IPC_LOCK."
    yield Finding(
        f"Locked memory: {_size(locked[0])}", remedy if bound and rdma.is_ibverbs_available() else ""
    )
    few = 0 <= files[1] < 8192
    yield Finding(f"Open files: {files[1]}", "Large meshes need more. Raise `ulimit -Hn`." if few else "")
    if os.path.isdir("/dev/shm"):
        size = shutil.disk_usage("/dev/shm").total
        remedy = (
            "Viceroy does not use it, but NCCL, RCCL and data loaders do. Give the container 1 GiB or more."
        )
        yield Finding(f"/dev/shm: {_size(size)}", remedy if size < 2**30 else "")


def _try_read(kind: str, transport: str) -> str:
    """Reads another process's memory of that kind, and returns the transport that carried it."""
    with configured(rdma_transport=transport), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        procs = this_host().spawn_procs()
        try:
            # Between hosts, peers use the GPUs of the same number.
            buffer = (
                procs.spawn("owner", Owner, kind, None if transport == "shared" else 0)
                .export.call_one(4 << 20)
                .get(120)
            )
            transfer = buffer.read_into(local := make(kind, bytes(buffer.size())), timeout=20)
            transfer.get()
        finally:
            procs.kill().get()
    if contents(local) != pattern(buffer.size()):
        raise RuntimeError("a read gave the wrong bytes")
    return transfer.transport


def direct_against_staged(size: int = 64 << 20) -> Finding:
    """Times both paths. The direct one can work and be slow, as when the driver moves memory to the host."""
    direct, staged = (speeds.rate(transport, size) for transport in ("verbs", "verbs-staged"))
    text = f"A card reads GPU memory at {direct / 1e9:.3g} GB/s direct, and at {staged / 1e9:.3g} GB/s staged"
    remedy = "Turn off ACS on the PCI switches, or stage with VICEROY_RDMA_GPU_DIRECT_LEVEL=LOC."
    return Finding(text, remedy if direct < staged else "")


def transports() -> Iterator[Finding]:
    """Makes a real read from another process by each transport that would be chosen."""
    if forced := os.environ.get("VICEROY_TRANSPORT"):
        yield Finding(f"VICEROY_TRANSPORT forces {forced}", "Unset it for the choices below.")
    ptrace = (
        "One copy needs `sysctl kernel.yama.ptrace_scope=0`, and a container that allows process_vm_readv."
    )
    network = "verbs" if rdma.is_ibverbs_available() else "tcp"
    trials = [
        ("Procs on this host", "host", "shared", ptrace),
        ("Between hosts", "host", network, "See Limits."),
    ]
    if gpu_count():
        trials.insert(1, ("GPUs on this host", "gpu", "shared", VENDORS[gpu.platform()].ipc_advice))
        trials.append(("GPUs between hosts", "gpu", network, "See RDMA cards."))
    for between, kind, transport, remedy in trials:
        try:
            took = _try_read(kind, transport)
            yield Finding(f"{between}: {took}", remedy if "staged" in took else "")
            if (kind, took) == ("gpu", "verbs"):
                yield direct_against_staged()
        except Exception as error:
            remedy = "Mend the problems above, or force another with VICEROY_TRANSPORT."
            yield Finding(
                f"{between}: {transport} failed: {str(error).strip().splitlines()[-1]}", remedy, True
            )


SECTIONS = {
    "Software": software,
    "GPUs": gpus,
    "Fast paths": trials,  # Before this process opens the cards.
    "RDMA cards": cards,
    "Limits": limits,
    "Transports": transports,
}
