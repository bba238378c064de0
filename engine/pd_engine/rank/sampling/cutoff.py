"""The weight of the lightest token that `top_k` and `top_p` keep, for each row.

`top_p` is a share of what `top_k` leaves. Tokens that tie with the last one kept stay too.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd_engine.protocol.sampling import Sampling
from pd_engine.rank.device import upload


def cutoffs(weights: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """Returns a column."""
    size = weights.shape[1]
    limits = [(min(s.top_k or size, size), s.top_p) for s in samplings]
    return (by_selection if weights.is_cpu else by_sorting)(weights, limits)


def by_sorting(weights: Tensor, limits: Sequence[tuple[int, float]]) -> Tensor:
    """For a GPU: no shape depends on a weight, so the host never waits."""
    top_k, top_p = upload(np.array(limits, np.float32), weights.device).split(1, dim=1)
    kth, ordered = top_k.long() - 1, weights.sort(descending=True).values
    totals = ordered.mul_(ordered >= ordered.gather(1, kth)).cumsum(1)
    last = torch.searchsorted(totals, top_p * totals[:, -1:])
    return ordered.gather(1, torch.where(top_p < 1, last.minimum(kth), kth))


def by_selection(weights: Tensor, limits: Sequence[tuple[int, float]]) -> Tensor:
    """For a CPU, where sorting whole vocabularies would take as long as a small model's step."""
    rows = [[_select(row, *limit)] for row, limit in zip(weights.numpy(), limits, strict=True)]
    return torch.tensor(rows, dtype=weights.dtype)


def _select(weights: NDArray[np.float32], top_k: int, top_p: float) -> float:
    lightest = 0.0
    if top_k < len(weights):
        # Each of `top_k` runs has a token at least as heavy as the lightest of their peaks.
        peaks = weights[len(weights) % top_k :].reshape(top_k, -1).max(1)
        weights = weights.compress(weights >= peaks.min())
        lightest = float(np.partition(weights, -top_k)[-top_k])
        weights = weights.compress(weights >= lightest)
    if top_p >= 1:
        return lightest
    total = float(weights.sum())
    # Even all the tokens below this bound weigh less together than what `top_p` drops.
    bound = min((1 - top_p) * total / len(weights), float(weights.max()))
    ordered = np.sort(weights.compress(weights >= bound))[::-1]
    last = np.searchsorted(ordered.cumsum(dtype=np.float64), top_p * total)
    return float(ordered[min(int(last), len(ordered) - 1)])
