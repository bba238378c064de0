"""Splits a count for each second into a line, the noise about it, and the bursts above it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import NormalDist, fmean, median

from pd_operator.autoscale.bursts import (
    USUAL_BLOCKS,
    Rise,
    find_rises,
    least_rate,
    noise,
    recurring,
)
from pd_operator.autoscale.trend import BLOCK_SECONDS, Block, follow, in_blocks, mean

SURGE_ERRORS = 4
"""A rise that is new becomes the level at once, if it is this many standard errors above the line."""
MAX_BURST_GROWTH = 2
"""Bursts grow with the level, but only to this many times the highest, since the level may itself
be a long burst."""
_MEDIAN_DEVIATION = NormalDist().inv_cdf(0.75)


@dataclass(frozen=True)
class Rate:
    mean: float
    """For each second, with the bursts, by the time that a worker started now is ready."""
    dispersion: float
    """The variance of one second's count, divided by its mean."""
    bursts: Sequence[float] = ()
    """If bursts recur, the multiple of `mean` that each past block would bring if it came again."""


def estimate(
    counts: Sequence[float], random_dispersion: float, shortest: int, look_ahead_seconds: float
) -> Rate:
    """`random_dispersion` is what the counts would have if requests arrived independently, and
    `shortest` is the least number of blocks over which they are averaged."""
    if not any(counts):
        return Rate(0, random_dispersion)
    blocks, dispersion = in_blocks(counts), max(_dispersion(counts), random_dispersion)
    rises = list(find_rises(blocks, dispersion))
    calm = _without(rises, blocks, dispersion)
    variance = mean(calm[-USUAL_BLOCKS:]) * dispersion
    expected = level = follow(calm, variance, shortest).ahead(look_ahead_seconds)

    present = rises.pop() if rises and rises[-1].end == len(blocks) else None
    bursts = recurring(rises)
    if present and not present.is_like(bursts, dispersion):
        expected = _surge(present, level, dispersion, shortest)
    if not bursts:
        return Rate(expected, dispersion)
    most = max(expected, MAX_BURST_GROWTH * max(burst.height for burst in bursts))
    again, usual = [level] * len(blocks), max(level, least_rate(dispersion))
    for burst in bursts:
        has_moved = abs(usual - burst.usual) > noise(burst.usual, dispersion)
        growth = usual / burst.usual if has_moved else 1
        again[burst.reach] = [min(growth * block.figure, most) for block in blocks[burst.reach]]
    expected = max(expected, fmean(again))
    return Rate(expected, dispersion, [rate / expected for rate in again])


def _dispersion(counts: Sequence[float]) -> float:
    """It takes the median difference of neighbours, to which trends, steps and bursts add little."""
    seconds = 2 * BLOCK_SECONDS
    means = [block.figure for block in in_blocks(counts, seconds)]
    differences = [abs(a - b) / sqrt(a + b) for a, b in pairwise(means) if a and b]
    if len(differences) < USUAL_BLOCKS:
        return 0
    return seconds * (median(differences) / _MEDIAN_DEVIATION) ** 2


def _without(rises: Sequence[Rise], blocks: Sequence[Block], dispersion: float) -> list[Block]:
    """Cuts the rises off a little above the usual load, since some of them were only noise."""
    calm = list(blocks)
    for rise in rises:
        most = rise.usual + noise(rise.usual, dispersion)
        calm[rise.reach] = [
            Block(min(b.total, most * b.weight), b.weight) for b in calm[rise.reach]
        ]
    return calm


def _surge(rise: Rise, level: float, dispersion: float, shortest: int) -> float:
    """The latest rate, or `level` if noise explains it."""
    rates = [level]
    for latest in (rise.blocks[-shortest:], rise.blocks[-1:]):
        error = noise(rise.usual, dispersion, len(latest))
        if mean(latest) > level + SURGE_ERRORS * error:
            rates.append(mean(latest) - error)
    return max(rates)
