"""A mixture of experts: gated MLPs, of which a router chooses a few for each token.

The tensor ranks divide the experts. All of them see every token, so no token has to be sent to its
expert: each rank computes what its own experts give, and one all-reduce adds that up, as for an MLP.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.kernels.expert_options import SWIGLU, Gating
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.expert_storage import ExpertMatrices, ExpertPart, Separate, Stacked
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.mlp import GatedMLP
from pd_engine.layers.partition import Partition
from pd_engine.layers.router import Router
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Expert
    from pd_engine.layers.loader import Loader


class RoutedExperts(Layer):
    """Returns this rank's part of the sum over each token's experts."""

    def __init__(
        self,
        router: Router,
        storage: Separate | Stacked,
        width: int,
        config: LayerConfig,
        partition: Partition,
        *,
        gating: Gating = SWIGLU,
        biases: bool = False,
    ) -> None:
        """`biases` are stacked, in tensors whose names add `_bias` to those of their matrices."""
        self.router, self._format, self._gating = router, config.weight_format, gating
        self._biases, count = biases, router.routing.experts
        self._held, columns = partition.split_experts(count, width)
        self._experts = [
            storage.matrices(ExpertPart(number, count, config.hidden_size, width, columns))
            for number in self._held
        ]
        gate_ups = [matrix for expert in self._experts for matrix in (expert.gate, expert.up)]
        downs = [expert.down for expert in self._experts]
        self.slices = self._format.slices(*gate_ups) + self._format.slices(*downs)
        self.slices += self._bias_slices(*gate_ups, *downs)
        self.step_width = router.routing.chosen * 2 * max(config.hidden_size, 2 * len(columns))

    def load(self, loader: Loader) -> None:
        self.router.load(loader)
        experts = (self._read(loader, expert) for expert in self._experts)
        self._weights = loader.kernels.pack_experts(experts, self._held, self._gating)

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        return step.kernels.experts(x, self.router(step, x), self._weights)

    def _read(self, loader: Loader, expert: ExpertMatrices) -> Expert:
        from pd_engine.kernels.interface import Expert

        groups = (expert.gate, expert.up), (expert.down,)
        gate_up, down = (self._format.read(loader, *matrices) for matrices in groups)
        biases = (self._bias_slices(*matrices) for matrices in groups)
        return Expert(gate_up, down, *(loader.read(*b).flatten() if b else None for b in biases))

    def _bias_slices(self, *matrices: Matrix) -> list[TensorSlice]:
        # Where ranks divide a matrix's inputs, its bias must enter the sum once.
        return [
            TensorSlice(
                f"{matrix.name}_bias",
                (stack.count, matrix.outputs),
                (range(stack.index, stack.index + 1), matrix.rows),
            )
            for matrix in matrices
            if self._biases and (stack := matrix.stack) and matrix.columns.start == 0
        ]


class MixtureOfExperts(Layer):
    def __init__(
        self,
        routed: RoutedExperts,
        partition: Partition,
        shared: GatedMLP | RoutedExperts | None = None,
    ) -> None:
        """Every token also passes through `shared`, which too returns only this rank's part."""
        self.routed, self.shared = routed, shared
        self._sharded = partition.tensor_size > 1

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        out = self.routed(step, x)
        if self.shared:
            step.kernels.add(self.shared(step, x), out)
        return step.all_reduce(out) if self._sharded else out
