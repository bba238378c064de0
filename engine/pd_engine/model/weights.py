"""Loads one rank's share of the weights: sliced, fused and packed, a matrix at a time.

Queries, keys, values, gate and up are split by rows, and the two projections that follow them by
columns. So a layer needs two sums across ranks, and no other exchange.
"""

import logging
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from pd_engine.kernels.interface import Kernels, Packed
from pd_engine.model.checkpoint import TensorSource
from pd_engine.model.config import ModelConfig
from pd_engine.model.options import load_failed
from pd_engine.model.share import Share

log = logging.getLogger(__name__)

_EMBEDDING, _HEAD, _NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Packed
    qkv_bias: Tensor | None
    qk_norms: tuple[Tensor, Tensor] | None
    output: Packed
    output_bias: Tensor | None
    mlp_norm: Tensor
    gate_up: Packed
    down: Packed


@dataclass(frozen=True)
class Weights:
    """What belongs to another pipeline stage is None."""

    embedding: Tensor | None
    layers: list[Layer]
    norm: Tensor | None
    head: Packed | None


def load_weights(
    source: TensorSource, config: ModelConfig, share: Share, kernels: Kernels, device: torch.device
) -> Weights:
    loader = _Loader(source, config, share, kernels, device)
    # The largest matrices come first, while there is most room for the copy that packing makes.
    embedding = loader.vocab_rows(_EMBEDDING) if share.embeds else None
    norm = head = None
    if share.predicts:
        norm = loader.vector(_NORM, config.hidden_size)
        if _HEAD in source or not config.tied_head:
            head = kernels.pack(loader.vocab_rows(_HEAD))
        else:
            head = kernels.pack(loader.vocab_rows(_EMBEDDING) if embedding is None else embedding)

    layers, logged_at = [], time.monotonic()
    for number in share.layers:
        layers.append(loader.layer(f"model.layers.{number}"))
        if time.monotonic() - logged_at >= 2:
            logged_at = time.monotonic()
            log.info("Loaded %d of %d layers", len(layers), len(share.layers))
    return Weights(embedding, layers, norm, head)


def refuse_unused(names: Iterable[str], config: ModelConfig) -> None:
    """A tensor that nothing reads means that the model computes something we do not."""
    traits = config.traits
    parts = [
        r"(input|post_attention)_layernorm\.weight",
        r"self_attn\.[qkvo]_proj\.weight",
        r"mlp\.(gate|up|down)_proj\.weight",
        r"self_attn\.rotary_emb\.inv_freq",  # old checkpoints store what the config implies
        *[r"self_attn\.[qkv]_proj\.bias"] * traits.qkv_bias,
        *[r"self_attn\.o_proj\.bias"] * traits.output_bias,
        *[r"self_attn\.[qk]_norm\.weight"] * traits.qk_norm,
    ]
    in_layer = re.compile(rf"model\.layers\.(\d+)\.({'|'.join(parts)})")
    for name in names:
        match = in_layer.fullmatch(name)
        if name not in (_EMBEDDING, _HEAD, _NORM) and not (match and int(match[1]) < config.layers):
            raise load_failed(f"the checkpoint's {name} has no place in the model of config.json")


@dataclass(frozen=True)
class _Loader:
    source: TensorSource
    config: ModelConfig
    share: Share
    kernels: Kernels
    device: torch.device

    def layer(self, prefix: str) -> Layer:
        config, share, traits = self.config, self.share, self.config.traits
        attention, mlp, hidden = f"{prefix}.self_attn", f"{prefix}.mlp", config.hidden_size
        queries = (config.heads * config.head_size, self._features(share.heads))
        keys = (config.kv_heads * config.head_size, self._features(share.kv_heads))
        inner = (config.intermediate_size, share.intermediate)

        def qkv(kind: str, *columns: int) -> Tensor:
            parts = (("q", queries), ("k", keys), ("v", keys))
            return self._rows(
                [(f"{attention}.{p}_proj.{kind}", *rows) for p, rows in parts], *columns
            )

        qk_norms = output_bias = None
        if traits.qk_norm:
            qk_norms = (
                self.vector(f"{attention}.q_norm.weight", config.head_size),
                self.vector(f"{attention}.k_norm.weight", config.head_size),
            )
        if traits.output_bias and share.heads.start == 0:  # once in the sum across ranks
            output_bias = self.vector(f"{attention}.o_proj.bias", hidden)
        return Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv=self.kernels.pack(qkv("weight", hidden)),
            qkv_bias=qkv("bias") if traits.qkv_bias else None,
            qk_norms=qk_norms,
            output=self.kernels.pack(self._columns(f"{attention}.o_proj.weight", *queries)),
            output_bias=output_bias,
            mlp_norm=self.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=self.kernels.pack_gated(
                self._rows([(f"{mlp}.gate_proj.weight", *inner)], hidden),
                self._rows([(f"{mlp}.up_proj.weight", *inner)], hidden),
            ),
            down=self.kernels.pack(self._columns(f"{mlp}.down_proj.weight", *inner)),
        )

    def vocab_rows(self, name: str) -> Tensor:
        return self._rows(
            [(name, self.config.vocab_size, self.share.vocab)], self.config.hidden_size
        )

    def vector(self, name: str, size: int) -> Tensor:
        return self._rows([(name, size, range(size))])

    def _rows(self, parts: list[tuple[str, int, range]], *columns: int) -> Tensor:
        """Stacks some rows of several tensors. A part is a name, its total of rows, and ours."""
        heights = [len(rows) for _, _, rows in parts]
        out = self._empty(sum(heights), *columns)
        for (name, total, rows), piece in zip(parts, out.split(heights), strict=True):
            self.source.read(name, (total, *columns), (slice(rows.start, rows.stop),), piece)
        return out

    def _columns(self, name: str, total: int, columns: range) -> Tensor:
        out = self._empty(self.config.hidden_size, len(columns))
        index = (slice(None), slice(columns.start, columns.stop))
        self.source.read(name, (len(out), total), index, out)
        return out

    def _features(self, heads: range) -> range:
        return range(heads.start * self.config.head_size, heads.stop * self.config.head_size)

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, self.config.dtype), device=self.device)
