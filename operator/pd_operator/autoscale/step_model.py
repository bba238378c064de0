"""Learns how long a step takes, from the steps that the workers have run."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from pd_admin.load import StepTime

_TERMS = [terms for count in (1, 2, 3) for terms in combinations(range(3), count)]
_BETTER = 0.8
"""A fit with more terms must cut the error to this share, or it would only follow the noise."""


@dataclass(frozen=True)
class StepModel:
    """A step takes a fixed time, a time for each token, and a time for each token attended to."""

    fixed: float
    per_token: float
    per_attended: float

    def seconds(self, tokens: float, attended: float, steps: float = 1) -> float:
        return self.fixed * steps + self.per_token * tokens + self.per_attended * attended


def fit(steps: Sequence[StepTime]) -> StepModel | None:
    """A least-squares fit with no negative term. It is None if there are no steps.

    The errors are relative, so that one step that stalled does not outweigh all the others.
    """
    timed = [step for step in steps if step.seconds > 0 and step.steps > 0 and step.tokens > 0]
    if not timed:
        return None
    rows = [
        (step.steps, [value / step.seconds for value in (1, step.tokens, step.attended)])
        for step in timed
    ]
    # Steps of one size fit any single term. A prompt's time is then taken to follow its tokens, and
    # a decode step's to be fixed, which is roughly how both behave.
    candidates = [(1,), *_TERMS] if timed[0].prompts else _TERMS
    best, least = [0.0, 0.0, 0.0], float("inf")
    for terms in candidates:
        solution = _solve(
            [[sum(w * x[i] * x[j] for w, x in rows) for j in terms] for i in terms],
            [sum(w * x[i] for w, x in rows) for i in terms],
        )
        if solution is None or min(solution) < 0:
            continue
        values = [solution[terms.index(i)] if i in terms else 0.0 for i in range(3)]
        error = sum(
            w * (sum(v * term for v, term in zip(values, x, strict=True)) - 1) ** 2 for w, x in rows
        )
        if error < _BETTER * least - 1e-9:
            best, least = values, error
    return StepModel(*best)


def _solve(matrix: list[list[float]], right: list[float]) -> list[float] | None:
    """Solves the normal equations by elimination. It is None if the terms cannot be told apart."""
    rows = [[*row, value] for row, value in zip(matrix, right, strict=True)]
    for i in range(len(rows)):
        pivot = rows[i][i]
        if pivot <= 1e-9 * matrix[i][i]:
            return None
        rows[i] = [value / pivot for value in rows[i]]
        for j, row in enumerate(rows):
            if j != i:
                rows[j] = [a - row[i] * b for a, b in zip(row, rows[i], strict=True)]
    return [row[-1] for row in rows]
