"""The kernels in plain torch: they run anywhere, and the tuned ones are tested against them."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from pd_engine.kernels import portable_experts
from pd_engine.kernels.expert_options import Gating, Routing
from pd_engine.kernels.interface import Batch, Choices, Expert, KVShape, Layers
from pd_engine.kernels.portable_experts import ExpertList
from pd_engine.kernels.portable_sampling import TorchSampling
from pd_engine.kernels.quantized import Quantized, Weight, concatenated, dequantized

GATHERED_TOKENS = 16384
"""Attention copies contexts out of the cache, each padded to the longest. It holds this many tokens
of them at a time, or one context."""
SCORES_AT_ONCE = 2**22
"""For each head. With a mask, torch may hold every score in memory, so a long chunk goes in parts."""


class TorchKernels(TorchSampling):
    """Only `experts` reads a tensor's value on the host, which no CUDA graph could hold."""

    name = "torch"

    def pack(self, weight: Weight) -> Weight:
        if isinstance(weight, Quantized):
            return weight.compact()
        if not _suits_onednn(weight):
            return weight.contiguous()
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())
        return packed

    def pack_gated(self, gate: Weight, up: Weight) -> Weight:
        return self.pack(concatenated([gate, up]))

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, Quantized):
            return F.linear(x, dequantized(weight, x.dtype), bias)
        if not weight.is_mkldnn:
            return F.linear(x, weight, bias)
        if len(x) == 0:
            return x.new_empty(0, len(weight))
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return out

    def gated_linear(self, x: Tensor, weight: Weight) -> Tensor:
        gate, up = self.linear(x, weight).chunk(2, dim=-1)
        return F.silu(gate) * up

    def add(self, x: Tensor, residual: Tensor) -> None:
        residual.add_(x)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return F.rms_norm(x.float(), weight.shape, eps=eps).to(x.dtype) * weight

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.rms_norm(residual.add_(x), weight, eps)

    def rms_norm_heads(self, heads: Tensor, weight: Tensor, eps: float) -> None:
        heads.copy_(self.rms_norm(heads, weight, eps))

    def rotate(self, heads: Tensor, rope: Tensor, positions: Tensor) -> None:
        cos, sin = rope[positions][:, None].chunk(2, dim=-1)
        low, high = heads.chunk(2, dim=-1)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))

    def store(self, keys: Tensor, values: Tensor, cache: Tensor, slots: Tensor) -> None:
        # Filtering out the padding would take a host sync, so it repeats a real token's write
        # instead. Where every token is padding, slot 0 is rewritten with what it holds.
        tokens = torch.arange(len(slots), device=slots.device)
        source = torch.where(slots >= 0, tokens, slots.argmax())
        slots, kv = slots[source], torch.stack([keys, values], dim=2)[source]
        kv = torch.where(slots[:, None, None, None] >= 0, kv, cache[0, :, :, 0])
        slots, block_size = slots.clamp(min=0), cache.shape[3]
        cache[slots // block_size, :, :, slots % block_size] = kv

    def attend(self, queries: Tensor, cache: Tensor, batch: Batch, scale: float) -> Tensor:
        # Decodes go apart, so that a long chunk does not pad each of them to its own length.
        decodes, sequences = batch.decodes, len(batch.lengths)
        out = queries.new_empty(len(queries) + 1, *queries.shape[1:])
        at_once = max(1, GATHERED_TOKENS // max(1, batch.max_length))
        for start, end, width in (0, decodes, 1), (decodes, sequences, batch.max_query):
            for first in range(start, end, at_once):
                group = slice(first, min(first + at_once, end))
                context = _gather(cache, batch, group)
                rows = max(1, SCORES_AT_ONCE // context.shape[:2].numel())
                parts = (each.split(rows, dim=1) for each in _padded(batch, group, width))
                for tokens, visible in zip(*parts, strict=True):
                    out[tokens] = _attend(queries[tokens], context, visible, scale)
        return out[:-1].flatten(1)

    def router_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float())

    def route(self, logits: Tensor, routing: Routing, selection_bias: Tensor | None) -> Choices:
        return portable_experts.route(logits, routing, selection_bias)

    def pack_experts(self, experts: Iterable[Expert], held: range, gating: Gating) -> ExpertList:
        return ExpertList([expert.packed(self.pack) for expert in experts], held, gating)

    def experts(self, x: Tensor, choices: Choices, weights: ExpertList) -> Tensor:
        return portable_experts.mix(x, choices, weights, self.linear)

    def record(self, layers: Layers, hidden_size: int, kv_shape: KVShape) -> None:
        return None


def _suits_onednn(weight: Tensor) -> bool:
    if not (weight.is_cpu and weight.numel() and torch.backends.mkldnn.is_available()):
        return False
    if weight.dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return weight.dtype == torch.float32


def _padded(batch: Batch, group: slice, width: int) -> tuple[Tensor, Tensor]:
    """Each sequence's tokens, with the last repeated up to `width`, and how much each one sees.

    A sequence with no token gets -1, so that its result goes to a spare row at the end.
    """
    starts, lasts = batch.query_starts[group, None], batch.query_starts[1:][group, None] - 1
    tokens = torch.minimum(starts + torch.arange(width, device=starts.device), lasts)
    return tokens.masked_fill(lasts < starts, -1), batch.lengths[group, None] - (lasts - tokens)


def _gather(cache: Tensor, batch: Batch, group: slice) -> Tensor:
    """Returns `[sequences, max_length, kv heads, 2, head size]`, with zeros past each length."""
    tables, lengths, block_size = batch.block_tables[group], batch.lengths[group], cache.shape[3]
    positions = torch.arange(
        max(1, min(batch.max_length, tables.shape[1] * block_size)), device=cache.device
    )
    foreign = positions >= lengths[:, None]
    blocks = tables[:, positions // block_size].masked_fill(foreign, 0)
    return cache[blocks, :, :, positions % block_size].masked_fill_(
        foreign[..., None, None, None], 0
    )


def _attend(queries: Tensor, context: Tensor, visible: Tensor, scale: float) -> Tensor:
    """Query `[i, j]` sees the first `visible[i, j]` tokens of `context[i]`."""
    keys, values = context.transpose(1, 2).unbind(3)
    # Padding sees one zeroed token, since a softmax over nothing is NaN.
    mask = torch.arange(keys.shape[2], device=keys.device) < visible.clamp(min=1)[:, None, :, None]
    out = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    return out.transpose(1, 2)
