"""Changes a batch's logits in place: penalties and bias, then `min_tokens`, then grammars."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pd_engine.kernels.streams import upload
from pd_engine.rank.sampling.state import SamplingState, TokenValues

_LAST_RESORT = -1e30
"""Finite, so that a stop token still ends a complete grammar that `min_tokens` would prolong."""


def adjust(logits: Tensor, states: Mapping[int, SamplingState]) -> None:
    """`states` is by row. The rows that it leaves out stay as they are."""
    flat, vocab_size = logits.view(-1), logits.shape[1]
    if repeats := _flattened({row: state.repeats for row, state in states.items()}, logits):
        places, penalties = repeats
        seen = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(seen > 0, seen / penalties, seen * penalties))
    if offsets := _flattened({row: state.offsets for row, state in states.items()}, logits):
        flat.index_add_(0, *offsets)

    too_early = [
        row * vocab_size + token
        for row, state in states.items()
        if state.generated < state.sampling.min_tokens
        for token in state.sampling.stop_tokens
    ]
    if too_early:
        flat.index_fill_(0, upload(np.array(too_early), logits.device), _LAST_RESORT)

    masks = {row: mask for row, state in states.items() if (mask := state.allowed())}
    if masks:
        _forbid(logits, masks)


def _flattened(rows: Mapping[int, TokenValues], logits: Tensor) -> tuple[Tensor, Tensor] | None:
    """Where each value belongs in the flattened logits, and the values."""
    used = [(row * logits.shape[1], values) for row, values in rows.items() if values.tokens]
    if not used:
        return None
    places = np.concatenate([np.array(values.tokens) + start for start, values in used])
    numbers = np.concatenate([np.array(values.values) for _, values in used])
    return upload(places, logits.device), upload(numbers, logits.device)


def _forbid(logits: Tensor, masks: dict[int, bytes]) -> None:
    device = logits.device
    packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
    rows = upload(np.array(list(masks)), device)
    bits = upload(packed, device)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=device)
    forbidden = (bits & 1).flatten(1)[:, : logits.shape[1]] == 0
    logits.index_copy_(0, rows, logits.index_select(0, rows).masked_fill_(forbidden, -torch.inf))
