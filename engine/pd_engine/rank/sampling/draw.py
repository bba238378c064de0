"""Draws tokens at random, from noise that depends only on the seed, the choice and the position.

A draw is a race: each candidate gets an exponential waiting time, divided by its weight, and the
first wins. Unlike a search in the cumulative distribution, a race is decided by its two leaders
alone, so the rounding that differs between batches and topologies almost never changes it. One race
picks a run of the vocabulary, and a second picks within it. That takes only twice the square root of
the vocabulary in noise, so the noise can come from a hash, and a CPU and a GPU draw alike.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels.interface import SamplingKernels
from pd_engine.kernels.streams import upload
from pd_engine.protocol.sampling import Sampling

_COLDEST = 1e-30
"""Any temperature above 0 must stay above 0 in float32."""
_ANY_TOKEN = 2**24
"""A `top_k` beyond every vocabulary, which float32 still holds exactly."""
_SETTINGS = np.dtype([("key", np.int64, 2), ("limits", np.float32, 4)])


def draw_settings(sampling: Sampling) -> bytes:
    """Packed once for a sequence, so that a step has only to join those of its rows."""
    top_k = min(sampling.top_k or _ANY_TOKEN, _ANY_TOKEN)
    limits = max(sampling.temperature, _COLDEST), sampling.min_p, top_k, sampling.top_p
    return np.array(((sampling.seed, sampling.choice), limits), _SETTINGS).tobytes()


def draw(
    gaps: Tensor, settings: Sequence[bytes], positions: Sequence[int], kernels: SamplingKernels
) -> Tensor:
    """`gaps` are logits less their row's largest, and are overwritten."""
    rows, vocab_size = gaps.shape
    table = np.frombuffer(b"".join(settings), _SETTINGS)
    _, min_p, top_k, top_p = limits = table["limits"].T.copy()
    temperatures, floors, top_ks, top_ps = upload(limits, gaps.device)
    # The likeliest token weighs 1, so `min_p` is itself a floor on the weights.
    weights = gaps.div_(temperatures[:, None]).exp_()
    if truncated := top_k.min() < vocab_size or top_p.min() < 1:
        floors = torch.maximum(floors, kernels.cutoffs(weights, top_ks, top_ps))
    if truncated or min_p.any():
        # The mask is of floats, because torch's CPU kernels for booleans are not vectorized.
        weights.mul_(torch.ge(weights, floors[:, None], out=torch.empty_like(weights)))

    width = math.isqrt(vocab_size - 1) + 1
    runs = F.pad(weights, (0, -vocab_size % width)).view(rows, -1, width)
    keys = np.column_stack([table["key"], np.array(positions, np.int64)])
    waits = kernels.noise(keys, runs.shape[1] + width, gaps.device)
    run = (runs.sum(2) / waits[:, width:]).argmax(1)
    within = runs.gather(1, run[:, None, None].expand(rows, 1, width))[:, 0]
    return run * width + (within / waits[:, :width]).argmax(1)
