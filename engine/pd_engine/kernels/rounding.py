"""Quantizes plain weights, by rounding each to the nearest code.

It uses only extremes and single IEEE operations, and no sums, so a group gets the same codes on any
device and whatever else is rounded with it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels.scheme import Code, Scheme

_LARGEST = {Code.INT8: 127, Code.INT4: 7, Code.FP8: 448}
_SMALLEST_SCALE = 2.0**-100


def rounded(weight: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the codes, scales and zero points of float32 rows that start at a group's start."""
    code, inputs = scheme.code, weight.shape[1]
    size = scheme.group_size(inputs)
    groups = F.pad(weight, (0, -inputs % size)).unflatten(1, (-1, size))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    top = 2**code.bits - 1
    if scheme.zeros:
        low, high = low.clamp(max=0), high.clamp(min=0)
        exact = (high - low) * (1 / top)
    else:
        exact = torch.maximum(high, -low) * (1 / _LARGEST[code])
    scales = exact.clamp(min=_SMALLEST_SCALE).to(getattr(torch, scheme.scale_dtype))

    steps, zeros = groups / scales, None
    if code is Code.FP8:
        codes = steps.clamp_(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scheme.zeros:
        zeros = (-low / scales).round_().clamp_(0, top)
        codes = steps.round_().add_(zeros).clamp_(0, top).byte()
    else:
        codes = steps.round_().add_(code.middle).clamp_(0, top).byte()
    return (
        codes.flatten(1)[:, :inputs],
        scales[..., 0],
        None if zeros is None else zeros[..., 0].byte(),
    )
