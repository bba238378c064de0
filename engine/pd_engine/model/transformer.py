"""The forward pass of one rank's share of a decoder, over one flat batch of tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch, Kernels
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
        self._fused = kernels.fuse(weights.layers, config.norm_eps) if alone else None

    def forward(self, inputs: Tensor, batch: Batch, cache: Tensor) -> Tensor:
        """Returns the hidden states after this stage's layers, and may overwrite `inputs`.

        The first stage takes token ids; every other takes what the stage before it returned.
        `cache` is `[blocks, kv heads, layers, 2, block size, head size]`.
        """
        residual = self._embed(inputs) if self.share.embeds else inputs
        return residual.add_((self._fused or self._layers)(residual, self._rope, cache, batch))

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's part of the vocabulary."""
        norm, head = self._weights.norm, self._weights.head
        assert norm is not None
        return self.kernels.linear(self.kernels.rms_norm(hidden, norm, self.config.norm_eps), head)

    def _layers(self, residual: Tensor, rope: Tensor, cache: Tensor, batch: Batch) -> Tensor:
        kernels, summed, eps = self.kernels, self._summed, self.config.norm_eps
        x = None
        for layer, kv in zip(self._weights.layers, cache.unbind(2), strict=True):
            if x is None:
                x = kernels.rms_norm(residual, layer.attention_norm, eps)
            else:
                x = kernels.add_rms_norm(x, residual, layer.attention_norm, eps)
            qkv = kernels.linear(x, layer.qkv, layer.qkv_bias)
            if layer.qk_norms:
                self._normalize_heads(qkv, layer.qk_norms)
            x = kernels.attention(qkv, rope, kv, batch)
            x = summed(kernels.linear(x, layer.output, layer.output_bias))
            x = kernels.add_rms_norm(x, residual, layer.mlp_norm, eps)
            x = summed(kernels.linear(kernels.gated_linear(x, layer.gate_up), layer.down))
        assert x is not None
        return x

    def _embed(self, tokens: Tensor) -> Tensor:
        embedding, vocab = self._weights.embedding, self.share.vocab
        assert embedding is not None
        if len(vocab) == self.config.vocab_size:
            return embedding.index_select(0, tokens)
        nearest = tokens.clamp(vocab.start, vocab.stop - 1)
        rows = embedding.index_select(0, nearest - vocab.start)
        return self._summed(rows.masked_fill_((nearest != tokens)[:, None], 0))

    def _normalize_heads(self, qkv: Tensor, norms: tuple[Tensor, Tensor]) -> None:
        size, start = self.config.head_size, 0
        for heads, weight in zip((self.share.heads, self.share.kv_heads), norms, strict=True):
            part = qkv[:, start : start + len(heads) * size]
            normalized = self.kernels.rms_norm(part.reshape(-1, size), weight, self.config.norm_eps)
            part.copy_(normalized.view(part.shape))
            start += len(heads) * size
