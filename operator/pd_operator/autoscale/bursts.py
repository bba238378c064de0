"""Finds the short rises in a load, and tells the bursts that recur from a rise that is new."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt

from pd_operator.autoscale.trend import BLOCK_SECONDS, NOISE_ERRORS, Block, mean

USUAL_BLOCKS = 60 // BLOCK_SECONDS
"""The usual load is the mean of this many blocks outside bursts. A longer rise is a new level."""
RISE_FACTOR = 1.25
"""A rise is this many times the usual load, and more than noise explains."""
LASTING_ERRORS = 2
"""Once a rise has begun, it lasts while the load is this many standard errors above the usual."""
LONGER, HIGHER = 2, 1.25
"""A rise is taken for one of the bursts that recur, until it is this many times as long or high."""


@dataclass(frozen=True)
class Rise:
    start: int
    blocks: Sequence[Block]
    usual: float
    """The load before it, for each second, and at least `least_rate`."""

    @property
    def end(self) -> int:
        return self.start + len(self.blocks)

    @property
    def height(self) -> float:
        return max(block.figure for block in self.blocks)

    @property
    def reach(self) -> slice:
        """Its blocks and the two next to them, which may hold a part of it."""
        return slice(self.start - 1, self.end + 1)

    def is_like(self, bursts: Sequence["Rise"], dispersion: float) -> bool:
        if not bursts:
            return False
        known = self.usual * max(burst.height / burst.usual for burst in bursts)
        highest = max(HIGHER * known, known + NOISE_ERRORS * noise(known, dispersion))
        longest = LONGER * max(len(burst.blocks) for burst in bursts)
        return self.height <= highest and len(self.blocks) <= longest


def noise(rate: float, dispersion: float, blocks: float = 1) -> float:
    """The standard error of a rate that is measured over `blocks`."""
    return sqrt(rate * dispersion / (blocks * BLOCK_SECONDS))


def least_rate(dispersion: float) -> float:
    """One arrival in a block. Anything less is too uncertain to compare other rates with."""
    return dispersion / BLOCK_SECONDS


def find_rises(blocks: Sequence[Block], dispersion: float) -> Iterator[Rise]:
    """Those that have ended within a minute, or still may."""
    calm, start = list(blocks[:1]), 1
    while start < len(blocks):
        before = calm[-USUAL_BLOCKS:]
        usual, end, errors = max(mean(before), least_rate(dispersion)), start, NOISE_ERRORS
        error = noise(usual, dispersion) * sqrt(1 + 1 / len(before))
        while end < len(blocks) and blocks[end].figure > max(
            usual * RISE_FACTOR, usual + errors * error
        ):
            end, errors = end + 1, LASTING_ERRORS
        if 0 < end - start <= USUAL_BLOCKS:
            yield Rise(start, blocks[start:end], usual)
        else:
            end = max(end, start + 1)
            calm += blocks[start:end]
        start = end


def recurring(ended: Sequence[Rise]) -> list[Rise]:
    """Leaves out the greatest, since what has happened only once is not expected again."""

    def size(rise: Rise) -> float:
        return (mean(rise.blocks) / rise.usual - 1) * len(rise.blocks)

    return sorted(ended, key=size)[:-1]
