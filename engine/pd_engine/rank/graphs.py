"""Decode steps and small prefills as CUDA graphs: one launch a step, in place of a dozen a layer.

A graph replays fixed addresses and sizes. So there is one for each of a few numbers of tokens, all
reading the same static buffers, and a step is padded up to the next size. A large prefill needs no
graph, because the GPU takes longer over its kernels than the host does to launch them.
"""

import bisect
import functools
from dataclasses import replace

import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch
from pd_engine.kernels.timing import Recorder
from pd_engine.models.model import Model
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank.batch import aligned, lay_out


def decode_sizes(max_sequences: int) -> list[int]:
    """Small batches are bound by reading the weights, so their padding is nearly free."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32)]
    return sorted({min(size, max_sequences) for size in sizes})


def prefill_sizes(max_tokens: int) -> list[int]:
    """For steps in which any sequence has more than one token."""
    return sorted({min(size, max_tokens) for size in [16, 32, *range(64, 513, 64)]} - {1})


class StepGraphs:
    def __init__(
        self,
        model: Model,
        blocks: Tensor,
        max_tokens: int,
        max_sequences: int,
        record: Recorder,
    ) -> None:
        self.decode_sizes = decode_sizes(min(max_sequences, max_tokens))
        self.prefill_sizes = prefill_sizes(max_tokens)
        self._model, self._blocks, block_size = model, blocks, blocks.shape[-2]
        kinds = [(size, False) for size in self.decode_sizes]
        kinds += [(size, True) for size in self.prefill_sizes]
        largest, _ = max(kinds)
        self._tokens, padding = lay_out([], block_size, model.device, largest)
        width = aligned(blocks_for(model.positions, block_size) + 1)
        self._batch = replace(padding, block_tables=self._tokens.new_zeros(largest, width))
        shape = (largest, model.config.hidden_size)
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        # The buffers hold only padding yet, so recording stores no KV. The largest graph goes
        # first, and the others fit in the memory that it took.
        self._replays = {
            kind: record(functools.partial(self._work, *kind)) for kind in sorted(kinds)[::-1]
        }

    def size_for(self, tokens: int, sequences: int) -> int:
        """The size to which such a step must be padded, or 0 if no graph is large enough."""
        sizes = self.prefill_sizes if tokens > sequences else self.decode_sizes
        index = bisect.bisect_left(sizes, tokens)
        return sizes[index] if index < len(sizes) else 0

    def forward(self, inputs: Tensor, batch: Batch) -> Tensor:
        """As the model's `forward`. `batch` is padded to its graph's size, and `inputs` are not."""
        count, size, static = len(inputs), len(batch.slots), self._batch
        (self._tokens if self._model.partition.embeds else self._hidden)[:count] = inputs
        static.positions[:size] = batch.positions
        static.slots[:size] = batch.slots
        static.query_starts[: size + 1] = batch.query_starts
        static.lengths[:size] = batch.lengths
        width = min(batch.block_tables.shape[1], static.block_tables.shape[1])
        static.block_tables[:size, :width] = batch.block_tables[:, :width]
        self._replays[size, batch.max_query > 1]()
        # The next replay overwrites the buffer, perhaps while this is on its way to the next stage.
        return self._hidden[:count].clone()

    def _work(self, size: int, prefills: bool) -> None:
        static = self._batch
        batch = Batch(
            positions=static.positions[:size],
            slots=static.slots[:size],
            query_starts=static.query_starts[: size + 1],
            lengths=static.lengths[:size],
            block_tables=static.block_tables[:size],
            decodes=0 if prefills else size,
            max_query=size if prefills else 1,
            max_length=self._model.positions,
        )
        inputs = (
            self._tokens[:size] if self._model.partition.embeds else self._hidden[:size].clone()
        )
        self._hidden[:size] = self._model.forward(inputs, batch, self._blocks)
