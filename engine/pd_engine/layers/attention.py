"""Causal self-attention with grouped KV heads. The tensor ranks divide the heads."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.layer import Layer, StepContext, TokenKV
from pd_engine.layers.linear import Linear, RowParallelLinear
from pd_engine.layers.norm import AllHeadsNorm, PerHeadNorm
from pd_engine.layers.partition import Heads, Partition
from pd_engine.layers.rotary import Rope, Rotary

if TYPE_CHECKING:
    from torch import Tensor


class Attention(Layer):
    def __init__(
        self,
        name: str,
        config: LayerConfig,
        partition: Partition,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: type[PerHeadNorm | AllHeadsNorm] | None = None,
        rotates: bool = True,
        fused: bool = False,
    ) -> None:
        """`qk_norm` normalizes queries and keys before they are rotated.

        With `fused`, the checkpoint has one `qkv_proj`.
        """
        hidden, size = config.hidden_size, config.head_size
        heads, kv_heads = partition.split_heads(config.heads, config.kv_heads)

        def projection(letter: str, heads: Heads) -> Matrix:
            rows = range(heads.held.start * size, heads.held.stop * size)
            return Matrix.by_rows(f"{name}.{letter}_proj", heads.total * size, hidden, rows)

        q, k, v = projection("q", heads), projection("k", kv_heads), projection("v", kv_heads)
        o = Matrix.by_columns(f"{name}.o_proj", hidden, q.outputs, q.rows)
        if fused:
            q, k, v = Matrix.stacked(f"{name}.qkv_proj", q, k, v)
        rotated = *_in_rotary_order(q, config.rope), *_in_rotary_order(k, config.rope)
        self.qkv = Linear(config.weight_format, *rotated, v, bias=qkv_bias)
        self.query_norm = qk_norm(f"{name}.q_norm", config, heads) if qk_norm else None
        self.key_norm = qk_norm(f"{name}.k_norm", config, kv_heads) if qk_norm else None
        self.rotary = Rotary(config.rope) if rotates else None
        self.output = RowParallelLinear(config.weight_format, o, partition, bias=output_bias)
        self.stores = TokenKV(len(kv_heads.held), size)
        self._heads, self._kv_heads, self._head_size = len(heads.held), len(kv_heads.held), size
        self._scale = config.attention_scale or 1 / math.sqrt(size)

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        heads, kv_heads = self._heads, self._kv_heads
        qkv = self.qkv(step, x).view(x.shape[0], heads + 2 * kv_heads, self._head_size)
        queries, keys, values = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
        if self.query_norm and self.key_norm:
            self.query_norm(step, queries)
            self.key_norm(step, keys)
        if self.rotary:
            # Queries and keys lie side by side, so one call rotates both.
            self.rotary(step, qkv.narrow(1, 0, heads + kv_heads))

        cache = step.cache.select(2, self.cache_layer)
        step.kernels.store(keys, values, cache, step.batch.slots)
        return self.output(step, step.kernels.attend(queries, cache, step.batch, self._scale))


def _in_rotary_order(matrix: Matrix, rope: Rope) -> list[Matrix]:
    if rope.rotated == rope.head_size:
        return [matrix]
    return [
        replace(matrix, rows=range(head + features.start, head + features.stop))
        for head in matrix.rows[:: rope.head_size]
        for features in rope.feature_order
    ]
