"""One row of a comparison: what each round measured, and how that stands against a target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Figure:
    """The result is the median of the rounds' ratios to `theirs`, or of `ours` if it is empty."""

    work: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = ()
    at_least: float | None = field(default=None, kw_only=True)
    at_most: float | None = field(default=None, kw_only=True)

    @property
    def result(self) -> float:
        return median(self._rounds())

    @property
    def interval(self) -> tuple[float, float]:
        """A 95% confidence interval for the result, or the whole range if there are under 6 rounds.

        Each round falls below the true median with a chance of one half, so the binomial
        distribution says how many of the lowest and highest rounds can be left out.
        """
        values = sorted(self._rounds())
        count, left_out = len(values), 0
        while sum(comb(count, below) for below in range(left_out + 2)) <= 0.025 * 2**count:
            left_out += 1
        return values[left_out], values[-1 - left_out]

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.result >= self.at_least
        return None if self.at_most is None else self.result <= self.at_most

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "result": self.result, "interval": self.interval, "met": self.met}

    def cells(self) -> list[str]:
        times = "×" if self.theirs else ""
        sign, bound = ("≤", self.at_most) if self.at_least is None else ("≥", self.at_least)
        verdict = "met" if self.met else "**missed**"
        low, high = self.interval
        if bound is not None and low < bound < high:
            verdict += ", but within the spread"
        return [
            f"{self.work}, {self.unit}",
            _number(median(self.ours)),
            f"{_number(median(self.theirs))} ({self.against})" if self.theirs else "",
            _number(self.result) + times if self.theirs else "",
            f"{_number(low)}–{_number(high)}{times}, n={len(self.ours)}" if low < high else "",
            "" if bound is None else f"{sign} {_number(bound)}{times}: {verdict}",
        ]

    def _rounds(self) -> Sequence[float]:
        if not self.theirs:
            return self.ours
        return [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]


def best_for_the_peer(rates: Sequence[Figure]) -> Figure:
    """Of one rate measured against several settings of a peer, returns our least favourable."""
    return min(rates, key=lambda figure: figure.result)


def markdown(figures: Sequence[Figure]) -> str:
    rows = [["Work", "pdcluster", "Against", "Ratio", "Spread", "Target"], ["---"] * 6]
    rows += [figure.cells() for figure in figures]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
