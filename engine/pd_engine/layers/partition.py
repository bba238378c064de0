"""Which part of a model one rank holds. Each layer works out its own slices from this."""

from dataclasses import dataclass

from pd_engine.protocol.topology import kv_heads_of, part

_ALIGNMENT = 64
"""Matrix multiplications are fastest on widths that are multiples of this."""


@dataclass(frozen=True)
class Heads:
    """A rank's query heads or KV heads."""

    total: int
    held: range
    replica: bool = False
    """An earlier rank of the stage holds the same heads."""


@dataclass(frozen=True, kw_only=True)
class Partition:
    layers: range
    """In the whole model's numbering."""
    tensor_rank: int
    tensor_size: int
    embeds: bool
    """The first pipeline stage holds the embedding."""
    predicts: bool
    """The last pipeline stage holds the final norm and the output head."""

    def split(self, width: int) -> range:
        """This rank's part of an MLP's width or of the vocabulary."""
        return aligned_part(width, self.tensor_size, self.tensor_rank)

    def split_experts(self, experts: int, width: int) -> tuple[range, range]:
        """This rank's experts, and its part of their width.

        They stay whole unless the ranks outnumber them. Then several ranks divide each one.
        """
        held = kv_heads_of(experts, self.tensor_size, self.tensor_rank)
        if self.tensor_size <= experts:
            return held, range(width)
        holders = part(self.tensor_size, experts, held.start)
        return held, aligned_part(width, len(holders), holders.index(self.tensor_rank))

    def split_heads(self, heads: int, kv_heads: int) -> tuple[Heads, Heads]:
        """This rank's query heads and KV heads. A query head is always beside its KV head.

        Where ranks outnumber KV heads, those that replicate a KV head divide its query heads.
        """
        kv, group = kv_heads_of(kv_heads, self.tensor_size, self.tensor_rank), heads // kv_heads
        queries, replica = range(kv.start * group, kv.stop * group), 0
        if self.tensor_size > kv_heads:
            holders = part(self.tensor_size, kv_heads, kv.start)
            replica = holders.index(self.tensor_rank)
            own = part(group, len(holders), replica)
            queries = queries[own.start : own.stop]
        return Heads(heads, queries), Heads(kv_heads, kv, replica > 0)


def aligned_part(total: int, parts: int, index: int) -> range:
    unit = _ALIGNMENT if total >= _ALIGNMENT * parts else 1
    units = part(-(-total // unit), parts, index)
    return range(units.start * unit, min(units.stop * unit, total))
