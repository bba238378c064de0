"""One row of a comparison: what each round measured, and how that stands against a target."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any


@dataclass(frozen=True)
class Figure:
    """With `theirs`, the result is the median of the rounds' ratios. Without, that of `ours`."""

    work: str
    unit: str
    ours: Sequence[float]
    against: str = ""
    theirs: Sequence[float] = ()
    at_least: float | None = field(default=None, kw_only=True)
    at_most: float | None = field(default=None, kw_only=True)

    @property
    def result(self) -> float:
        if not self.theirs:
            return median(self.ours)
        return median(a / b for a, b in zip(self.ours, self.theirs, strict=True))

    @property
    def met(self) -> bool | None:
        if self.at_least is not None:
            return self.result >= self.at_least
        return None if self.at_most is None else self.result <= self.at_most

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "result": self.result, "met": self.met}

    def cells(self) -> list[str]:
        times = "×" if self.theirs else ""
        sign, bound = ("≤", self.at_most) if self.at_least is None else ("≥", self.at_least)
        verdict = "met" if self.met else "**missed**"
        return [
            f"{self.work}, {self.unit}",
            _number(median(self.ours)),
            f"{_number(median(self.theirs))} ({self.against})" if self.theirs else "",
            _number(self.result) + times if self.theirs else "",
            "" if bound is None else f"{sign} {_number(bound)}{times}: {verdict}",
        ]


def markdown(figures: Sequence[Figure]) -> str:
    rows = [["Work", "pdcluster", "Against", "Ratio", "Target"], ["---"] * 5]
    rows += [figure.cells() for figure in figures]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
