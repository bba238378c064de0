"""Memory for weights, on huge pages where Linux has them.

Each step reads every weight once, so on small pages it misses the TLB every 4 KiB. A small model's
matrices are no larger than a huge page, so they share mappings.
"""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

_MAPPING_BYTES = 64 << 20
_CACHE_LINE = 64


class HugePages:
    """A mapping is given back with the last of its tensors. What is never written costs nothing."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size > len(self._rest):
            self._rest = _mapping(max(size, _MAPPING_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(rows, columns)


def _mapping(size: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size} bytes: {error.strerror}") from error
    with suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
