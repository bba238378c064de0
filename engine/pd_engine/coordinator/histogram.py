"""A histogram of latencies whose buckets are so narrow that a percentile is right to within a tenth."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, pairwise

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

COARSE_BOUNDS = (
    *(0.001, 0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5),
    *(1, 2, 4, 8, 15, 30, 60, 120),
)
"""Users' queries name these, so they always stay."""
_RATIO = 1.09
"""Rounding to three digits may widen it, but never to 1.1."""


def _between(low: float, high: float) -> Iterator[float]:
    steps = math.ceil(math.log(high / low, _RATIO))
    return (float(f"{low * (high / low) ** (step / steps):.3g}") for step in range(1, steps + 1))


BOUNDS = [0.001, *(b for pair in pairwise((*COARSE_BOUNDS, 600)) for b in _between(*pair))]
_LABELS = [*map(floatToGoString, BOUNDS), "+Inf"]


class LatencyHistogram(Collector):
    """prometheus-client's own walks through all the buckets, which is too slow for every token."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text
        self._counts, self._sum = [0] * len(_LABELS), 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._sum += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        buckets = list(zip(_LABELS, accumulate(self._counts), strict=True))
        yield HistogramMetricFamily(self._name, self._text, buckets, self._sum)
