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
import torch
import triton
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from pd_engine.kernels import timing, triton_attention
from pd_engine.kernels.cases import AttentionShape, attention_case
from pd_engine.kernels.comparison import disagreement
from pd_engine.kernels.cuda_attention import PROMPT_PADDING, GpuAttention, Tiling, attend_fused

log = logging.getLogger(__name__)

TUNING_SECONDS = 20
"""No candidate is started after this long."""
_FILE = "attention-tilings.json"

DECODE_BATCH = [(1023, 1)] * 64
PREFILL_BATCH = [(2048, 2048)]
FUSED_LENGTHS = range(PROMPT_PADDING, 8192 + 1, PROMPT_PADDING)


def tilings(shape: AttentionShape, dtype: torch.dtype) -> tuple[list[Tiling], list[Tiling]]:
    """The candidates for decode and for prefill. The first of each fits any GPU since Ampere."""
    rows = min(64, max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)))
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
    deadline = time.monotonic() + TUNING_SECONDS
    attention = untuned(shape, dtype, multiprocessors)
    attention = replace(
        attention, fused_from=_fused_from(attention, shape, dtype, device, deadline)
    )

    decode, prefill = tilings(shape, dtype)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    source = Path(triton_attention.__file__).read_text()
    inputs = (hardware, multiprocessors, triton.__version__, source, dtype, shape, decode, prefill)
    store = get_cache_manager(hashlib.sha256(repr(inputs).encode()).hexdigest())
    if path := store.get_file(_FILE):
        best = msgspec.json.decode(Path(path).read_bytes(), type=tuple[Tiling, Tiling])
        return replace(attention, decode=best[0], prefill=best[1])

    def fastest(candidates: list[GpuAttention], batch: list[tuple[int, int]], until: float) -> int:
        case = attention_case(batch, dtype, shape, device)
        inputs = case.queries, case.filled_cache(), case.batch, case.scale
        return _fastest([functools.partial(each, *inputs) for each in candidates], device, until)

    halfway = (time.monotonic() + deadline) / 2
    best = (
        decode[fastest([replace(attention, decode=t) for t in decode], DECODE_BATCH, halfway)],
        prefill[fastest([replace(attention, prefill=t) for t in prefill], PREFILL_BATCH, deadline)],
    )
    store.put(msgspec.json.encode(best), _FILE)
    log.info("Attention is tuned: %s for decode and %s for prefill", *best)
    return replace(attention, decode=best[0], prefill=best[1])


def _fastest(candidates: Sequence[Callable[[], Tensor]], device: torch.device, until: float) -> int:
    """The index of the fastest. The first is the default, and the others must agree with it."""
    expected, times = candidates[0](), [timing.seconds(candidates[0], device)]
    for candidate in candidates[1:]:
        if time.monotonic() < until:
            times.append(_seconds_if_right(candidate, expected))
    return times.index(min(times))


def _fused_from(
    attention: GpuAttention,
    shape: AttentionShape,
    dtype: torch.dtype,
    device: torch.device,
    deadline: float,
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

    lengths = {}
    for length in reversed(FUSED_LENGTHS):
        # Torch's lead shrinks with the length, so once it is gone the shorter ones need no trial.
        if time.monotonic() >= deadline or (share := ratio(length)) >= 1:
            break
        lengths[length] = math.ceil(length * share**0.5)
    return lengths


def _seconds_if_right(candidate: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        fault = disagreement(candidate(), expected)
        if not fault:
            return timing.seconds(candidate, expected.device)
    except (triton.TritonError, RuntimeError) as error:  # It does not fit this GPU or this dtype.
        fault = str(error).partition("\n")[0]
    log.info("A candidate for attention is left out: %s", fault)
    return math.inf
