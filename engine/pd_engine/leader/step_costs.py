"""Estimates how long a step of any size would take, from the sizes that have run lately."""

import math
from bisect import bisect_left
from dataclasses import dataclass

FIRST_LIFE_STEPS, LONGEST_LIFE_STEPS = 32, 512
"""For how many steps a size's time is believed. It doubles each time that the size runs."""
_STRIDE = 1.25
"""Sizes must differ by this much before their times show more than noise."""


@dataclass(slots=True)
class _Timing:
    seconds: float
    life: int
    expires: int


class Curve:
    """Seconds by size. Where it has no evidence it is optimistic, so that such sizes get tried."""

    def __init__(self, known: dict[int, float]) -> None:
        self._known = known | {0: 0.0}
        self._sizes = sorted(self._known)
        top = self._sizes[-1]
        self.reach = max(top + 4, math.ceil(top * _STRIDE))
        """The largest size to try next, so that a wrong hope costs little."""
        below = max(size for size in self._sizes if size * _STRIDE <= top)
        self._last_slope = max(0, self._slope(below, top)) if below else 0

    def __call__(self, size: int) -> float:
        index = max(1, bisect_left(self._sizes, size))
        low = self._sizes[index - 1]
        beyond = index == len(self._sizes)
        slope = self._last_slope if beyond else self._slope(low, self._sizes[index])
        return self._known[low] + slope * (size - low)

    def _slope(self, low: int, high: int) -> float:
        return (self._known[high] - self._known[low]) / (high - low)


class StepCosts:
    def __init__(self) -> None:
        self._timings: dict[int, _Timing] = {}
        self._steps = 0

    def tick(self) -> None:
        self._steps += 1

    def count(self, size: int, seconds: float) -> None:
        life = FIRST_LIFE_STEPS
        if old := self._timings.get(size):
            life = min(2 * old.life, LONGEST_LIFE_STEPS)
            if old.expires > self._steps:  # Noise only ever makes a step slower.
                seconds = min(seconds, old.seconds + (seconds - old.seconds) / 4)
        self._timings[size] = _Timing(seconds, life, self._steps + life)

    def curve(self) -> Curve:
        timings = self._timings.items()
        return Curve({size: each.seconds for size, each in timings if each.expires > self._steps})
