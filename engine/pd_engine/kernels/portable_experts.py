"""Mixtures of experts in plain torch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pd_engine.kernels.expert_options import Gating, Routing, Scoring
from pd_engine.kernels.interface import Choices, Expert, Packed


class ExpertList(NamedTuple):
    experts: Sequence[Expert]
    held: range
    gating: Gating


def route(logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
    scores = logits.softmax(1) if routing.scoring is Scoring.SOFTMAX else logits.sigmoid()
    ranks = logits if selection_bias is None else scores + selection_bias
    if routing.chosen_groups < routing.groups:
        groups = ranks.unflatten(1, (routing.groups, -1))
        left_out = _best_first(groups.topk(routing.group_leaders).values.sum(2))
        left_out = left_out[:, routing.chosen_groups :, None].expand(-1, -1, groups.shape[2])
        ranks = groups.scatter(1, left_out, -torch.inf).flatten(1)
    experts = _best_first(ranks)[:, : routing.chosen]
    weights = scores.gather(1, experts)
    if routing.normalized:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Choices(experts.int().contiguous(), weights * routing.scale)


def mix(
    x: Tensor,
    choices: Choices,
    weights: ExpertList,
    linear: Callable[[Tensor, Packed, Tensor | None], Tensor],
) -> Tensor:
    """Unlike the other kernels, this waits for the device, to learn which experts were chosen."""
    gating, out = weights.gating, torch.zeros_like(x, dtype=torch.float32)
    numbers, pairs = choices.experts.flatten().sort(stable=True)
    numbers, counts = numbers.unique_consecutive(return_counts=True)
    for number, own in zip(numbers.tolist(), pairs.split(counts.tolist()), strict=True):
        if number not in weights.held:
            continue
        expert = weights.experts[number - weights.held.start]
        tokens, weight = own // choices.experts.shape[1], choices.weights.flatten()[own, None]
        both = linear(x[tokens], expert.gate_up, expert.gate_up_bias).float()
        gate, up = (both * weight if gating.weighs_inputs else both).chunk(2, dim=1)
        gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
        inner = gate * (gating.sharpness * gate).sigmoid() * (up + gating.offset)
        result = linear(inner.to(x.dtype), expert.down, expert.down_bias).float()
        out.index_add_(0, tokens, result if gating.weighs_inputs else result * weight)
    return out.to(x.dtype)


def _best_first(ranks: Tensor) -> Tensor:
    return ranks.argsort(dim=1, descending=True, stable=True)
