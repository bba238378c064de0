"""One rank's part of a model, loaded, and its forward pass over one flat batch of tokens."""

import logging
import time

import torch
from torch import Tensor

from pd_engine.checkpoint.tensors import TensorSource
from pd_engine.kernels.interface import FP8, AllReduce, Batch, Kernels, KVShape
from pd_engine.layers.layer import StepContext
from pd_engine.layers.loader import Loader
from pd_engine.layers.partition import Partition
from pd_engine.layers.residual import Residual
from pd_engine.models.config import ModelConfig
from pd_engine.models.decoder import Decoder

log = logging.getLogger(__name__)

_SPARE_POSITIONS = 16
"""A step that was planned ahead may run past the end of a sequence that fills the context."""


class Model:
    """`load_model` makes one."""

    def __init__(
        self,
        config: ModelConfig,
        partition: Partition,
        decoder: Decoder,
        loader: Loader,
        all_reduce: AllReduce,
    ) -> None:
        self.config, self.partition = config, partition
        self.kernels, self.device, self.dtype = loader.kernels, loader.device, loader.dtype
        self.positions = loader.positions
        self._decoder, self._all_reduce = decoder, all_reduce
        self.step_width = max(layer.step_width for layer in decoder.walk())
        kv = decoder.token_kv
        self._kv_shape = KVShape(
            kv.heads, decoder.cache_layers, kv.head_size, kv.parts, config.fp8_cache
        )
        self.cache_dtype = FP8 if config.fp8_cache else self.dtype
        self._replay = self.kernels.record(self._run_layers, config.hidden_size, self._kv_shape)
        self.replays = self._replay is not None

    def block_shape(self, block_size: int) -> tuple[int, int, int, int, int]:
        """Of this rank's part of one block of the KV cache."""
        kv_heads, layers, head_size, parts, _ = self._kv_shape
        return kv_heads, layers, parts, block_size, head_size

    def forward(self, inputs: Tensor, batch: Batch, cache: Tensor, replay: bool = True) -> Tensor:
        """Returns the hidden states after this stage's layers, and may overwrite `inputs`.

        The first stage takes token ids; every other takes what the stage before it returned.
        `cache` is `[blocks, *block_shape]`. Without `replay` the layers run in Python, one kernel
        call at a time, even if the kernels have recorded them.
        """
        hidden = inputs
        if embedding := self._decoder.embedding:
            hidden = embedding(StepContext(self.kernels, batch, cache, self._all_reduce), inputs)
        if replay and self._replay:
            self._replay(hidden, batch, cache, self._all_reduce)
        else:
            self._run_layers(self.kernels, hidden, batch, cache, self._all_reduce)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """For this rank's part of the vocabulary. Only the last stage has them."""
        norm, head = self._decoder.norm, self._decoder.head
        assert norm is not None and head is not None
        return head(self.kernels, norm(self.kernels, hidden))

    def _run_layers(
        self, kernels: Kernels, hidden: Tensor, batch: Batch, cache: Tensor, all_reduce: AllReduce
    ) -> None:
        step, residual = StepContext(kernels, batch, cache, all_reduce), Residual(kernels, hidden)
        for layer in self._decoder.layers:
            layer(step, residual)
        residual.flush()


def load_model(
    config: ModelConfig,
    partition: Partition,
    source: TensorSource,
    kernels: Kernels,
    device: torch.device,
    all_reduce: AllReduce,
) -> Model:
    """`all_reduce` is called only in `forward`, and only where the stage has several ranks."""
    decoder, positions = Decoder(config.family, config, partition), config.context_tokens
    dtype = getattr(torch, config.dtype)
    loader = Loader(source, kernels, device, dtype, positions + _SPARE_POSITIONS)
    # The largest matrices come first, while there is most room for the copy that packing makes.
    for end in decoder.embedding, decoder.norm, decoder.head:
        if end:
            end.load(loader)
    logged_at = time.monotonic()
    for count, layer in enumerate(decoder.layers, 1):
        layer.load(loader)
        if time.monotonic() - logged_at >= 2:
            logged_at = time.monotonic()
            log.info("Loaded %d of %d layers", count, len(decoder.layers))
    return Model(config, partition, decoder, loader, all_reduce)
