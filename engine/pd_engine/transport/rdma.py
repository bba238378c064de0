"""What a process lacks for RDMA and GPUDirect. Without this check UCX would silently use TCP.

Each function takes `root`, the folder that holds /sys, /dev and /proc.
"""

import contextlib
import ctypes
import os
import re
import resource
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_CAP_IPC_LOCK = 14
_RDMA_PREFIXES = ("rc", "dc", "ud", "srd", "ib")
_PORT_STATES = "sys/class/infiniband/*/ports/*/state"
_PEER_MEMORY_MODULES = (
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/module/nvidia_peermem/version",
)
"""The files by which UCX detects a driver that lets RDMA devices reach GPU memory."""
_FIRST_KERNEL_WITH_RDMA_DMA_BUF = (5, 12)
_CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
_OFF = ("n", "no", "off", "0")


class Lack(NamedTuple):
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause} ({self.remedy})"


def has_device(root: Path) -> bool:
    return any(root.glob(_PORT_STATES))


def missing(root: Path, environment: Mapping[str, str]) -> list[Lack]:
    lacks = []
    states = root.glob(_PORT_STATES)
    if not has_device(root):
        cause = "the node has no RDMA device in /sys/class/infiniband"
        lacks.append(Lack(cause, "use nodes with InfiniBand, RoCE or EFA"))
    elif not any(state.read_text().split()[-1] == "ACTIVE" for state in states):
        lacks.append(Lack("no RDMA port is active", "see ibstat on the node"))
    if not any(os.access(each, os.R_OK | os.W_OK) for each in root.glob("dev/infiniband/uverbs*")):
        cause = "no /dev/infiniband/uverbs* can be opened"
        lacks.append(Lack(cause, "request an RDMA device in resources"))
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != resource.RLIM_INFINITY and not _may_lock_memory(root):
        remedy = "make memlock unlimited in the container runtime, or run as root with IPC_LOCK"
        lacks.append(Lack(f"locked memory is limited to {limit // 1024} KiB", remedy))
    if not _only_rdma(chosen := environment.get("UCX_TLS", "^tcp")):
        lacks.append(Lack(f"UCX_TLS={chosen} allows TCP, or no RDMA transport", "unset it"))
    if (chosen := environment.get("UCX_PROTO_EMULATION_ENABLE", "n")).lower() not in _OFF:
        cause = f"UCX_PROTO_EMULATION_ENABLE={chosen} allows reads that are emulated in software"
        lacks.append(Lack(cause, "unset it"))
    return lacks


def missing_for_gpudirect(root: Path, environment: Mapping[str, str], gpu: int) -> list[Lack]:
    """What an RDMA device lacks, besides `missing`, to read and write this GPU's memory."""
    lacks = []
    if not any((root / module).exists() for module in _PEER_MEMORY_MODULES):
        release = (root / "proc/sys/kernel/osrelease").read_text().strip()
        cause = "GPUDirect RDMA is unavailable, because nvidia_peermem is not loaded and"
        remedy = "load nvidia_peermem on the node, or use"
        if tuple(map(int, re.findall(r"\d+", release)[:2])) < _FIRST_KERNEL_WITH_RDMA_DMA_BUF:
            cause += f" Linux {release} is too old for DMA-BUF"
            lacks.append(Lack(cause, f"{remedy} Linux 5.12 or later"))
        elif not supports_dma_buf(gpu):
            cause += " the GPU's driver has no DMA-BUF"
            lacks.append(Lack(cause, f"{remedy} NVIDIA's open kernel modules"))
    if (chosen := environment.get("UCX_IB_GPU_DIRECT_RDMA", "yes")).lower() in _OFF:
        lacks.append(Lack(f"UCX_IB_GPU_DIRECT_RDMA={chosen} turns GPUDirect off", "unset it"))
    return lacks


def supports_dma_buf(gpu: int) -> bool:
    """Asks the driver, since torch does not expose this attribute. It opens no CUDA context."""
    driver = ctypes.CDLL("libcuda.so.1")
    device, supported = ctypes.c_int(), ctypes.c_int()
    attribute = _CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
    error = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), gpu)
        or driver.cuDeviceGetAttribute(ctypes.byref(supported), attribute, device)
    )
    return not error and bool(supported.value)


def open_devices(root: Path) -> int:
    """How many of this process's file descriptors are RDMA devices."""
    count = 0
    for descriptor in (root / "proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # Another thread may have closed it since the listing.
            count += descriptor.readlink().match("/dev/infiniband/uverbs*")
    return count


def _only_rdma(transports: str) -> bool:
    names = transports.removeprefix("^").split(",")
    if transports.startswith("^"):
        return "tcp" in names
    return {"tcp", "all"}.isdisjoint(names) and any(n.startswith(_RDMA_PREFIXES) for n in names)


def _may_lock_memory(root: Path) -> bool:
    status = root / "proc/self/status"
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("CapEff:"):
            return bool(int(line.split()[1], 16) >> _CAP_IPC_LOCK & 1)
    return False
