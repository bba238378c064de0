"""The forward pass of one rank's share of a decoder, over one flat batch of tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch, Kernels, KVShape
from pd_engine.model.config import ModelConfig
from pd_engine.model.rope import rope_table
from pd_engine.model.share import Share
from pd_engine.model.weights import Weights

_SPARE_POSITIONS = 16
"""A step that was planned ahead may run past the end of a sequence that fills the context."""


class Transformer:
    def __init__(
        self,
        config: ModelConfig,
        share: Share,
        weights: Weights,
        kernels: Kernels,
        device: torch.device,
        summed: Callable[[Tensor], Tensor],
    ) -> None:
        """`summed` adds a tensor up across the ranks of this pipeline stage."""
        self.config = config
        self.share = share
        self.kernels = kernels
        self.device = device
        self.dtype: torch.dtype = getattr(torch, config.dtype)
        self.positions = config.context_tokens + _SPARE_POSITIONS
        self._weights = weights
        self._summed = summed
        self._rope = rope_table(config, self.positions).to(device)
        # A sum across ranks comes in the middle of a layer.
        alone = len(share.heads) == config.heads
        kv = KVShape(len(share.kv_heads), len(share.layers), config.head_size)
        self._replay = kernels.record(self._layers, config.hidden_size, kv) if alone else None

    def forward(self, inputs: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Returns the hidden states after this stage's layers, and may overwrite `inputs`.

        The first stage takes token ids; every other takes what the stage before it returned.
        `cache` is `[blocks, kv heads, layers, 2, block size, head size]`.
        """
        residual = self._embed(inputs) if self.share.embeds else inputs
        if self._replay:
            self._replay(residual, batch, cache)
        else:
            self._layers(self.kernels, residual, batch, cache)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's part of the vocabulary."""
        norm, head = self._weights.norm, self._weights.head
        assert norm is not None
        return self.kernels.linear(self.kernels.rms_norm(hidden, norm, self.config.norm_eps), head)

    def _layers(self, kernels: Kernels, residual: Tensor, batch: Batch, cache: Tensor) -> None:
        summed, eps = self._summed, self.config.norm_eps
        x = None
        for layer, kv in zip(self._weights.layers, cache.unbind(2), strict=True):
            if x is None:
                x = kernels.rms_norm(residual, layer.attention_norm, eps)
            else:
                x = kernels.add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = kernels.linear(x, layer.qkv, layer.qkv_bias)
            size, kv_heads = self.config.head_size, len(self.share.kv_heads)
            heads = qkv.unflatten(1, (-1, size))
            queries, keys, values = heads.split([len(self.share.heads), kv_heads, kv_heads], 1)
            if layer.qk_norms:
                kernels.rms_norm_heads(queries, layer.qk_norms[0], eps)
                kernels.rms_norm_heads(keys, layer.qk_norms[1], eps)
            kernels.rotate(heads[:, :-kv_heads], self._rope, batch.positions)
            kernels.store(keys, values, kv, batch.slots)
            x = kernels.attend(queries, kv, batch, 1 / math.sqrt(size))
            x = summed(kernels.linear(x, layer.output, layer.output_bias))
            x = kernels.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = summed(kernels.linear(kernels.gated_linear(x, layer.gate_up), layer.down))
        assert x is not None
        kernels.add(x, residual)

    def _embed(self, tokens: Tensor) -> Tensor:
        embedding, vocab = self._weights.embedding, self.share.vocab
        assert embedding is not None
        if len(vocab) == self.config.vocab_size:
            return embedding.index_select(0, tokens)
        nearest = tokens.clamp(vocab.start, vocab.stop - 1)
        rows = embedding.index_select(0, nearest - vocab.start)
        return self._summed(rows.masked_fill_((nearest != tokens)[:, None], 0))
