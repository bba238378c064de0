"""Assigns this machine's GPUs to workers, as a device plugin would on Kubernetes."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence

from pd_operator.api.names import ROLES
from pd_operator.api.spec import PDClusterSpec
from pd_operator.api.status import PDClusterStatus

SHARED_KV_CACHE_TOKENS = 32_768
"""The KV cache size when workers share a GPU. Otherwise the first would take all its free memory."""


def must_share(gpus: Sequence[str], spec: PDClusterSpec, status: PDClusterStatus) -> bool:
    on_gpus = [role for role in ROLES if spec.pool(role).device != "Cpu"]
    ranks = sum(spec.pool(role).ranks * status.pool(role).desired_replicas for role in on_gpus)
    return 0 < len(gpus) < ranks


def visible_gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in chosen.split(",") if gpu]
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.stdout.split()


def least_used(gpus: Sequence[str], in_use: Iterable[str], count: int) -> list[str]:
    """Picks the `count` GPUs with the fewest users, so GPUs are shared only if there are too few.

    If the machine has fewer than `count`, the worker reports that when it starts.
    """
    users = Counter(in_use)
    return sorted(gpus, key=lambda gpu: users[gpu])[:count]
