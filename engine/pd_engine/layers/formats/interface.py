"""What a linear layer asks of a weight format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Kernels, Packed
    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class Matrix:
    """An `[outputs, inputs]` weight, and the rows and columns of it that a rank holds."""

    name: str
    """What its tensors' names start with, such as `model.layers.0.mlp.down_proj`."""
    outputs: int
    inputs: int
    rows: range
    columns: range

    @classmethod
    def by_rows(cls, name: str, outputs: int, inputs: int, rows: range) -> Matrix:
        return cls(name, outputs, inputs, rows, range(inputs))

    @classmethod
    def by_columns(cls, name: str, outputs: int, inputs: int, columns: range) -> Matrix:
        return cls(name, outputs, inputs, range(outputs), columns)

    @classmethod
    def stacked(cls, name: str, *matrices: Matrix) -> list[Matrix]:
        """The same rows, where a checkpoint stores `matrices` one below another as one weight."""
        outputs, start, parts = sum(matrix.outputs for matrix in matrices), 0, []
        for matrix in matrices:
            rows = range(start + matrix.rows.start, start + matrix.rows.stop)
            parts.append(cls(name, outputs, matrix.inputs, rows, matrix.columns))
            start += matrix.outputs
        return parts


class WeightFormat(Protocol):
    @property
    def name(self) -> str:
        """What `pd-engine inspect` calls the format."""

    def slices(self, matrix: Matrix) -> list[TensorSlice]:
        """All that a rank must read of the checkpoint for its part of `matrix`."""

    def load(self, loader: Loader, matrices: Sequence[Matrix]) -> Packed:
        """Returns one weight for `linear`, whose outputs are those of `matrices` in turn."""

    def load_gated(self, loader: Loader, gate: Matrix, up: Matrix) -> Packed:
        """Returns one weight for `gated_linear`."""

    def linear(self, kernels: Kernels, x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
        """`x @ weight.T + bias`"""

    def gated_linear(self, kernels: Kernels, x: Tensor, weight: Packed) -> Tensor:
        """`silu(x @ gate.T) * (x @ up.T)`"""
