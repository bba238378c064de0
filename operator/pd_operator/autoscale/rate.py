"""Splits a count for each second into a line, the noise about it, and the bursts above it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import sqrt
from statistics import NormalDist, fmean, linear_regression, median

LINE_SECONDS = (60, 120, 240, 480)
"""A line is fitted to the longest of these stretches that agrees with all the shorter ones."""
BLOCK_SECONDS = 10
USUAL_SECONDS = 60
"""The usual load is the median of the blocks within this time, so a longer burst is a new level."""
NOISE_ERRORS = 2.5
"""Within this many standard errors, a block is no burst, and two estimates agree."""
SURGE_SECONDS = (5, 30)
SURGE_ERRORS, SURGE_FACTOR = 4, 1.2
"""A stretch that has just ended is taken as the level if it is this many standard errors above
the line, and this many times as high as the bursts that recur."""
POLL_SECONDS = 5
"""The operator asks about this often, and a surge may have ended since it last did."""
MAX_LOOK_AHEAD = 1.5
"""A trend raises the level by at most this factor, since a step in load looks like a steep trend."""
_MEDIAN_DEVIATION = NormalDist().inv_cdf(0.75)


@dataclass(frozen=True)
class Rate:
    mean: float
    """For each second, as expected by the time that a worker started now is ready."""
    dispersion: float
    """The variance of one second's count, divided by its mean."""
    bursts: Sequence[tuple[float, float]] = ()
    """If bursts recur, then for each past second: its share of the load, and the multiple of `mean`
    that it would bring if it came again."""


def estimate(
    counts: Sequence[float], random_dispersion: float, shortest: int, look_ahead_seconds: float
) -> Rate:
    """`random_dispersion` is what the counts would have if requests arrived independently, and
    `shortest` is the least number of seconds over which they are averaged."""
    if not any(counts):
        return Rate(0, random_dispersion)
    ends = range(len(counts), 0, -BLOCK_SECONDS)
    blocks = [counts[max(end - BLOCK_SECONDS, 0) : end] for end in reversed(ends)]
    dispersion = max(_dispersion([fmean(block) for block in blocks]), random_dispersion)
    calm, multiples = _without_bursts(blocks, dispersion)
    level, slope = _line(calm, dispersion, shortest)
    expected = min(level + max(slope, 0) * look_ahead_seconds, level * MAX_LOOK_AHEAD)
    recurring, total = _without_the_greatest(multiples), sum(counts)
    mean = max(expected, _surge(counts, recurring, level, dispersion))
    if not mean or max(recurring) <= 1:
        return Rate(mean, dispersion)
    # If the level is itself a long burst, its multiples would be far more than was ever seen.
    most = max(mean, *(c for c, m in zip(counts, recurring, strict=True) if m > 1))
    again = (min(multiple * expected, most) / mean for multiple in recurring)
    return Rate(mean, dispersion, [(c / total, m) for c, m in zip(counts, again, strict=True)])


def _dispersion(means: Sequence[float]) -> float:
    """It takes the median difference of neighbours, to which trends, steps and bursts add little."""
    differences = [abs(a - b) / sqrt(a + b) for a, b in pairwise(means) if a and b]
    if len(differences) < 2 * USUAL_SECONDS // BLOCK_SECONDS:
        return 0
    return BLOCK_SECONDS * (median(differences) / _MEDIAN_DEVIATION) ** 2


def _without_bursts(
    blocks: Sequence[Sequence[float]], dispersion: float
) -> tuple[list[float], list[float]]:
    """The counts with their bursts cut off, and each second's multiple of the usual load.

    Outside a burst the multiple is 1, because noise does not grow in proportion to the load.
    """
    means, reach = [fmean(block) for block in blocks], USUAL_SECONDS // BLOCK_SECONDS
    calm: list[float] = []
    multiples: list[float] = []
    for number, (block, mean) in enumerate(zip(blocks, means, strict=True)):
        usual = median(means[max(number - reach, 0) : number + reach + 1])
        most = usual + NOISE_ERRORS * sqrt(usual * dispersion / len(block))
        is_burst = mean > most > 0
        calm += [count * most / mean for count in block] if is_burst else block
        multiples += [count / usual if is_burst else 1 for count in block]
    return calm, multiples


def _line(counts: Sequence[float], dispersion: float, shortest: int) -> tuple[float, float]:
    """The level now, and its slope. A long stretch gives a steady one, and a short one a prompt."""
    level, slope = fmean(counts[-shortest:]), 0.0
    shorter = [(level, sqrt(level * dispersion / shortest))]
    for seconds in LINE_SECONDS if len(counts) >= LINE_SECONDS[0] else ():
        stretch = counts[-seconds:]
        fit = linear_regression(range(1 - len(stretch), 1), stretch)
        if any(abs(fit.intercept - value) > NOISE_ERRORS * error for value, error in shorter):
            break
        level, slope = max(fit.intercept, 0), fit.slope
        shorter.append((level, 2 * sqrt(fmean(stretch) * dispersion / len(stretch))))
    return level, slope


def _surge(
    counts: Sequence[float], multiples: Sequence[float], level: float, dispersion: float
) -> float:
    """The latest rate, if neither noise nor the known bursts explain it, and otherwise 0."""
    surge = 0.0
    for seconds in SURGE_SECONDS:
        latest = max(running_means(counts[-seconds - POLL_SECONDS :], seconds), default=0)
        multiple, seen = (
            max(running_means(series[: -2 * USUAL_SECONDS], seconds), default=0)
            for series in (multiples, counts)
        )
        known = max(level, min(level * multiple, seen))
        noise = sqrt(level * dispersion / seconds)
        if latest > max(level + SURGE_ERRORS * noise, known * SURGE_FACTOR):
            surge = max(surge, latest - noise)
    return surge


def _without_the_greatest(multiples: Sequence[float]) -> list[float]:
    """What has happened only once is not expected again."""
    seconds = min(USUAL_SECONDS + BLOCK_SECONDS, len(multiples))
    means = running_means([max(multiple, 1) for multiple in multiples], seconds)
    start = means.index(max(means))
    return [*multiples[:start], *[1] * seconds, *multiples[start + seconds :]]


def running_means(values: Sequence[float], length: int) -> list[float]:
    sums = [0, *accumulate(values)]
    return [(after - before) / length for before, after in zip(sums, sums[length:], strict=False)]
