"""Reads slices of a checkpoint into a rank's memory, for the layers that ask for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pd_engine.checkpoint.options import load_failed
from pd_engine.checkpoint.tensors import TensorSource
from pd_engine.kernels.interface import Kernels
from pd_engine.kernels.quantized import Quantized, Weight, concatenated, dequantized
from pd_engine.layers.tensor_slice import TensorSlice


class Loader:
    def __init__(
        self,
        source: TensorSource,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        positions: int,
    ) -> None:
        self.source = source
        self.kernels = kernels
        self.device = device
        self.dtype = dtype
        self.positions = positions
        """Tables that are indexed by position need this many rows."""
        self.tables: dict[object, Tensor] = {}
        """Computed tables that several layers share, by what they were computed from."""

    def read(self, *slices: TensorSlice, dtype: torch.dtype | None = None) -> Tensor:
        """Stacks the slices along their first dimension, in the model's dtype unless one is given."""
        heights = [len(piece.ranges[0]) for piece in slices]
        shape = sum(heights), *map(len, slices[0].ranges[1:])
        out = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        for piece, rows in zip(slices, out.split(heights), strict=True):
            index = tuple(slice(part.start, part.stop, part.step) for part in piece.ranges)
            self.source.read(piece.name, piece.shape, index, rows)
        return out

    def join(self, weights: Sequence[Weight]) -> Weight:
        return concatenated(weights)

    def dequantized(self, weight: Weight) -> Tensor:
        return dequantized(weight, self.dtype)

    def require_same_groups(self, names: Sequence[str], weights: Sequence[Weight]) -> None:
        groups = [weight.groups for weight in weights if isinstance(weight, Quantized)]
        for name, each in zip(names, groups, strict=False):
            if not torch.equal(each, groups[0]):
                raise load_failed(
                    f"{names[0]} and {name} assign their columns to different groups (g_idx), "
                    "which is not implemented, because they are multiplied as one"
                )
