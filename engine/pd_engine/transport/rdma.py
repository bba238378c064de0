"""What a process lacks for RDMA. UCX would fall back to TCP without a word, many times slower."""

import os
import resource
from collections.abc import Mapping
from pathlib import Path

_CAP_IPC_LOCK = 14
_RDMA_PREFIXES = ("rc", "dc", "ud", "srd", "ib")


def missing(root: Path, environment: Mapping[str, str]) -> list[str]:
    """Each lack with its remedy. `root` is where /sys, /dev and /proc are."""
    lacks = []
    states = list(root.glob("sys/class/infiniband/*/ports/*/state"))
    if not states:
        lacks.append("the node has no RDMA device (/sys/class/infiniband is empty)")
    elif not any(state.read_text().split()[-1] == "ACTIVE" for state in states):
        lacks.append("no RDMA port is active (see ibstat on the node)")
    if not any(os.access(each, os.R_OK | os.W_OK) for each in root.glob("dev/infiniband/uverbs*")):
        lacks.append(
            "no /dev/infiniband/uverbs* can be opened (request an RDMA device in resources)"
        )
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit != resource.RLIM_INFINITY and not _may_lock_memory(root):
        lacks.append(
            f"locked memory is limited to {limit // 1024} KiB "
            "(make memlock unlimited in the container runtime, or run as root with IPC_LOCK)"
        )
    if not _only_rdma(chosen := environment.get("UCX_TLS", "^tcp")):
        lacks.append(f"UCX_TLS={chosen} allows TCP, or no RDMA transport (unset it)")
    return lacks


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
