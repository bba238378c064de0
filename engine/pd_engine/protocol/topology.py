"""How a worker's ranks divide a model's layers and heads, and where a rank keeps its KV.

A rank's cache is one contiguous tensor, `[blocks, kv heads, layers, parts, block size, head size]`,
over the heads and layers of its shard. So a block is one run of bytes, and within it so is each
head. The unit that never splits is a *cell*: the keys, then the values, of one head in one layer.
A latent is one head that every rank of a stage holds, and it has one part in place of those two.

The sampling rank also holds the draft model, if there is one. The draft's KV follows the rank's own
cells in each block, and is padded to whole cells, so it travels and is cached with them.
"""

from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

Role = Literal["prefill", "decode"]


class Shape(msgspec.Struct, frozen=True):
    """A worker's tensor and pipeline parallel sizes. Rank `stage * tensor + i` is i-th in its stage."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def sampling_rank(self) -> int:
        return self.ranks - self.tensor


class Geometry(msgspec.Struct, frozen=True):
    """The KV cache of a whole model."""

    layers: int
    kv_heads: int
    head_size: int
    block_size: int
    item_bytes: int
    parts: int = 2
    draft_cells: int = 0

    def with_draft(self, draft: "Geometry") -> "Geometry":
        return replace(self, draft_cells=-(-draft.block_bytes // self.cell_bytes))

    @property
    def cell_bytes(self) -> int:
        return self.parts * self.block_size * self.head_size * self.item_bytes

    @property
    def block_bytes(self) -> int:
        return (self.layers * self.kv_heads + self.draft_cells) * self.cell_bytes


class Shard(NamedTuple):
    """One rank's part of the cache, in the whole model's numbering."""

    layers: range
    kv_heads: range

    @property
    def cells(self) -> int:
        return len(self.layers) * len(self.kv_heads)


def part(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive runs that cover `range(total)`. The longer ones come first."""
    size, longer = divmod(total, parts)
    start = index * size + min(index, longer)
    return range(start, start + size + (index < longer))


def kv_heads_of(heads: int, ranks: int, index: int) -> range:
    """The KV heads are divided among the ranks. With more ranks than heads, each head is replicated."""
    if ranks <= heads:
        return part(heads, ranks, index)
    head = next(h for h in range(heads) if index in part(ranks, heads, h))
    return range(head, head + 1)


def shard_of(geometry: Geometry, shape: Shape, rank: int) -> Shard:
    stage, index = divmod(rank, shape.tensor)
    kv_heads = kv_heads_of(geometry.kv_heads, shape.tensor, index)
    return Shard(part(geometry.layers, shape.pipeline, stage), kv_heads)


class Source(msgspec.Struct, frozen=True):
    """All that a decode rank needs in order to read from a prefill worker."""

    incarnation: str
    fingerprint: str
    shape: Shape
    blocks: int
    endpoints: list[bytes]
    """One for each rank. Only the transport knows their format."""


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
