"""What the C code is given for a mixture of experts. As for any call, all shapes are checked here."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pd_engine.kernels.expert_options import MAX_EXPERTS, Gating, Routing, Scoring
from pd_engine.kernels.interface import Choices, Expert
from pd_engine.kernels.native_calls import Call, Operation, addresses, dense

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_LAYER = struct.Struct("5l 3f 0P")
"""`struct expert_layer` of `csrc/kernels.h`, up to its matrices."""


@dataclass(frozen=True, slots=True)
class ExpertPanels:
    table: Tensor
    """A `struct expert_layer`, which holds the addresses of `experts`."""
    experts: Sequence[Expert]
    hidden: int
    width: int
    layout: str


def expert_panels(
    experts: Sequence[Expert], held: range, gating: Gating, dtype: torch.dtype
) -> ExpertPanels:
    """The matrices of `experts` are already packed."""
    if not 0 < len(experts) == len(held) <= MAX_EXPERTS:
        raise ValueError(f"expected {len(held)} experts, from 1 to {MAX_EXPERTS}")
    hidden, width = experts[0].down.outputs, experts[0].down.inputs
    pointers, kept = [], []
    for gate_up, down, *biases in experts:
        shapes = [(matrix.outputs, matrix.inputs) for matrix in (gate_up, down)]
        if shapes != [(2 * width, hidden), (hidden, width)]:
            raise ValueError(f"an expert of {shapes} does not fit the others")
        first, second = (
            None if bias is None else dense(bias, dtype, (outputs,))
            for bias, (outputs, _) in zip(biases, shapes, strict=True)
        )
        kept.append(Expert(gate_up, down, first, second))
        for matrix, bias in (gate_up, first), (down, second):
            pointers += [*addresses((matrix.data, bias)), matrix.quantized]
    sizes = held.start, len(held), hidden, width, gating.weighs_inputs
    table = _LAYER.pack(*sizes, gating.sharpness, gating.offset, gating.limit)
    table += struct.pack(f"{len(pointers)}P", *pointers)
    data = torch.frombuffer(bytearray(table), dtype=torch.int64)
    return ExpertPanels(data, kept, hidden, width, experts[0].down.layout)


def router_call(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, empty: Allocate
) -> tuple[Call, Tensor]:
    tokens, (experts, width) = x.shape[0], weight.shape
    logits = empty((tokens, experts), torch.float32)
    activations = dense(x, dtype, (tokens, width)), logits
    bias = None if bias is None else dense(bias, dtype, (experts,))
    weights = dense(weight, dtype, (experts, width)), bias
    return Call(Operation.ROUTER, tokens, activations, weights, (experts, width)), logits


def route_call(
    logits: Tensor, routing: Routing, bias: Tensor | None, empty: Allocate
) -> tuple[Call, Choices]:
    tokens, experts, chosen = logits.shape[0], routing.experts, routing.chosen
    choices = Choices(empty((tokens, chosen), torch.int32), empty((tokens, chosen), torch.float32))
    activations = dense(logits, torch.float32, (tokens, experts)), *choices
    bias = None if bias is None else dense(bias, torch.float32, (experts,))
    groups = routing.groups, routing.chosen_groups, routing.group_leaders
    sizes = experts, chosen, *groups, routing.scoring is Scoring.SIGMOID, routing.normalized
    return Call(Operation.ROUTE, tokens, activations, (bias,), sizes, (routing.scale,)), choices


def experts_call(
    x: Tensor, choices: Choices, panels: ExpertPanels, dtype: torch.dtype, empty: Allocate
) -> tuple[Call, Tensor]:
    tokens, chosen = shape = x.shape[0], choices.experts.shape[1]
    hidden, width = panels.hidden, panels.width
    out, widest = empty((tokens, hidden), dtype), max(hidden, width)
    activations = (
        dense(x, dtype, (tokens, hidden)),
        dense(choices.experts, torch.int32, shape),
        dense(choices.weights, torch.float32, shape),
        out,
        empty(shape, torch.int32),
        empty((tokens, chosen * (widest + widest % 2)), torch.float32),
        empty((tokens, chosen * max(hidden, 2 * width)), dtype),
    )
    return Call(Operation.EXPERTS, tokens, activations, (panels.table,), (chosen,)), out
