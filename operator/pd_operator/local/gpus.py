"""Deals this machine's GPUs out to workers, as a device plugin would on Kubernetes."""

import os
import subprocess
from collections import Counter
from collections.abc import Iterable, Sequence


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
    """Workers share GPUs only when there are too few. With fewer than `count`, the engine objects."""
    users = Counter(in_use)
    return sorted(gpus, key=lambda gpu: users[gpu])[:count]
