"""Estimates how long a step of any size would take, from the sizes that have run lately."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

FIRST_LIFE_STEPS, LONGEST_LIFE_STEPS = 32, 512
"""For how many steps a size's time is believed. It doubles each time that the size runs."""


@dataclass(slots=True)
class _Timing:
    seconds: float
    life: int
    expires: int


class StepCosts:
    """Outside the sizes that it knows it is optimistic, so that those get tried."""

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

    def curve(self) -> Callable[[int], float]:
        """Seconds by size. They are 0 if nothing is known."""
        known = {n: each.seconds for n, each in self._timings.items() if each.expires > self._steps}
        known[0] = 0
        sizes = sorted(known)

        def seconds(size: int) -> float:
            index = bisect_left(sizes, size)
            if index in (0, len(sizes)):
                return known[sizes[min(index, len(sizes) - 1)]]
            low, high = sizes[index - 1 : index + 1]
            return known[low] + (known[high] - known[low]) * (size - low) / (high - low)

        return seconds
