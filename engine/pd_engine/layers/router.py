"""The router of a mixture of experts. Every tensor rank holds all of it, and so chooses alike."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.kernels.expert_options import Routing
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.tensor_slice import Held, TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Choices
    from pd_engine.layers.loader import Loader


class Router(Layer):
    def __init__(
        self,
        name: str,
        config: LayerConfig,
        routing: Routing,
        *,
        bias: bool = False,
        selection_bias: bool = False,
    ) -> None:
        """A `selection_bias` changes which experts are chosen, and not their weights."""
        self.routing, count = routing, routing.experts
        self._parts = (
            TensorSlice.whole(f"{name}.weight", count, config.hidden_size),
            TensorSlice.whole(f"{name}.bias", count) if bias else None,
            _in_float32(f"{name}.e_score_correction_bias", count) if selection_bias else None,
        )
        self.slices = [part for part in self._parts if part]

    def load(self, loader: Loader) -> None:
        import torch

        weight, bias, selection = self._parts
        self._weight, self._bias = loader.read(weight), loader.read(bias) if bias else None
        # Its entries can be large and differ by little, so 16 bits would change the choices.
        self._selection_bias = loader.read(selection, dtype=torch.float32) if selection else None

    def __call__(self, step: StepContext, x: Tensor) -> Choices:
        logits = step.kernels.router_logits(x, self._weight, self._bias)
        return step.kernels.route(logits, self.routing, self._selection_bias)


def _in_float32(name: str, count: int) -> TensorSlice:
    return TensorSlice(name, (count,), (range(count),), Held(bytes=4 * count))
