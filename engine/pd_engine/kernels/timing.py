"""Recording work as a CUDA graph, and measuring how long a device takes over it."""

import statistics
import time
from collections.abc import Callable

import torch

from pd_engine.kernels.streams import record_event

Work = Callable[[], object]
Recorder = Callable[[Work], Work]
"""Runs work on fixed tensors, and returns the fastest way to do it again."""

_CALLS_A_GRAPH, _ROUNDS = 10, 5


def recorder(device: torch.device) -> Recorder:
    """On a GPU, one recorder's graphs share a pool of memory, so only one may run at a time."""
    if device.type != "cuda":
        return _run_once
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Work) -> Work:
        # Compiling kernels, and setting up cuBLAS and NCCL, cannot happen during a capture.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            work()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog makes CUDA calls on its own thread, which must not void the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return capture


def seconds(work: Work, device: torch.device) -> float:
    """The median time of one call. On a GPU that leaves out the host's time to launch it.

    The number of calls is fixed, so that ranks can time a collective together. Do not call this once
    a rank has its serving graphs: in torch 2.13, dropping a graph frees its stream's cuBLAS workspace,
    and streams are reused.
    """
    calls = _CALLS_A_GRAPH if device.type == "cuda" else 1
    replay, times = recorder(device)(lambda: _repeat(work, calls)), []
    for _ in range(_ROUNDS):
        record_event(device).synchronize()
        started = time.perf_counter()
        replay()
        record_event(device).synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times) / calls


def _run_once(work: Work) -> Work:
    work()
    return work


def _repeat(work: Work, calls: int) -> None:
    for _ in range(calls):
        work()
