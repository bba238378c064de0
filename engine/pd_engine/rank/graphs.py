"""Decode steps as CUDA graphs: one launch a step, in place of several a layer.

A graph replays fixed addresses and sizes. So there is one for each of a few batch sizes, all reading
the same static buffers, and a step is padded up to the next size.
"""

import bisect
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pd_engine.kernels.interface import Batch
from pd_engine.models.model import Model
from pd_engine.protocol.topology import blocks_for
from pd_engine.rank.batch import Span, aligned, lay_out
from pd_engine.rank.cache import Cache

Recorder = Callable[[Callable[[], None]], Callable[[], None]]
"""Takes work on fixed tensors, and returns a faster way to do it again."""


def cuda_recorder() -> Recorder:
    """Its graphs share one pool of memory, which is safe since only one runs at a time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def record(work: Callable[[], None]) -> Callable[[], None]:
        # Compiling kernels, and setting up cuBLAS and NCCL, cannot happen during a capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog makes CUDA calls on its own thread, which must not void the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
        return graph.replay

    return record


def graph_sizes(max_sequences: int) -> list[int]:
    """Small batches are bound by reading the weights, so their padding is nearly free."""
    sizes = [1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32)]
    return sorted({min(size, max_sequences) for size in sizes})


class DecodeGraphs:
    def __init__(self, model: Model, cache: Cache, sizes: list[int], record: Recorder) -> None:
        self.largest = sizes[-1]
        self._model, self._cache, self._sizes = model, cache, sizes
        self._tokens, self._batch = lay_out([], cache.block_size, model.device, self.largest)
        width = aligned(blocks_for(model.positions, cache.block_size) + 1)
        self._tables = self._tokens.new_zeros(self.largest, width)
        shape = (self.largest, model.config.hidden_size)
        self._hidden = torch.zeros(shape, dtype=model.dtype, device=model.device)
        # The buffers hold only padding yet, so recording stores no KV. The largest goes first, and
        # the others fit in the memory that it took.
        self._replays = {size: record(functools.partial(self._work, size)) for size in sizes[::-1]}

    def forward(self, spans: Sequence[Span], hidden: Tensor | None) -> Tensor:
        """Each span has one token. `hidden` comes from the stage before, if there is one."""
        count, static = len(spans), self._batch
        size = self._sizes[bisect.bisect_left(self._sizes, count)]
        tokens, batch = lay_out(spans, self._cache.block_size, self._model.device, size - count)
        self._tokens[:size] = tokens
        static.positions[:size] = batch.positions
        static.slots[:size] = batch.slots
        static.lengths[:size] = batch.lengths
        width = min(batch.block_tables.shape[1], self._tables.shape[1])
        self._tables[:size, :width] = batch.block_tables[:, :width]
        if hidden is not None:
            self._hidden[:count] = hidden
        self._replays[size]()
        # The next replay overwrites the buffer, perhaps while this is on its way to the next stage.
        return self._hidden[:count].clone()

    def _work(self, size: int) -> None:
        static = self._batch
        batch = Batch(
            positions=static.positions[:size],
            slots=static.slots[:size],
            query_starts=static.query_starts[: size + 1],
            lengths=static.lengths[:size],
            block_tables=self._tables[:size],
            decodes=size,
            max_query=1,
            max_length=self._model.positions,
        )
        inputs = (
            self._tokens[:size] if self._model.partition.embeds else self._hidden[:size].clone()
        )
        self._hidden[:size] = self._model.forward(inputs, batch, self._cache.blocks)
