"""Linear layers, in any weight format.

A block's first projection is split among the tensor ranks by its outputs, and its last by its
inputs. So each rank computes a part of the block's result, and one all-reduce adds the parts up.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.layers.formats.interface import Matrix, WeightFormat
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.partition import Partition
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.layers.loader import Loader


class Linear(Layer):
    """One or more matrices that take the same input, multiplied as one."""

    def __init__(self, weight_format: WeightFormat, *matrices: Matrix, bias: bool = False) -> None:
        self._format, self._matrices = weight_format, matrices
        self._biases = [
            TensorSlice(f"{matrix.name}.bias", (matrix.outputs,), (matrix.rows,))
            for matrix in matrices
            if bias
        ]
        self.slices = weight_format.slices(*matrices) + self._biases

    def load(self, loader: Loader) -> None:
        self._weight = loader.kernels.pack(self._format.read(loader, *self._matrices))
        self._bias = loader.read(*self._biases) if self._biases else None

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        return step.kernels.linear(x, self._weight, self._bias)


class RowParallelLinear(Linear):
    """Takes this rank's part of the inputs, and returns the sum across the ranks."""

    def __init__(
        self, weight_format: WeightFormat, matrix: Matrix, partition: Partition, bias: bool = False
    ) -> None:
        # The bias must enter the sum once, so only the first rank adds it.
        super().__init__(weight_format, matrix, bias=bias and partition.tensor_rank == 0)
        self._sharded = partition.tensor_size > 1

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        x = super().__call__(step, x)
        return step.all_reduce(x) if self._sharded else x


class GatedLinear(Layer):
    """`silu(gate(x)) * up(x)`, or the same with GELU."""

    def __init__(
        self, weight_format: WeightFormat, gate: Matrix, up: Matrix, gelu: bool = False
    ) -> None:
        self._format, self._gate, self._up, self._gelu = weight_format, gate, up, gelu
        self.slices = weight_format.slices(gate, up)

    def load(self, loader: Loader) -> None:
        gate, up = self._format.read_each(loader, self._gate, self._up)
        self._weight = loader.kernels.pack_gated(gate, up)

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        return step.kernels.gated_linear(x, self._weight, self._gelu)
