"""The feed-forward block. The tensor ranks divide its intermediate width."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.linear import GatedLinear, Linear, RowParallelLinear
from pd_engine.layers.partition import Partition

if TYPE_CHECKING:
    from torch import Tensor


class GatedMLP(Layer):
    """SwiGLU: `down(silu(gate(x)) * up(x))`"""

    def __init__(
        self,
        name: str,
        config: LayerConfig,
        partition: Partition,
        *,
        fused: bool = False,
        width: int | None = None,
        summed: bool = True,
    ) -> None:
        """With `fused`, the checkpoint has one `gate_up_proj`.

        Unless it is `summed` across the ranks, the result is only this rank's part.
        """
        hidden, width = config.hidden_size, width or config.intermediate_size
        held = partition.split(width)
        gate = Matrix.by_rows(f"{name}.gate_proj", width, hidden, held)
        up = Matrix.by_rows(f"{name}.up_proj", width, hidden, held)
        if fused:
            gate, up = Matrix.stacked(f"{name}.gate_up_proj", gate, up)
        down = Matrix.by_columns(f"{name}.down_proj", hidden, width, held)
        self.gate_up = GatedLinear(config.weight_format, gate, up, config.gelu)
        self.down = (
            RowParallelLinear(config.weight_format, down, partition)
            if summed
            else Linear(config.weight_format, down)
        )

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        return self.down(step, self.gate_up(step, x))
