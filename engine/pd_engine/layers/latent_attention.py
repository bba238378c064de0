"""DeepSeek's multi-head latent attention (MLA), which caches one short vector for each token.

Every head's key and value are linear in that latent. So the keys' matrix is applied to the queries
and the values' matrix to the results, and no head's keys or values are ever computed. The tensor
ranks divide the heads, and each of them computes and holds the whole latent.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from pd_engine.checkpoint.options import Options
from pd_engine.kernels.attention_options import AttentionOptions
from pd_engine.layers.cache_scales import scale_names
from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.formats.plain import PLAIN
from pd_engine.layers.layer import Layer, StepContext, TokenKV
from pd_engine.layers.linear import Linear, RowParallelLinear
from pd_engine.layers.norm import PerHeadNorm, RMSNorm
from pd_engine.layers.partition import Partition
from pd_engine.layers.rope_scaling import yarn_sharpening
from pd_engine.layers.rotary import Rotary, rope_section

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.layers.loader import Loader

_NORM_EPS = 1e-6
"""The norms inside the layer do not follow `rms_norm_eps`, in DeepSeek's code or in `transformers`."""


@dataclass(frozen=True, kw_only=True)
class Latent:
    """The layer's options in `config.json`."""

    rank: int
    query_rank: int | None
    """If it is set, queries too are computed by way of a shorter vector."""
    still_size: int
    """The features of a head's query and key that do not rotate."""
    rope_size: int
    """Those that do. All heads share this part of the key, which is cached after the latent."""
    value_size: int
    scale: float
    interleaved: bool
    bias: bool

    @classmethod
    def read(cls, options: Options) -> Latent:
        still_size = options.positive("qk_nope_head_dim", int, 128)
        rope_size = options.positive("qk_rope_head_dim", int, 64)
        if rope_size % 2:
            raise options.refusal("qk_rope_head_dim", "is invalid: it must be even")
        options.only("num_key_value_heads", options.positive("num_attention_heads", int))
        rope, scale = rope_section(options), 1 / math.sqrt(still_size + rope_size)
        scaled = rope.fields.get("rope_type", rope.fields.get("type")) not in (None, "default")
        if scaled and (weight := rope.get("mscale_all_dim", float, 0.0)):
            scale *= yarn_sharpening(rope.positive("factor", float), weight) ** 2
        full_rank = options.fields.get("q_lora_rank", True) is None
        return cls(
            rank=options.positive("kv_lora_rank", int, 512),
            query_rank=None if full_rank else options.positive("q_lora_rank", int, 1536),
            still_size=still_size,
            rope_size=rope_size,
            value_size=options.positive("v_head_dim", int, 128),
            scale=scale,
            interleaved=options.get("rope_interleave", bool, True),
            bias=options.get("attention_bias", bool, False),
        )


class LatentAttention(Layer):
    def __init__(
        self, name: str, config: LayerConfig, partition: Partition, latent: Latent
    ) -> None:
        """`config.rope` must be for heads of `latent.rope_size`."""
        hidden, weight_format = config.hidden_size, config.weight_format
        heads, cached = partition.split_heads(config.heads, 1)[0], latent.rank + latent.rope_size

        def by_heads(matrix: str, size: int, inputs: int) -> Matrix:
            rows = range(heads.held.start * size, heads.held.stop * size)
            return Matrix.by_rows(f"{name}.{matrix}", heads.total * size, inputs, rows)

        def whole(matrix: str, outputs: int) -> Linear:
            rows = Matrix.by_rows(f"{name}.{matrix}", outputs, hidden, range(outputs))
            return Linear(weight_format, rows, bias=latent.bias)

        def for_norm(size: int) -> LayerConfig:
            return replace(config, hidden_size=size, head_size=size, norm_eps=_NORM_EPS)

        self.query_down = self.query_norm = None
        query = by_heads("q_proj", latent.still_size + latent.rope_size, hidden)
        if latent.query_rank:
            self.query_down = whole("q_a_proj", latent.query_rank)
            self.query_norm = RMSNorm(f"{name}.q_a_layernorm", for_norm(latent.query_rank))
            query = by_heads("q_b_proj", latent.still_size + latent.rope_size, latent.query_rank)
        self.query = Linear(weight_format, query)
        self.down = whole("kv_a_proj_with_mqa", cached)
        self.norm = PerHeadNorm(f"{name}.kv_a_layernorm", for_norm(latent.rank), heads)
        self.rotary = Rotary(replace(config.rope, interleaved=latent.interleaved))
        up = by_heads("kv_b_proj", latent.still_size + latent.value_size, latent.rank)
        self.up = _UpProjection(config, up, len(heads.held), latent.still_size)
        values = by_heads("o_proj", latent.value_size, hidden)
        output = Matrix.by_columns(values.name, hidden, values.outputs, values.rows)
        self.output = RowParallelLinear(weight_format, output, partition, bias=latent.bias)
        # Such scales were measured on keys and values. A latent is normalized, and needs none.
        self.optional_tensors = scale_names(name)
        self.stores = TokenKV(1, cached, parts=1)
        self._latent, self._heads = latent, len(heads.held)
        self._options = AttentionOptions(value_size=latent.rank)

    def __call__(self, step: StepContext, x: Tensor) -> Tensor:
        latent, kernels, tokens, heads = self._latent, step.kernels, x.shape[0], self._heads
        keys = self.down(step, x).unsqueeze(1)
        self.norm(step, keys.narrow(2, 0, latent.rank))
        self.rotary(step, keys.narrow(2, latent.rank, latent.rope_size))

        if self.query_down and self.query_norm:
            x = self.query_norm(kernels, self.query_down(step, x))
        queries = self.query(step, x).view(tokens, heads, latent.still_size + latent.rope_size)
        self.rotary(step, queries.narrow(2, latent.still_size, latent.rope_size))
        queries = kernels.linear_heads(queries, self.up.keys_transposed)

        cache = step.cache.select(2, self.cache_layer)
        kernels.store(keys, None, cache, step.batch.slots)
        latents = kernels.attend(queries, cache, step.batch, latent.scale, self._options)
        values = kernels.linear_heads(latents.view(tokens, heads, latent.rank), self.up.values)
        return self.output(step, values.view(tokens, heads * latent.value_size))


class _UpProjection(Layer):
    """Each head's two matrices, from a latent to its key and to its value.

    They are held unquantized, because one is used transposed, across the groups of a format.
    """

    def __init__(self, config: LayerConfig, matrix: Matrix, heads: int, key_size: int) -> None:
        self._format = PLAIN if config.weight_format.rounds else config.weight_format
        self._matrix = matrix
        self._heads, self._key_size = heads, key_size
        self.slices = self._format.slices(matrix, plain=True)

    def load(self, loader: Loader) -> None:
        weight = self._format.read_plain(loader, self._matrix).unflatten(0, (self._heads, -1))
        self.keys_transposed = loader.kernels.pack_heads(weight[:, : self._key_size].mT)
        self.values = loader.kernels.pack_heads(weight[:, self._key_size :])
