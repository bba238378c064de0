"""Chooses the all-reduce for a decode step's activations, by timing the candidates at start.

NCCL is built for bandwidth, and a decode step sums small tensors twice in every layer. Where GPUs
share an NVSwitch, torch's kernels over symmetric memory can do that with less latency.
"""

import logging
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from pd_engine.kernels import timing

log = logging.getLogger(__name__)

AllReduce = Callable[[Tensor], object]
"""Replaces a tensor by its sum across the ranks of a pipeline stage."""
Exchange = Callable[[float], list[float]]
"""Gives every rank of the worker the values of all."""

TOKEN_COUNTS = (1, 4, 16, 64, 256)
"""Each is timed, and its winner serves the steps of up to that many tokens."""


def fastest(
    default: AllReduce, others: Mapping[str, AllReduce], sample: Tensor, exchange: Exchange
) -> dict[int, AllReduce]:
    """By token count. `sample` is random, differs between ranks, and has the largest count of rows.

    All ranks choose alike, since each judges a candidate by its slowest rank.
    """
    chosen = {}
    for tokens in TOKEN_COUNTS:
        rows = sample[:tokens]
        expected = rows.clone()
        default(expected)
        winner, best = default, max(exchange(_seconds(default, rows)))
        for name, candidate in others.items():
            if not all(exchange(_sums_right(name, candidate, rows, expected))):
                continue
            if (seconds := max(exchange(_seconds(candidate, rows)))) < best:
                log.info("The %s all-reduce is faster for %d tokens", name, tokens)
                winner, best = candidate, seconds
        chosen[tokens] = winner
    return chosen


def symmetric_memory_candidates(
    stage: dist.ProcessGroup, sample: Tensor, exchange: Exchange
) -> dict[str, AllReduce]:
    """There are none unless every rank can have them. The stage's ranks must share a pod."""
    import torch.distributed._symmetric_memory as symmetric
    from torch._C._autograd import DeviceType
    from torch._C._distributed_c10d import _SymmetricMemory

    buffer = None
    try:
        # Multicast implies an NVSwitch. Over PCIe, the atomics that these kernels wait on may hang.
        if _SymmetricMemory.has_multicast_support(DeviceType.CUDA, sample.device.index):
            buffer = symmetric.empty(*sample.shape, dtype=sample.dtype, device=sample.device)
    except RuntimeError as error:
        log.info("There is no symmetric memory: %s", error)
    if not all(exchange(buffer is not None)):
        return {}
    assert buffer is not None
    try:
        met = symmetric.rendezvous(buffer, stage) is not None
    except RuntimeError as error:
        log.info("The ranks cannot share symmetric memory: %s", error)
        met = False
    if not all(exchange(met)):
        return {}
    ops, group = torch.ops.symm_mem, stage.group_name

    def staged(x: Tensor) -> Tensor:
        return buffer[: len(x)].copy_(x)

    return {
        "one-shot": lambda x: ops.one_shot_all_reduce_copy_out(
            buffer[: len(x)], x, "sum", group, x
        ),
        "two-shot": lambda x: ops.two_shot_all_reduce_out(staged(x), "sum", group, x),
        "multicast": lambda x: x.copy_(ops.multimem_all_reduce_(staged(x), "sum", group)),
    }


def _seconds(all_reduce: AllReduce, rows: Tensor) -> float:
    scratch = rows.clone()
    return timing.seconds(lambda: all_reduce(scratch), rows.device)


def _sums_right(name: str, candidate: AllReduce, rows: Tensor, expected: Tensor) -> bool:
    total = rows.clone()
    try:
        candidate(total)
    except RuntimeError as error:  # It refuses this dtype or number of ranks, on every rank alike.
        log.debug("The %s all-reduce does not apply: %s", name, error)
        return False
    return bool((total - expected).float().norm() < 0.02 * expected.float().norm())
