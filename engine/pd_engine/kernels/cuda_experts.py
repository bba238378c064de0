"""Launches the kernels of a mixture of experts.

The host never learns which experts were chosen. It launches enough tiles for any choice, and those
that are left over end at once, so a step fits in a CUDA graph.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from pd_engine.kernels import triton_experts
from pd_engine.kernels.cuda_quantized import PLAIN_ARGUMENTS, GpuQuantized, on_gpu
from pd_engine.kernels.expert_options import Gating, Routing, Scoring
from pd_engine.kernels.interface import Choices, Expert, Packed

_ROW_TILE = 1024
_ROUTER_TILE = 16


class _Tiling(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int


_FEW_TOKENS, _MANY_TOKENS = _Tiling(16, 64, 256, 4), _Tiling(128, 128, 128, 8)
_MANY_FROM = 256
"""Tokens in a step. Below this, an expert has few of them, and reading its weights takes longest."""


class StackedExperts(NamedTuple):
    stacks: Expert
    """Each tensor has one more dimension in front, for the held experts."""
    held: range
    gating: Gating


class TritonExperts:
    def pack_experts(
        self, experts: Iterable[Expert], held: range, gating: Gating
    ) -> StackedExperts:
        stacks: Expert | None = None
        for own, given in zip(range(len(held)), experts, strict=True):
            expert = given.packed(on_gpu)
            if stacks is None:
                stacks = Expert._make(_empty_stack(part, len(held)) for part in expert)
            stack: Packed
            for stack, part in zip(stacks, expert, strict=True):
                if stack is not None:
                    stack[own] = part
        assert stacks is not None
        return StackedExperts(stacks, held, gating)

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        tokens, (experts, width) = len(x), weight.shape
        logits = x.new_empty(tokens, experts, dtype=torch.float32)
        triton_experts.router_logits[cdiv(tokens, _ROUTER_TILE), cdiv(experts, _ROUTER_TILE)](
            x.contiguous(),
            weight,
            bias,
            logits,
            tokens,
            EXPERTS=experts,
            WIDTH=width,
            ROWS=_ROUTER_TILE,
            COLUMNS=_ROUTER_TILE,
            DEPTH=512 // x.itemsize,
        )
        return logits

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        shape, size = (len(logits), routing.chosen), routing.experts // routing.groups
        choices = Choices(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
        triton_experts.route[(len(logits),)](
            logits,
            selection_bias,
            *choices,
            float(routing.scale),
            CHOSEN=routing.chosen,
            GROUPS=routing.groups,
            GROUP_SIZE=size,
            CHOSEN_GROUPS=routing.chosen_groups,
            GROUP_LEADERS=routing.group_leaders,
            SIGMOID=routing.scoring is Scoring.SIGMOID,
            NORMALIZED=routing.normalized,
            GROUPS_TILE=next_power_of_2(routing.groups),
            SIZE_TILE=next_power_of_2(size),
            CHOSEN_TILE=next_power_of_2(routing.chosen),
            num_warps=1,
        )
        return choices

    def experts(self, x: Tensor, choices: Choices, weights: StackedExperts) -> Tensor:
        (stacks, held, gating), (tokens, chosen) = weights, choices.experts.shape
        pairs, (_, hidden, width) = tokens * chosen, stacks.down.shape
        order, counts = choices.experts.new_empty(pairs), choices.experts.new_empty(len(held))
        triton_experts.sort_pairs[(len(held),)](
            choices.experts, order, counts, pairs, FIRST=held.start, TILE=_ROW_TILE
        )
        tiling = _MANY_TOKENS if tokens >= _MANY_FROM else _FEW_TOKENS
        gate_up = _grouped_linear(
            x.contiguous(), stacks.gate_up, stacks.gate_up_bias, order, counts, chosen, tiling
        )
        inner = x.new_empty(pairs, width)
        triton_experts.expert_gating[pairs, cdiv(width, _ROW_TILE)](
            gate_up,
            choices.experts,
            choices.weights if gating.weighs_inputs else None,
            inner,
            float(gating.sharpness),
            float(gating.offset),
            float(gating.limit),
            FIRST=held.start,
            HELD=len(held),
            WIDTH=width,
            TILE=_ROW_TILE,
        )
        del gate_up
        out = x.new_empty(tokens, hidden)
        triton_experts.combine[tokens, cdiv(hidden, _ROW_TILE)](
            _grouped_linear(inner, stacks.down, stacks.down_bias, order, counts, 1, tiling),
            choices.experts,
            None if gating.weighs_inputs else choices.weights,
            out,
            FIRST=held.start,
            HELD=len(held),
            CHOSEN=chosen,
            WIDTH=hidden,
            TILE=_ROW_TILE,
        )
        return out


def _empty_stack(part: Tensor | GpuQuantized | None, count: int) -> Tensor | GpuQuantized | None:
    if isinstance(part, Tensor):
        return part.new_empty(count, *part.shape)
    return None if part is None else part.empty_stack(count)


def _grouped_linear(
    x: Tensor,
    weight: Tensor | GpuQuantized,
    bias: Tensor | None,
    order: Tensor,
    counts: Tensor,
    pairs_a_row: int,
    tiling: _Tiling,
) -> Tensor:
    pairs, (held, outputs, inputs) = len(order), weight.shape
    out = x.new_empty(pairs, outputs)
    # Each expert may end in a tile that is not full.
    row_tiles = min(pairs, pairs // tiling.rows + held)
    depth, quantization = tiling.depth_bytes // x.itemsize, PLAIN_ARGUMENTS
    if isinstance(weight, GpuQuantized):
        quantization, weight = weight.arguments(depth), weight.weight.codes
    triton_experts.grouped_linear[(row_tiles * cdiv(outputs, tiling.columns),)](
        x,
        weight,
        bias,
        out,
        order,
        counts,
        **quantization,
        HELD=held,
        OUTPUTS=outputs,
        INPUTS=inputs,
        PAIRS_A_ROW=pairs_a_row,
        HELD_TILE=next_power_of_2(held),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        DEPTH=depth,
        num_warps=tiling.warps,
        num_stages=3,
    )
    return out
