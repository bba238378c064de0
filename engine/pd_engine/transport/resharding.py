"""Which bytes of which prefill rank a decode rank reads, between workers of any two shapes.

A rank needs the intersection of its layers and heads with each source rank's. Between equal shapes
that is one run of bytes for a block, and one in all for consecutive blocks. This module is pure.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pd_engine.protocol.topology import Geometry, Shape, Shard, shard_of

Extents = NDArray[np.int64]
"""Rows of (offset in the source's cache, offset in ours, length), in bytes."""
SOURCE, DESTINATION, LENGTH = range(3)


@dataclass(frozen=True)
class ReadPlan:
    """What one rank reads from one source rank, for each block."""

    source_rank: int
    source_block_bytes: int
    block_bytes: int
    runs: Extents
    """With offsets from the start of the block."""

    def extents(self, source_blocks: Sequence[int], blocks: Sequence[int]) -> Extents:
        starts = np.zeros((len(blocks), 1, 3), np.int64)
        starts[:, 0, SOURCE] = np.asarray(source_blocks) * self.source_block_bytes
        starts[:, 0, DESTINATION] = np.asarray(blocks) * self.block_bytes
        return _merged((starts + self.runs).reshape(-1, 3))


def block_bytes(geometry: Geometry, shard: Shard, samples: bool = False) -> int:
    """Of a rank's part of a block. The rank that `samples` has the draft's KV too."""
    return (shard.cells + samples * geometry.draft_cells) * geometry.cell_bytes


@lru_cache(maxsize=64)
def read_plans(
    geometry: Geometry, source: Shape, destination: Shape, rank: int
) -> tuple[ReadPlan, ...]:
    """The plans cover the rank's shard exactly once. When several source ranks hold the same
    head, its readers are spread evenly over them."""
    theirs = [shard_of(geometry, source, each) for each in range(source.ranks)]
    ours = [shard_of(geometry, destination, each) for each in range(destination.ranks)]
    mine = ours[rank]
    runs: dict[int, list[tuple[int, int, int]]] = {}
    for stage in dict.fromkeys(shard.layers for shard in theirs):
        layers = _overlap(stage, mine.layers)
        for head in mine.kv_heads if layers else ():
            holders, readers = _ranks_with(theirs, head, stage), _ranks_with(ours, head, stage)
            holder = holders[readers.index(rank) % len(holders)]
            cells = (
                _cell(theirs[holder], head, layers[0]),
                _cell(mine, head, layers[0]),
                len(layers),
            )
            runs.setdefault(holder, []).append(cells)
    samples = rank == destination.sampling_rank
    if samples and geometry.draft_cells:
        draft = theirs[source.sampling_rank].cells, mine.cells, geometry.draft_cells
        runs.setdefault(source.sampling_rank, []).append(draft)
    return tuple(
        ReadPlan(
            holder,
            block_bytes(geometry, theirs[holder], holder == source.sampling_rank),
            block_bytes(geometry, mine, samples),
            _merged(np.array(cells, np.int64) * geometry.cell_bytes),
        )
        for holder, cells in runs.items()
    )


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _ranks_with(shards: list[Shard], head: int, layers: range) -> list[int]:
    return [
        rank
        for rank, shard in enumerate(shards)
        if head in shard.kv_heads and _overlap(shard.layers, layers)
    ]


def _cell(shard: Shard, head: int, layer: int) -> int:
    return shard.kv_heads.index(head) * len(shard.layers) + shard.layers.index(layer)


def _merged(extents: Extents) -> Extents:
    """Joins each extent to the one before, where it follows on in both caches."""
    starts, lengths = extents[:, :LENGTH], extents[:, LENGTH:]
    follows = (starts[1:] == starts[:-1] + lengths[:-1]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate(([True], ~follows)))
    return np.column_stack((starts[firsts], np.add.reduceat(lengths, firsts)))
