"""The sampling operations in NumPy and plain torch. They serve on a CPU, and Triton's match them."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pd_engine.kernels.streams import upload


class TorchSampling:
    def noise(self, keys: NDArray[np.int64], count: int, device: torch.device) -> Tensor:
        hashed = b"".join(hashlib.shake_128(key.tobytes()).digest(4 * count) for key in keys)
        uniform = (np.frombuffer(hashed, "<u4").reshape(-1, count) + 0.5) / 2**32
        return upload(np.asarray(-np.log(uniform), np.float32), device)

    def cutoffs(self, weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
        return (by_selection if weights.is_cpu else by_sorting)(weights, top_k, top_p)


def by_sorting(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """For a GPU without Triton. No shape depends on a weight, so the host never waits."""
    kth = top_k.long().clamp(max=weights.shape[1])[:, None] - 1
    ordered, top_p = weights.sort(descending=True).values, top_p[:, None]
    totals = ordered.mul_(ordered >= ordered.gather(1, kth)).cumsum(1)
    last = torch.searchsorted(totals, top_p * totals[:, -1:])
    return ordered.gather(1, torch.where(top_p < 1, last.minimum(kth), kth))[:, 0]


def by_selection(weights: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """For a CPU, where sorting whole vocabularies would take as long as a small model's step."""
    rows = zip(weights.numpy(), top_k.tolist(), top_p.tolist(), strict=True)
    return torch.tensor([_select(row, int(k), p) for row, k, p in rows], dtype=weights.dtype)


def _select(weights: NDArray[np.float32], top_k: int, top_p: float) -> float:
    lightest = 0.0
    if top_k < len(weights):
        # Cut the row into `top_k` runs. Each holds a token at least as heavy as the lowest of the
        # runs' peaks, so nothing below that peak can be among the `top_k` heaviest.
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
