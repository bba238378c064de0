"""Draws tokens at random, from noise that depends only on the seed, the choice and the position.

A draw is a race: each candidate gets an exponential waiting time, divided by its weight, and the
first wins. Unlike a search in the cumulative distribution, a race is decided by its two leaders
alone, so the rounding that differs between batches and topologies almost never changes it. One race
picks a run of the vocabulary, and a second picks within it. That takes twice the square root of
the vocabulary in noise, which the host can make, and so a CPU and a GPU draw alike.
"""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from pd_engine.protocol.sampling import Sampling
from pd_engine.rank.device import upload
from pd_engine.rank.sampling.cutoff import cutoffs

_COLDEST = 1e-30
"""Any temperature above 0 must stay above 0 in float32."""


def draw(gaps: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """`gaps` are logits less their row's largest, and are overwritten."""
    rows, vocab_size = gaps.shape
    settings = [(max(s.temperature, _COLDEST), s.min_p) for s in samplings]
    temperature, floor = upload(np.array(settings, np.float32), gaps.device).split(1, dim=1)
    weights = gaps.div_(temperature).exp_()  # the likeliest token weighs 1, so `min_p` is a weight
    if any(s.top_k > 0 or s.top_p < 1 for s in samplings):
        floor = torch.maximum(floor, cutoffs(weights, samplings))
    if any(s.top_k > 0 or s.top_p < 1 or s.min_p > 0 for s in samplings):
        # A mask of floats: torch's CPU kernels for one of booleans are not vectorized.
        weights.mul_(torch.ge(weights, floor, out=torch.empty_like(weights)))

    width = math.isqrt(vocab_size - 1) + 1
    runs = F.pad(weights, (0, -vocab_size % width)).view(rows, -1, width)
    waits = upload(_waits(samplings, positions, runs.shape[1] + width), gaps.device)
    run = (runs.sum(2) / waits[:, width:]).argmax(1)
    within = runs.gather(1, run[:, None, None].expand(rows, 1, width))[:, 0]
    return run * width + (within / waits[:, :width]).argmax(1)


def _waits(
    samplings: Sequence[Sampling], positions: Sequence[int], count: int
) -> NDArray[np.float32]:
    noise = b"".join(
        hashlib.shake_128(struct.pack("<3Q", s.seed, s.choice, position)).digest(4 * count)
        for s, position in zip(samplings, positions, strict=True)
    )
    uniform = (np.frombuffer(noise, "<u4").reshape(-1, count) + 0.5) / 2**32
    return np.asarray(-np.log(uniform), np.float32)
