"""Random mixtures of experts, for `pd-engine doctor` and the tests."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pd_engine.kernels.expert_options import SWIGLU, Gating, Routing, Scoring
from pd_engine.kernels.interface import Expert, ExpertKernels, Packed
from pd_engine.kernels.quantized import Weight
from pd_engine.kernels.quantized_cases import random_quantized
from pd_engine.kernels.scheme import Scheme

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MixtureShape:
    routing: Routing
    held: range
    hidden: int
    width: int
    gating: Gating = SWIGLU
    biases: bool = False
    selection_bias: bool = False
    scheme: Scheme | None = None


AWKWARD_MIXTURES = {
    "softmax": MixtureShape(Routing(experts=7, chosen=3, normalized=True), range(7), 70, 45),
    "groups": MixtureShape(
        Routing(experts=15, chosen=4, groups=5, chosen_groups=2, scale=16), range(4, 9), 33, 64
    ),
    "selection bias": MixtureShape(
        Routing(
            experts=18,
            chosen=3,
            scoring=Scoring.SIGMOID,
            normalized=True,
            scale=2.5,
            groups=3,
            chosen_groups=2,
            group_leaders=2,
        ),
        range(12, 18),
        48,
        20,
        selection_bias=True,
    ),
    "clamped": MixtureShape(
        Routing(experts=5, chosen=2),
        range(3),
        40,
        24,
        Gating(sharpness=1.702, offset=1, limit=0.9),
        biases=True,
    ),
    "weighted inputs": MixtureShape(
        Routing(experts=3, chosen=1, scoring=Scoring.SIGMOID),
        range(1, 2),
        32,
        17,
        Gating(weighs_inputs=True),
    ),
}
"""Between them they have every option, on ranks that hold all, some or one of the experts."""


class Mixture:
    def __init__(
        self, shape: MixtureShape, dtype: torch.dtype, device: torch.device = _CPU
    ) -> None:
        def matrix(outputs: int, inputs: int) -> Tensor:
            return torch.randn(outputs, inputs, dtype=dtype, device=device).mul_(inputs**-0.5)

        def weight(outputs: int, inputs: int) -> Weight:
            if shape.scheme is None:
                return matrix(outputs, inputs)
            made = random_quantized(shape.scheme, outputs, inputs, device=device)
            # In activation order, each expert has an order of its own.
            order = torch.randperm(inputs) if shape.scheme.shuffled else slice(None)
            return replace(made, groups=made.groups[order])

        def bias(outputs: int) -> Tensor | None:
            return torch.randn(outputs, dtype=dtype, device=device) if shape.biases else None

        count, hidden, width = shape.routing.experts, shape.hidden, shape.width
        self.shape, self.router = shape, (matrix(count, hidden), bias(count))
        self.selection_bias = torch.rand(count, device=device) / 3 if shape.selection_bias else None
        self.experts = [
            Expert(weight(2 * width, hidden), weight(hidden, width), bias(2 * width), bias(hidden))
            for _ in shape.held
        ]

    def tokens(self, count: int) -> Tensor:
        return self.router[0].new_empty(count, self.shape.hidden).normal_()

    def pack(self, kernels: ExpertKernels) -> Packed:
        return kernels.pack_experts(iter(self.experts), self.shape.held, self.shape.gating)

    def run(self, kernels: ExpertKernels, x: Tensor, packed: Packed) -> Tensor:
        logits = kernels.router_logits(x, *self.router)
        choices = kernels.route(logits, self.shape.routing, self.selection_bias)
        return kernels.experts(x, choices, packed)
