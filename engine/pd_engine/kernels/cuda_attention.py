"""Attention on a GPU: our paged kernel, and torch's fused one for the whole prompts where it wins."""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from triton import cdiv, next_power_of_2

from pd_engine.kernels import triton_attention
from pd_engine.kernels.attention_options import PLAIN, AttentionOptions
from pd_engine.kernels.interface import FP8, Batch, Prompt
from pd_engine.kernels.portable_attention import read_cache

PROMPT_PADDING = 1024
"""cuDNN takes long to plan each new shape, so a prompt is padded to a multiple of this."""
SEQUENCES_A_LAUNCH = 512
_SHORTEST_SPLIT = 128
_SMALLEST_DOT = 16
_FUSED_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    pieces_per_multiprocessor: int


@dataclass(frozen=True)
class GpuAttention:
    """For one shape of model on one kind of GPU. `attention_tuning.py` chooses the fields."""

    multiprocessors: int
    decode: Tiling
    prefill: Tiling
    fused_from: dict[int, int] = field(default_factory=dict)
    """For each padded length of a prompt, the length from which torch's kernel is the faster."""

    def __call__(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        fused = [
            prompt
            for prompt in batch.prompts
            if prompt.tokens >= self.fused_from.get(padded_length(prompt.tokens), math.inf)
            and _can_be_fused(prompt, options)
        ]
        if sum(prompt.tokens for prompt in fused) == len(queries):
            out = queries.new_empty(queries.shape)
        else:
            out = self._paged(queries, cache, _without(batch, fused), scale, options)
        for prompt in fused:
            rows = slice(prompt.start, prompt.start + prompt.tokens)
            out[rows] = attend_fused(queries, cache, batch.slots, prompt, scale, options)
        return out.flatten(1)

    def _paged(
        self, queries: Tensor, cache: Tensor, batch: Batch, scale: float, options: AttentionOptions
    ) -> Tensor:
        tokens, heads, head_size = queries.shape
        kv_heads, block_size = cache.shape[1], cache.shape[3]
        value_size, window = options.value_size or head_size, options.window
        group, features = heads // kv_heads, _dot_size(value_size)
        kinds = [(True, self.decode), (False, self.prefill)][: 1 + (batch.max_query > 1)]
        launches = [
            (first, decodes, tiling, self._target(tiling, kv_heads))
            for first in range(0, len(batch.lengths), SEQUENCES_A_LAUNCH)
            for decodes, tiling in kinds
        ]
        part_counts = [2 * target * kv_heads * tiling.rows for _, _, tiling, target in launches]
        out = queries.new_empty(tokens, heads, value_size)
        parts = queries.new_empty(sum(part_counts), value_size, dtype=torch.float32)
        log_totals = parts.new_empty(len(parts))
        part_ranges = queries.new_empty(tokens * heads, 2, dtype=torch.int32)
        for number, (first, decodes, tiling, target) in enumerate(launches):
            sequences = min(SEQUENCES_A_LAUNCH, len(batch.lengths) - first)
            if decodes:
                tiles = sequences * cdiv(group, tiling.rows)
            else:  # Each sequence may end in a tile that it does not fill.
                tiles = tokens * group // tiling.rows + min(sequences, tokens // 2)
            triton_attention.attend[((tiles + target) * kv_heads,)](
                queries,
                cache.view(torch.uint8) if cache.dtype == FP8 else cache,
                options.sinks,
                options.query_scales,
                batch.block_tables[first:],
                batch.lengths[first:],
                batch.query_starts[first:],
                out,
                parts,
                log_totals,
                part_ranges,
                sequences,
                sum(part_counts[:number]),
                target,
                batch.block_tables.stride(0),
                window.size if window else 0,
                scale * options.cache_scales.key,
                options.cache_scales.value,
                queries.stride(0),
                *cache.stride()[:3],
                DECODES=decodes,
                SEQUENCES=SEQUENCES_A_LAUNCH,
                SHORTEST_SPLIT=_SHORTEST_SPLIT,
                GROUP=group,
                KV_HEADS=kv_heads,
                WINDOW=None if window is None else "chunked" if window.chunked else "sliding",
                SOFT_CAP=options.soft_cap,
                LATENT=bool(options.value_size),
                HEAD_SIZE=head_size,
                VALUE_SIZE=value_size,
                BLOCK_SIZE=block_size,
                ROWS=tiling.rows,
                KEYS=tiling.keys,
                FEATURES=features,
                MORE_FEATURES=_dot_size(head_size - features) if head_size > features else 0,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
        triton_attention.merge[(tokens * heads,)](
            parts,
            log_totals,
            part_ranges,
            out,
            HEAD_SIZE=value_size,
            PARTS=16,
            FEATURES=features,
            num_warps=1,
        )
        return out

    def _target(self, tiling: Tiling, kv_heads: int) -> int:
        """The pieces of work to aim at for each KV head."""
        return -(-tiling.pieces_per_multiprocessor * self.multiprocessors // kv_heads)


def _dot_size(features: int) -> int:
    size: int = next_power_of_2(features)
    return max(_SMALLEST_DOT, size)


def _can_be_fused(prompt: Prompt, options: AttentionOptions) -> bool:
    if options.window and options.window.size < prompt.tokens:
        return False
    tensors = options.sinks, options.query_scales
    return not (options.soft_cap or options.value_size) and all(each is None for each in tensors)


def _without(batch: Batch, prompts: list[Prompt]) -> Batch:
    """The paged kernel takes a sequence of length 0 for padding, and reads no context for it."""
    if prompts:
        batch = replace(batch, lengths=batch.lengths.clone())
    for prompt in prompts:
        batch.lengths[prompt.sequence].zero_()
    return batch


def padded_length(tokens: int) -> int:
    return tokens + -tokens % PROMPT_PADDING


def attend_fused(
    queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    prompt: Prompt,
    scale: float,
    options: AttentionOptions = PLAIN,
) -> Tensor:
    """Returns `[tokens, heads, head size]`. The padding repeats the last token, which none can see."""
    padded = torch.arange(padded_length(prompt.tokens), device=queries.device)
    tokens = padded.clamp_(max=prompt.tokens - 1).add_(prompt.start)
    slots, block_size = slots.index_select(0, tokens), cache.shape[3]
    context = read_cache(cache, slots // block_size, slots % block_size)
    keys, values = context.to(queries.dtype).unbind(2)
    scale, value_scale = scale * options.cache_scales.key, options.cache_scales.value
    q, k, v = (x.transpose(0, 1)[None] for x in (queries.index_select(0, tokens), keys, values))
    with sdpa_kernel(_FUSED_BACKENDS, set_priority=True):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    out = out[0, :, : prompt.tokens].transpose(0, 1)
    return out if value_scale == 1 else out * value_scale
