"""Holds quantized weights on a GPU, and launches the kernel that multiplies by one."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from triton import cdiv

from pd_engine.kernels import triton_quantized
from pd_engine.kernels.quantized import Quantized, Weight

_TOKENS, _ROWS, _DEPTH_BYTES = 64, 64, 128
"""One tiling serves every batch, so a token's sums do not depend on the others, and nothing
compiles under a request."""
_LONGEST_RUN = 256

PLAIN_ARGUMENTS = dict.fromkeys(
    ["scales", "zeros", "factors", "groups", "GROUPS", "BITS", "INTEGER", "RUN"]
)
"""What a kernel that takes `GpuQuantized.arguments` is given for a plain weight."""


@dataclass
class GpuQuantized:
    weight: Quantized
    """Compact. For experts, each of its tensors has one more dimension in front."""
    run: int
    """A power of two. Each aligned run of this many columns lies in one group."""

    @classmethod
    def of(cls, weight: Quantized) -> Self:
        changes = (weight.groups.diff() != 0).nonzero().flatten() + 1
        return cls(weight.compact(), min([_LONGEST_RUN, *(changes & -changes).unique().tolist()]))

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.weight.codes.shape[:-1], self.weight.groups.shape[-1]

    def empty_stack(self, count: int) -> Self:
        def stack(parts: list[Tensor]) -> Tensor:
            return parts[0].new_empty(count, *parts[0].shape)

        weight = self.weight.joined([self.weight], stack)
        return replace(self, weight=replace(weight, groups=stack([weight.groups])))

    def __setitem__(self, index: int, expert: Self) -> None:
        for stack, part in zip(self.weight.tensors(), expert.weight.tensors(), strict=True):
            stack[index] = part
        self.run = min(self.run, expert.run)

    def arguments(self, depth: int) -> dict[str, Any]:
        """For `weight_tile`, apart from the codes."""
        weight, scales = self.weight, self.weight.scales
        return {
            "scales": scales.view(torch.int8) if scales.dtype == torch.float8_e4m3fn else scales,
            "zeros": weight.zeros,
            "factors": weight.factors,
            "groups": weight.groups,
            "GROUPS": scales.shape[-1],
            "BITS": weight.code.bits,
            "INTEGER": weight.code.is_integer,
            "RUN": min(self.run, depth),
        }

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        tokens, (outputs, inputs), depth = len(x), self.shape, _DEPTH_BYTES // x.itemsize
        out = x.new_empty(tokens, outputs)
        triton_quantized.quantized_linear[cdiv(tokens, _TOKENS), cdiv(outputs, _ROWS)](
            x.contiguous(),
            self.weight.codes,
            bias,
            out,
            tokens,
            **self.arguments(depth),
            OUTPUTS=outputs,
            INPUTS=inputs,
            TOKENS=_TOKENS,
            ROWS=_ROWS,
            DEPTH=depth,
            num_warps=4,
            num_stages=3,
        )
        return out


GpuWeight = Tensor | GpuQuantized


def on_gpu(weight: Weight) -> GpuWeight:
    return GpuQuantized.of(weight) if isinstance(weight, Quantized) else weight.contiguous()
