"""Unquantized weights: one tensor of floats for each matrix, held in the model's dtype."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Kernels, Packed
    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class Plain:
    name = "plain"

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        return [_weight(matrix)]

    def load(self, loader: Loader, matrices: Sequence[Matrix]) -> Packed:
        return loader.kernels.pack(loader.read(*map(_weight, matrices)))

    def load_gated(self, loader: Loader, gate: Matrix, up: Matrix) -> Packed:
        return loader.kernels.pack_gated(loader.read(_weight(gate)), loader.read(_weight(up)))

    def linear(self, kernels: Kernels, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight, bias)

    def gated_linear(self, kernels: Kernels, x: Tensor, weight: Packed) -> Tensor:
        return kernels.gated_linear(x, weight)


def _weight(matrix: Matrix) -> TensorSlice:
    shape = matrix.outputs, matrix.inputs
    return TensorSlice(f"{matrix.name}.weight", shape, (matrix.rows, matrix.columns))
