"""Tunes attention for one shape of model on one GPU, within a time limit.

Each candidate is timed on a typical batch, and counts only if it agrees with the default. The tile
sizes that win are kept in Triton's cache folder, so only the first start on a kind of GPU pays for
them. Torch's fused kernel is timed at every start, because that also has cuDNN plan its shapes.
"""

import functools
import hashlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from pd_engine.kernels import timing, triton_attention
from pd_engine.kernels.cases import AttentionShape, attention_case
from pd_engine.kernels.comparison import disagreement
from pd_engine.kernels.cuda_attention import PROMPT_PADDING, GpuAttention, Tiling, attend_fused

log = logging.getLogger(__name__)

TUNING_SECONDS = 10
"""For each of the three searches: no candidate is started after this long."""
_FILE = "attention-tilings.json"

DECODE_BATCH = [(1023, 1)] * 64
PREFILL_BATCH = [(2048, 2048)]
FUSED_LENGTHS = range(PROMPT_PADDING, 8192 + 1, PROMPT_PADDING)


def tilings(shape: AttentionShape, dtype: torch.dtype) -> tuple[list[Tiling], list[Tiling]]:
    """The candidates for decode and for prefill. The first of each fits any GPU since Ampere."""
    rows = min(64, max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)))
    if shape.head_size > 256:  # A latent is so wide that only a large GPU holds more than this.
        small = Tiling(16, 16, 4, 1, 2)
        if dtype.itemsize > 2:
            return [small], [small]
        return (
            [Tiling(16, 32, 4, 1, 2), Tiling(rows, 32, 8, 2, 2), Tiling(rows, 64, 8, 2, 1)],
            [Tiling(32, 16, 8, 1, 2), Tiling(64, 32, 8, 2, 2), Tiling(64, 64, 8, 2, 1)],
        )
    if dtype.itemsize > 2 or shape.head_size > 128:  # These need twice the memory for a tile.
        return [Tiling(rows, 32, 4, 1, 8)], [Tiling(32, 32, 8, 1, 2)]
    decode = [(64, 4, 3, 8), (64, 4, 3, 3), (32, 2, 4, 8), (128, 4, 3, 4), (64, 4, 5, 8)]
    prefill = [(128, 64, 8, 3, 2), (128, 128, 8, 3, 2), (64, 64, 4, 3, 4), (128, 64, 8, 5, 2)]
    return [Tiling(rows, *each) for each in decode], [Tiling(*each) for each in prefill]


@functools.cache
def untuned(shape: AttentionShape, dtype: torch.dtype, multiprocessors: int) -> GpuAttention:
    decode, prefill = tilings(shape, dtype)
    return GpuAttention(multiprocessors, decode[0], prefill[0])


@functools.cache
def tuned(
    shape: AttentionShape, dtype: torch.dtype, device: torch.device, multiprocessors: int
) -> GpuAttention:
    attention = _with_best_tilings(untuned(shape, dtype, multiprocessors), shape, dtype, device)
    if shape.value_size:
        return attention
    return replace(attention, fused_from=_fused_from(attention, shape, dtype, device))


def _with_best_tilings(
    attention: GpuAttention, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> GpuAttention:
    decode, prefill = tilings(shape, dtype)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    source = Path(triton_attention.__file__).read_text()
    inputs = (hardware, attention, triton.__version__, source, dtype, shape, decode, prefill)
    store = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest())
    if path := store.get_file(_FILE):
        best = msgspec.json.decode(Path(path).read_bytes(), type=tuple[Tiling, Tiling])
        return replace(attention, decode=best[0], prefill=best[1])

    def times(candidates: list[GpuAttention], batch: list[tuple[int, int]]) -> list[float]:
        case = attention_case(batch, dtype, shape, device)
        inputs = case.queries, case.filled_cache(), case.batch, case.scale, case.options
        return _times([functools.partial(each, *inputs) for each in candidates], device)

    decode_times = times([replace(attention, decode=each) for each in decode], DECODE_BATCH)
    prefill_times = times([replace(attention, prefill=each) for each in prefill], PREFILL_BATCH)
    best = decode[int(np.argmin(decode_times))], prefill[int(np.argmin(prefill_times))]
    # A search that ran out of time is not kept. Triton keeps what it compiled, so the next start
    # gets further.
    if len(decode_times + prefill_times) == len(decode + prefill):
        store.put(msgspec.json.encode(best), _FILE)
    log.info("Attention is tuned: %s for decode and %s for prefill", *best)
    return replace(attention, decode=best[0], prefill=best[1])


def _times(candidates: Sequence[Callable[[], Tensor]], device: torch.device) -> list[float]:
    """Of as many as there is time for. The first is the default, and the others must agree with it."""
    expected, times = candidates[0](), [timing.seconds(candidates[0], device)]
    deadline = time.monotonic() + TUNING_SECONDS
    for candidate in candidates[1:]:
        if time.monotonic() < deadline:
            times.append(_seconds_if_right(candidate, expected))
    return times


def _fused_from(
    attention: GpuAttention, shape: AttentionShape, dtype: torch.dtype, device: torch.device
) -> dict[int, int]:
    """Torch's time depends on the padded length, and ours on the square of the real one."""

    def ratio(length: int) -> float:
        case = attention_case([(0, length)], dtype, shape, device)
        queries, cache, batch, scale = case.queries, case.filled_cache(), case.batch, case.scale
        theirs = _seconds_if_right(
            lambda: attend_fused(queries, cache, batch.slots, batch.prompts[0], scale).flatten(1),
            expected=attention(queries, cache, batch, scale),
        )
        return theirs / timing.seconds(lambda: attention(queries, cache, batch, scale), device)

    lengths, deadline = {}, time.monotonic() + TUNING_SECONDS
    for length in reversed(FUSED_LENGTHS):
        # Torch's lead shrinks with the length, so once it is gone the shorter ones need no trial.
        if time.monotonic() >= deadline or (share := ratio(length)) >= 1:
            break
        lengths[length] = math.ceil(length * share**0.5)
    return lengths


def _seconds_if_right(candidate: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        fault = disagreement(candidate(), expected)
    except (triton.TritonError, RuntimeError) as error:  # It does not fit this GPU or this dtype.
        fault = str(error).partition("\n")[0]
    if not fault:
        return timing.seconds(candidate, expected.device)
    log.info("A candidate for attention is left out: %s", fault)
    return math.inf
