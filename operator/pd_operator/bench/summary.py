"""Turns one run's answers into its figures. Only requests that succeeded count towards them."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from pd_operator.loadgen.client import Answer


class Latencies:
    """A distribution of durations, in seconds."""

    def __init__(self, seconds: Sequence[float]) -> None:
        self._sorted = sorted(seconds)

    def __bool__(self) -> bool:
        return bool(self._sorted)

    def percentile(self, percent: float) -> float:
        """Interpolates between the two nearest samples. There must be at least one."""
        below, share = divmod((len(self._sorted) - 1) * percent / 100, 1)
        low, high = self._sorted[int(below)], self._sorted[int(below) + (share > 0)]
        return low + (high - low) * share

    def share_above(self, seconds: float) -> float:
        return sum(sample > seconds for sample in self._sorted) / len(self._sorted)

    def to_json(self) -> dict[str, float] | None:
        if not self:
            return None
        figures = {f"p{percent}": self.percentile(percent) for percent in (50, 90, 99)}
        return {"mean": sum(self._sorted) / len(self._sorted), **figures, "max": self._sorted[-1]}


@dataclass(frozen=True)
class Objective:
    """What a request must meet to count towards goodput."""

    first_token_seconds: float = 2
    token_seconds: float = 0.1
    longest_gap_seconds: float = math.inf

    def met_by(self, answer: Answer) -> bool:
        return (
            answer.first_token_seconds <= self.first_token_seconds
            and answer.token_seconds <= self.token_seconds
            and answer.longest_gap_seconds <= self.longest_gap_seconds
        )


class Summary:
    """The figures of one run. Rates cover the time from its first request to its last answer."""

    def __init__(self, answers: Sequence[Answer], objective: Objective | None = None) -> None:
        done = [answer for answer in answers if answer.ok]
        self.endings = Counter(answer.code for answer in answers)
        self.seconds = max(a.ended_at for a in answers) - min(a.sent_at for a in answers)
        self.prompt_tokens = sum(a.usage.get("prompt_tokens") or 0 for a in done)
        self.cached_tokens = sum(
            (a.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for a in done
        )
        self.output_tokens = sum(a.output_tokens for a in done)
        self.request_rate = len(done) / self.seconds
        self.token_rate = self.output_tokens / self.seconds
        good = sum(map((objective or Objective()).met_by, done))
        self.goodput = good / self.seconds
        self.attainment = good / len(answers)
        """The share of all requests, the failed ones included, that met the objective."""
        self.first_token = Latencies([a.first_token_seconds for a in done])
        self.inter_token = Latencies([b - a for one in done for a, b in pairwise(one.arrivals)])
        self.per_token = Latencies([a.token_seconds for a in done if a.output_tokens > 1])
        self.whole_request = Latencies([a.ended_at - a.sent_at for a in done])

    def to_json(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "endings": dict(self.endings),
            "promptTokens": self.prompt_tokens,
            "cachedPromptTokens": self.cached_tokens,
            "outputTokens": self.output_tokens,
            "requestsPerSecond": self.request_rate,
            "outputTokensPerSecond": self.token_rate,
            "goodRequestsPerSecond": self.goodput,
            "attainment": self.attainment,
            "timeToFirstTokenSeconds": self.first_token.to_json(),
            "interTokenSeconds": self.inter_token.to_json(),
            "timePerOutputTokenSeconds": self.per_token.to_json(),
            "requestSeconds": self.whole_request.to_json(),
        }
