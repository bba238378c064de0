"""Follows a noisy figure with a line, as steadily as the figure allows and as promptly as it must."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

BLOCK_SECONDS = 5
LINE_SECONDS = (60, 120, 240, 480)
"""A line is fitted to the longest of these stretches that agrees with all the shorter ones."""
NOISE_ERRORS = 3
"""Noise explains a difference of up to this many standard errors."""
MAX_LOOK_AHEAD = 1.5
"""A trend raises the level by at most this factor, since a step looks like a steep trend."""


class Block(NamedTuple):
    """A few seconds' requests and those seconds, say, or their answers' tokens and those answers."""

    total: float
    weight: float

    @property
    def figure(self) -> float:
        return self.total / self.weight


class Trend(NamedTuple):
    level: float
    error: float
    """The standard error of `level`."""
    rise: float = 0
    """For each second. It is 0 if the figure falls."""

    def ahead(self, seconds: float) -> float:
        return min(self.level + self.rise * seconds, self.level * MAX_LOOK_AHEAD)


def in_blocks(series: Sequence[float], seconds: int = BLOCK_SECONDS) -> list[Block]:
    """Sums a count for each second. Only the oldest block can be short."""
    parts = (series[max(end - seconds, 0) : end] for end in range(len(series), 0, -seconds))
    return [Block(sum(part), len(part)) for part in parts][::-1]


def mean(blocks: Sequence[Block]) -> float:
    weight = sum(block.weight for block in blocks)
    return sum(block.total for block in blocks) / weight if weight else 0


def follow(blocks: Sequence[Block], variance: float, shortest: int) -> Trend:
    """`variance` is the figure's for a weight of 1, and `shortest` the least blocks to average."""
    latest = blocks[-shortest:]
    trends = [Trend(mean(latest), sqrt(variance / (sum(b.weight for b in latest) or 1)))]
    for seconds in LINE_SECONDS if len(blocks) * BLOCK_SECONDS >= LINE_SECONDS[0] else ():
        line = _line(blocks[-seconds // BLOCK_SECONDS :], variance)
        if line is None or any(abs(line.level - t.level) > NOISE_ERRORS * t.error for t in trends):
            break
        trends.append(line)
    return trends[-1]


def _line(blocks: Sequence[Block], variance: float) -> Trend | None:
    """A fit by weighted least squares, which the standard library lacks."""
    times = [(number + 0.5 - len(blocks)) * BLOCK_SECONDS for number in range(len(blocks))]
    timed = [(time, block) for time, block in zip(times, blocks, strict=True) if block.weight]
    if len(timed) < 2:
        return None
    weight = sum(block.weight for block in blocks)
    middle = sum(time * block.weight for time, block in timed) / weight
    spread = sum((time - middle) ** 2 * block.weight for time, block in timed)
    slope = sum((time - middle) * block.total for time, block in timed) / spread
    return Trend(
        level=max(mean(blocks) - slope * middle, 0),
        error=sqrt(variance * (1 / weight + middle**2 / spread)),
        rise=max(slope, 0),
    )
