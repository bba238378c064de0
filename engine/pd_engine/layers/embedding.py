"""The two ends of a model: tokens in and logits out. The tensor ranks divide the vocabulary."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pd_engine.layers.config import LayerConfig
from pd_engine.layers.formats.interface import Matrix
from pd_engine.layers.formats.plain import PLAIN
from pd_engine.layers.layer import Layer, StepContext
from pd_engine.layers.partition import Partition

if TYPE_CHECKING:
    from torch import Tensor

    from pd_engine.kernels.interface import Kernels
    from pd_engine.layers.loader import Loader


class Embedding(Layer):
    def __init__(self, name: str, config: LayerConfig, partition: Partition) -> None:
        self._matrix = _vocabulary_rows(name, config, partition)
        # No checkpoint's format quantizes it, but `model.quantize` does.
        self._format = config.weight_format if config.weight_format.rounds else PLAIN
        self.slices = self._format.slices(self._matrix)
        self._vocab = partition.split(config.vocab_size)
        self._sharded, self._scale = partition.tensor_size > 1, config.embedding_scale

    def load(self, loader: Loader) -> None:
        self.weight = loader.kernels.pack_vocabulary(self._format.read(loader, self._matrix))
        self._dtype = loader.dtype

    def __call__(self, step: StepContext, tokens: Tensor) -> Tensor:
        rows = self._look_up(step, tokens)
        return rows if self._scale == 1 else rows.mul_(self._scale)

    def _look_up(self, step: StepContext, tokens: Tensor) -> Tensor:
        if not self._sharded:
            return step.kernels.look_up(tokens, self.weight, self._dtype)
        # One rank has each token's row, and the others add zeros to it.
        nearest = tokens.clamp(self._vocab.start, self._vocab.stop - 1)
        rows = step.kernels.look_up(nearest - self._vocab.start, self.weight, self._dtype)
        return step.all_reduce(rows.masked_fill_((nearest != tokens)[:, None], 0))


class OutputHead(Layer):
    def __init__(
        self,
        name: str,
        config: LayerConfig,
        partition: Partition,
        embedding: Embedding,
    ) -> None:
        """A tied head shares the weight of `embedding`, or reads it if another stage has that."""
        self._own, self._format = _vocabulary_rows(name, config, partition), config.weight_format
        self._tied = embedding if config.tied_head else None
        self._shares = partition.embeds
        self._divisor, self._cap = config.logits_divisor, config.logits_soft_cap
        if not self._tied:
            self.slices = self._format.slices(self._own)
        else:
            self.optional_tensors = [piece.name for piece in self._format.slices(self._own)]
            self.slices = [] if self._shares else embedding.slices

    def load(self, loader: Loader) -> None:
        if not self._tied or self.optional_tensors[0] in loader.source:
            self._weight = loader.kernels.pack_vocabulary(self._format.read(loader, self._own))
            return
        if not self._shares:
            self._tied.load(loader)
        self._weight = self._tied.weight

    def __call__(self, kernels: Kernels, x: Tensor) -> Tensor:
        """Returns the logits of this rank's part of the vocabulary."""
        logits = kernels.logits(x, self._weight)
        if self._cap:
            return logits.float().div_(self._divisor * self._cap).tanh_().mul_(self._cap)
        return logits if self._divisor == 1 else logits.div_(self._divisor)


def _vocabulary_rows(name: str, config: LayerConfig, partition: Partition) -> Matrix:
    size = config.vocab_size
    return Matrix.by_rows(name, size, config.hidden_size, partition.split(size))
