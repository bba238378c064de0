"""The one form in which every weight format hands a quantized matrix to the kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels.scheme import Code

ELEMENTS_AT_ONCE = 2**16
"""Work that widens a matrix takes this much of it at a time, to keep the peak of memory low."""
ACTIVATION_BLOCK = 32
"""`BLOCK` of `csrc/integer.h`: how many activations share a scale when they are rounded."""
_MOST_CHUNKS = 32
"""A large matrix is taken in larger parts, since on a GPU each of them costs several launches."""


@dataclass(frozen=True)
class Quantized:
    """The weight at `[row, column]`, where `group` is `groups[column]`, is

    `(codes[row, column] - zeros[row, group]) * (scales[row, group] * factors[row])`.

    Naming each column's group covers a rank's slice that cuts a group, and shuffled groups too.
    """

    code: Code
    codes: Tensor
    """uint8 `[outputs, inputs]`. Once `compact`, a byte of 4-bit codes has two, the first below."""
    groups: Tensor
    """int32 `[inputs]`"""
    scales: Tensor
    """`[outputs, groups]`, in one of `SCALE_DTYPES`."""
    zeros: Tensor | None = None
    """uint8 `[outputs, groups]`. Without it, integers count from the middle of their range."""
    factors: Tensor | None = None
    """float32 `[outputs]`"""

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[-2], self.groups.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        if isinstance(rows, slice):
            return self.joined([self], lambda parts: parts[0][rows])
        return self.joined([self], lambda parts: parts[0].index_select(0, rows))

    def tensors(self) -> list[Tensor]:
        every = self.codes, self.groups, self.scales, self.zeros, self.factors
        return [tensor for tensor in every if tensor is not None]

    def joined(self, parts: Sequence[Self], join: Callable[[list[Tensor]], Tensor]) -> Self:
        """Applies `join` to the parts' codes, to their scales, and to all else that has rows."""
        names = [name for name in _BY_ROW if getattr(self, name) is not None]
        tensors = {name: join([getattr(part, name) for part in parts]) for name in names}
        return replace(self, **tensors)  # type: ignore[arg-type]

    def compact(self) -> Self:
        codes = self.codes
        if self.code.bits == 4:
            codes = F.pad(codes, (0, 1)) if codes.shape[1] % 2 else codes
            codes = (codes[:, 1::2] << 4).bitwise_or_(codes[:, ::2])
        return self.joined([replace(self, codes=codes)], lambda parts: parts[0].contiguous())

    def float(self) -> Tensor:
        """The weights in float32. It reads no value on the host, so it fits in a CUDA graph."""
        codes, inputs = self.codes, self.shape[1]
        if codes.shape[-1] < inputs:
            codes = nibbles(codes)[..., :inputs]
        if self.code is Code.FP8:
            values = codes.view(torch.float8_e4m3fn).float()
        elif self.code is Code.FP4:
            # With two more bits each of exponent and mantissa, it is an FP8 that is 64 times smaller.
            values = ((codes & 8) << 4 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
        elif self.zeros is None:
            values = codes.float() - self.code.middle
        else:
            values = codes.float() - self.zeros.index_select(-1, self.groups)
        scales = self.scales.float()
        if self.scales.dtype == torch.uint8:
            scales = (self.scales.int() << 23).view(torch.float32)
        if self.factors is not None:
            scales = scales * self.factors[..., None]
        return values.mul_(scales.index_select(-1, self.groups))


_BY_ROW = ("codes", "scales", "zeros", "factors")

Weight = Tensor | Quantized
"""An `[outputs, inputs]` matrix, as a format has read it."""


def nibbles(packed: Tensor) -> Tensor:
    """Splits each byte in two, the low half first."""
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def concatenated(weights: Sequence[Weight]) -> Weight:
    """One below another. Quantized ones must have the same scheme and the same groups."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    return first.joined([weight for weight in weights if isinstance(weight, Quantized)], torch.cat)


def row_chunks(rows: int, inputs: int, multiple: int = 1) -> list[slice]:
    step = max(1, ELEMENTS_AT_ONCE // max(1, inputs), rows // _MOST_CHUNKS)
    step += -step % multiple
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def dequantized(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    for rows in row_chunks(*weight.shape):
        out[rows] = weight[rows].float()
    return out


def rows_of(weight: Weight, rows: Tensor, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.index_select(0, rows)
    return weight[rows].float().to(dtype)
