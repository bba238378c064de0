"""The speed of memory, which bounds the decoding of one stream."""

import time

_UNCACHED_BYTES = 1 << 30


def memory_bandwidth() -> float:
    """Bytes a second that all the cores read, at best. The pages are as large as the weights' own."""
    import torch

    from pd_engine.kernels.huge_pages import HugePages

    block = HugePages().empty(1, _UNCACHED_BYTES // 4, torch.float32).fill_(1)
    fastest = float("inf")
    for _ in range(10):
        start = time.perf_counter()
        block.sum()
        fastest = min(fastest, time.perf_counter() - start)
    return _UNCACHED_BYTES / fastest
