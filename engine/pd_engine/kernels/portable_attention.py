"""The paged cache and attention over it, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels.attention_options import (
    FP8_LARGEST,
    PLAIN,
    UNSCALED,
    AttentionOptions,
    CacheScales,
    Window,
)
from pd_engine.kernels.interface import FP8, Batch

GATHERED_TOKENS = 16384
"""Attention copies contexts out of the cache, each padded to the longest. It holds this many tokens
of them at a time, or one context."""
SCORES_AT_ONCE = 2**22
"""For each head. With a mask, torch may hold every score in memory, so a long chunk goes in parts."""


class TorchAttention:
    def pack_heads(self, weight: Tensor) -> Tensor:
        return weight.contiguous()

    def linear_heads(self, heads: Tensor, weight: Tensor) -> Tensor:
        inputs = weight.shape[2]
        products = torch.bmm(heads[..., :inputs].transpose(0, 1), weight.mT).transpose(0, 1)
        return torch.cat([products, heads[..., inputs:]], dim=2).contiguous()

    def rotate(
        self, heads: Tensor, rope: Tensor, positions: Tensor, interleaved: bool = False
    ) -> None:
        cos, sin = rope[positions][:, None].chunk(2, dim=-1)
        low, high = (heads[..., ::2], heads[..., 1::2]) if interleaved else heads.chunk(2, dim=-1)
        turned = low * cos - high * sin, high * cos + low * sin
        low.copy_(turned[0])
        high.copy_(turned[1])

    def store(
        self,
        keys: Tensor,
        values: Tensor | None,
        cache: Tensor,
        slots: Tensor,
        scales: CacheScales = UNSCALED,
    ) -> None:
        parts = [keys] if values is None else [keys, values]
        if cache.dtype == FP8:
            parts = [_as_fp8(part, scale) for part, scale in zip(parts, scales, strict=False)]
        cache = _indexable(cache)
        # Filtering out the padding would take a host sync, so it repeats a real token's write
        # instead. Where every token is padding, slot 0 is rewritten with what it holds.
        tokens = torch.arange(len(slots), device=slots.device)
        source = torch.where(slots >= 0, tokens, slots.argmax())
        slots, kv = slots[source], torch.stack([_indexable(part) for part in parts], dim=2)[source]
        kv = torch.where(slots[:, None, None, None] >= 0, kv, cache[0, :, :, 0])
        slots, block_size = slots.clamp(min=0), cache.shape[3]
        cache[slots // block_size, :, :, slots % block_size] = kv

    def attend(
        self,
        queries: Tensor,
        cache: Tensor,
        batch: Batch,
        scale: float,
        options: AttentionOptions = PLAIN,
    ) -> Tensor:
        # Decodes go apart, so that a long chunk does not pad each of them to its own length.
        decodes, sequences, window = batch.decodes, len(batch.lengths), options.window
        heads, size = queries.shape[1:]
        out = queries.new_empty(len(queries) + 1, heads, options.value_size or size)
        for start, end, width in (0, decodes, 1), (decodes, sequences, batch.max_query):
            longest = min(batch.max_length, batch.block_tables.shape[1] * cache.shape[3])
            longest = max(1, min(longest, window.size + width - 1) if window else longest)
            at_once = max(1, GATHERED_TOKENS // longest)
            for first in range(start, end, at_once):
                group = slice(first, min(first + at_once, end))
                tokens, ends = _padded(batch, group, width)
                positions = _first_seen(ends[:, :1], window)
                positions = positions + torch.arange(longest, device=cache.device)
                context = _gather(cache, batch, group, positions).to(queries.dtype)
                scores = positions.numel() * (1 if _suits_torch(options) else heads)
                rows = max(1, SCORES_AT_ONCE // scores)
                for some, end_of in zip(tokens.split(rows, 1), ends.split(rows, 1), strict=True):
                    out[some] = _attend(queries[some], context, positions, end_of, scale, options)
        return out[:-1].flatten(1)


def read_cache(cache: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """Returns `[*blocks.shape, kv heads, parts, head size]`."""
    return _indexable(cache)[blocks, :, :, offsets].view(cache.dtype)


def _indexable(x: Tensor) -> Tensor:
    """Torch has few operations for FP8, so it is moved as bytes."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _as_fp8(x: Tensor, scale: float) -> Tensor:
    return (x.float() * (1 / scale)).clamp_(-FP8_LARGEST, FP8_LARGEST).to(FP8)


def _padded(batch: Batch, group: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens, with the last repeated up to `width`, and where each one's view ends.

    A sequence with no token gets -1, so that its result goes to a spare row at the end. Padding
    sees one zeroed token, since a softmax over nothing is NaN.
    """
    starts, lasts = batch.query_starts[group, None], batch.query_starts[1:][group, None] - 1
    tokens = torch.minimum(starts + torch.arange(width, device=starts.device), lasts)
    ends = batch.lengths[group, None] - (lasts - tokens)
    return tokens.masked_fill(lasts < starts, -1), ends.clamp(min=1)


def _first_seen(ends: Tensor, window: Window | None) -> Tensor:
    if window is None:
        return torch.zeros_like(ends)
    if window.chunked:
        return (ends - 1) // window.size * window.size
    return (ends - window.size).clamp(min=0)


def _gather(cache: Tensor, batch: Batch, group: slice, positions: Tensor) -> Tensor:
    """Returns `[sequences, positions, kv heads, parts, head size]`, with zeros past each length."""
    foreign, block_size = positions >= batch.lengths[group, None], cache.shape[3]
    blocks = batch.block_tables[group].gather(1, positions.masked_fill(foreign, 0) // block_size)
    context = read_cache(cache, blocks.masked_fill(foreign, 0), positions % block_size)
    _indexable(context).masked_fill_(foreign[..., None, None, None], 0)
    return context


def _suits_torch(options: AttentionOptions) -> bool:
    """Torch's attention has no cap and no sinks, and it would copy a latent for each head."""
    return not options.soft_cap and options.sinks is None and not options.value_size


def _attend(
    queries: Tensor,
    context: Tensor,
    positions: Tensor,
    ends: Tensor,
    scale: float,
    options: AttentionOptions,
) -> Tensor:
    """Query `[i, j]` sees those of `positions[i]` that are in its window and below `ends[i, j]`."""
    parts, at = context.transpose(1, 2).unbind(3), positions[:, None, None]
    keys, values = parts[0], parts[-1][..., : options.value_size]
    mask = at < ends[:, None, :, None]
    if options.window:
        mask &= at >= _first_seen(ends, options.window)[:, None, :, None]
    if options.query_scales is not None:
        queries = (queries * options.query_scales[ends - 1][..., None, None]).to(queries.dtype)
    queries, scale = queries.transpose(1, 2), scale * options.cache_scales.key
    if _suits_torch(options):
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask, scale=scale, enable_gqa=True
        )
    else:
        out = _written_out(queries.float() * scale, keys.float(), values.float(), mask, options)
    return (out * options.cache_scales.value).to(queries.dtype).transpose(1, 2)


def _written_out(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, options: AttentionOptions
) -> Tensor:
    """The heads that share a KV head are multiplied by it as one matrix."""
    sequences, heads, rows, size = queries.shape
    grouped = sequences, keys.shape[1], heads // keys.shape[1] * rows
    scores = (queries.reshape(*grouped, size) @ keys.mT).view(sequences, heads, rows, -1)
    if options.soft_cap:
        scores = (scores / options.soft_cap).tanh_() * options.soft_cap
    weights = scores.masked_fill_(~mask, -torch.inf).softmax(-1)
    if options.sinks is not None:
        weights *= (scores.logsumexp(-1, keepdim=True) - options.sinks[:, None, None]).sigmoid()
    return (weights.view(*grouped, -1) @ values).view(sequences, heads, rows, -1)
