"""Allocates a KV cache that another process can map by CUDA IPC.

CUDA IPC shares only memory from `cudaMalloc`. With `expandable_segments`, torch builds its memory
from the virtual memory API instead, and UCX then silently reads it through TCP.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence

import torch


def empty_shareable(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Like `torch.empty`. The user's allocator settings still apply to all other tensors."""
    with _without_expandable_segments():
        return torch.empty(*shape, dtype=dtype, device=device)


@contextlib.contextmanager
def _without_expandable_segments() -> Iterator[None]:
    # torch reads the first of these that is set. Only its newer versions can say what it read.
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    if "expandable_segments" not in settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    try:
        yield
    finally:
        # Each call resets some options that it does not name, so all of them are given again.
        torch._C._accelerator_setAllocatorSettings(settings)
