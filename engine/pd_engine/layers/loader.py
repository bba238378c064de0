"""Reads slices of a checkpoint into a rank's memory, for the layers that ask for them."""

import torch
from torch import Tensor

from pd_engine.checkpoint.tensors import TensorSource
from pd_engine.kernels.interface import Kernels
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

    def read(self, *slices: TensorSlice) -> Tensor:
        """Stacks the slices along their first dimension, with no copy in between."""
        heights = [len(piece.ranges[0]) for piece in slices]
        shape = sum(heights), *map(len, slices[0].ranges[1:])
        out = torch.empty(shape, dtype=self.dtype, device=self.device)
        for piece, rows in zip(slices, out.split(heights), strict=True):
            index = tuple(slice(part.start, part.stop) for part in piece.ranges)
            self.source.read(piece.name, piece.shape, index, rows)
        return out
