"""The Python half of the vendor table: what differs between GPU platforms, apart from their calls."""

from typing import NamedTuple


class Vendor(NamedTuple):
    """One GPU platform's names, variables and remedies."""

    name: str
    torch_version: str
    """The attribute of `torch.version` that a build for this platform sets."""
    collectives: str
    driver_files: tuple[str, ...]
    """How the paths that its driver opens begin. The first is the file that every user needs."""
    pickers: tuple[str, ...]
    """The variables that pick a process's devices. The first that is set counts."""
    outer_filter: str
    """A variable that hides devices before that, so that the pickers count among those that are left."""
    allocator_variable: str
    install_advice: str
    ipc_advice: str
    direct_advice: str


# By platform, as GPU_PLATFORM spells it.
VENDORS = {
    "rocm": Vendor(
        name="ROCm",
        torch_version="hip",
        collectives="RCCL",
        driver_files=("/dev/kfd", "/dev/dri/"),
        pickers=("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        outer_filter="ROCR_VISIBLE_DEVICES",
        allocator_variable="PYTORCH_HIP_ALLOC_CONF",
        install_advice="Install a ROCm 6 or 7 build of torch, or set ROCM_PATH.",
        ipc_advice="Check that the processes can see each other's GPUs. Try HSA_ENABLE_IPC_MODE_LEGACY=0.",
        direct_advice="Install AMD's amdgpu driver, which has peer memory. Or set NCCL_DMABUF_ENABLE=1 on a "
        "kernel with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY.",
    ),
    "cuda": Vendor(
        name="CUDA",
        torch_version="cuda",
        collectives="NCCL",
        driver_files=("/dev/nvidiactl", "/dev/nvidia"),
        pickers=("CUDA_VISIBLE_DEVICES",),
        outer_filter="",
        allocator_variable="PYTORCH_CUDA_ALLOC_CONF",
        install_advice="Install NVIDIA's driver, or give the container a GPU.",
        ipc_advice="Check that the processes can see each other's GPUs.",
        direct_advice="Use Linux 5.12 or newer with a driver that exports dma-buf, or load nvidia-peermem.",
    ),
}

DEVICE_VARIABLES = sorted(
    {name for one in VENDORS.values() for name in (one.outer_filter, *one.pickers) if name}
)
