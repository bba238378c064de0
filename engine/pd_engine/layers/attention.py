"""Causal self-attention with grouped KV heads. The tensor ranks divide the heads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pd_engine.kernels.attention_options import AttentionOptions, Window
from pd_engine.layers.cache_scales import read_cache_scales, scale_names
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.layer import Layer, StepContext, TokenKV
from pd_engine.layers.linear import Linear, RowParallelLinear
from pd_engine.layers.norm import AllHeadsNorm, PerHeadNorm, WeightlessNorm
from pd_engine.layers.partition import Heads, Partition
from pd_engine.layers.rotary import Rotary
from pd_engine.layers.tensor_slice import TensorSlice

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.layers.loader import Loader


@dataclass(frozen=True)
class Temperature:
    """Sharpens the attention of later tokens, a little more after every `period` positions."""

    period: float
    growth: float

    def table(self, positions: int) -> Tensor:
        import torch

        periods = torch.arange(1, positions + 1, dtype=torch.float32) / self.period
        return periods.floor().log1p() * self.growth + 1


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
        normalizes_rotated: bool = False,
        window: Window | None = None,
        sinks: bool = False,
        temperature: Temperature | None = None,
        fused: bool = False,
    ) -> None:
        """`qk_norm` normalizes queries and keys before they are rotated.

        `normalizes_rotated` does so afterwards, with no weight. With `sinks`, each head has a learned
        score that takes weight from all the tokens. With `fused`, the checkpoint has one `qkv_proj`.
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
        self.qkv = Linear(config.weight_format, q, k, v, bias=qkv_bias)
        self.query_norm = qk_norm(f"{name}.q_norm", config, heads) if qk_norm else None
        self.key_norm = qk_norm(f"{name}.k_norm", config, kv_heads) if qk_norm else None
        self.rotary = Rotary(config.rope) if rotates else None
        self.rotated_norm = WeightlessNorm(config) if normalizes_rotated else None
        self.output = RowParallelLinear(config.weight_format, o, partition, bias=output_bias)
        self.stores = TokenKV(len(kv_heads.held), size)
        self._heads, self._kv_heads, self._head_size = len(heads.held), len(kv_heads.held), size
        self._scale = config.attention_scale or 1 / math.sqrt(size)
        self.slices = [TensorSlice(f"{name}.sinks", (heads.total,), (heads.held,))] if sinks else []
        self._options = AttentionOptions(window=window, soft_cap=config.attention_soft_cap)
        self.optional_tensors = scale_names(name)
        self._name, self._temperature, self._fp8_cache = name, temperature, config.fp8_cache
        self.variant = window, temperature

    def load(self, loader: Loader) -> None:
        super().load(loader)
        if self._fp8_cache:
            self._options = replace(
                self._options, cache_scales=read_cache_scales(loader, self._name)
            )
        if self.slices:
            self._options = replace(self._options, sinks=loader.read(*self.slices).float())
        if temperature := self._temperature:
            if temperature not in loader.tables:
                loader.tables[temperature] = temperature.table(loader.positions).to(loader.device)
            self._options = replace(self._options, query_scales=loader.tables[temperature])

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        heads, kv_heads = self._heads, self._kv_heads
        qkv = self.qkv(step, x).view(x.shape[0], heads + 2 * kv_heads, self._head_size)
        queries, keys, values = qkv.split_with_sizes((heads, kv_heads, kv_heads), 1)
        if self.query_norm and self.key_norm:
            self.query_norm(step, queries)
            self.key_norm(step, keys)
        # Queries and keys lie side by side, so one call takes both.
        both = qkv.narrow(1, 0, heads + kv_heads)
        if self.rotary:
            self.rotary(step, both)
        if self.rotated_norm:
            self.rotated_norm(step, both)

        cache, options = step.cache.select(2, self.cache_layer), self._options
        step.kernels.store(keys, values, cache, step.batch.slots, options.cache_scales)
        attended = step.kernels.attend(queries, cache, step.batch, self._scale, options)
        return self.output(step, attended)
