"""Unquantized weights: one tensor of floats for each matrix, held in the model's dtype."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.layers.formats.interface import Matrix, WeightFormat
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class Plain:
    scheme = None

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        name, stack = f"{matrix.name}.weight", matrix.stack
        shape, ranges = (matrix.outputs, matrix.inputs), (matrix.rows, matrix.columns)
        if stack is None:
            return [TensorSlice(name, shape, ranges)]
        if stack.transposed:
            shape, ranges = shape[::-1], ranges[::-1]
        name, expert = matrix.name if stack.bare else name, range(stack.index, stack.index + 1)
        return [TensorSlice(name, (stack.count, *shape), (expert, *ranges))]

    def read(self, loader: Loader, matrix: Matrix, dtype: torch.dtype | None = None) -> Tensor:
        weight = loader.read(*self.slices(matrix), dtype=dtype)
        if matrix.stack is None:
            return weight
        return weight[0].T.contiguous() if matrix.stack.transposed else weight[0]


PLAIN = WeightFormat("plain", lambda matrix: Plain())
"""Also for the matrices that no format quantizes, such as a router's."""
