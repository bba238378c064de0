"""The load that one coordinator has lately been offered, and how fast its workers run steps.

The autoscaler sizes the pools from these figures, and the dashboard shows them. They cover the last
two minutes, so a reader needs no earlier answer to make use of one.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TypeVar

from pydantic import Field

from pd_admin.document import Document

WINDOW_SECONDS = 120
_MANTISSAS = (100, 125, 150, 200, 250, 300, 400, 500, 600, 700, 800)
_BOUNDS: list[float] = [
    mantissa * 10**power / 100_000 for power in range(10) for mantissa in _MANTISSAS
]
_Key = TypeVar("_Key")


def bound(value: float) -> float:
    """Rounds up to a bound of the histograms: 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 7 or 8 × 10ⁿ."""
    return _BOUNDS[min(bisect_left(_BOUNDS, value), len(_BOUNDS) - 1)]


class StepTime(Document):
    """The means of the recent steps of one kind and of about one size."""

    prompts: bool
    """Whether the steps computed prompts. If not, they only decoded."""
    steps: int
    tokens: float
    attended: float
    """The sum, over the step's tokens, of the length of the context that each attended to."""
    seconds: float


class PoolLoad(Document):
    """What the ready workers of one pool can do. Every coordinator reports the same."""

    steps: list[StepTime] = Field(default_factory=list)
    max_sequences: int = 0
    """How many sequences the smallest of the workers holds."""
    kv_cache_tokens: int = 0
    max_batch_tokens: int = 0


class Traffic(Document):
    """Each list has one count for each whole second, and ends with the latest.

    A request here is one choice of a client's request.
    """

    requests: list[int] = Field(default_factory=list)
    """The requests that were offered, including those that were then refused."""
    unread: list[int] = Field(default_factory=list)
    """Those of `requests` that were refused before their prompts were tokenized."""
    prompt_tokens: list[int] = Field(default_factory=list)
    """The tokens in the prompts of the other `requests`."""
    started: list[int] = Field(default_factory=list)
    """The requests that got their first token."""
    started_tokens: list[int] = Field(default_factory=list)
    """The tokens in the prompts of the `started` requests."""
    cached_tokens: list[int] = Field(default_factory=list)
    """Those of `startedTokens` that a prefix cache held."""
    output_tokens: list[int] = Field(default_factory=list)
    context_tokens: list[int] = Field(default_factory=list)
    """The sum, over `outputTokens`, of the length of the sequence so far."""
    finished: list[int] = Field(default_factory=list)
    """The requests that ended after a first token, and did not fail."""
    finished_tokens: list[int] = Field(default_factory=list)
    """The tokens in the answers of the `finished` requests."""


class LoadView(Document):
    traffic: Traffic = Field(default_factory=Traffic)
    prompts: list[tuple[float, int]] = Field(default_factory=list)
    """Pairs of a `bound` on the prompt tokens that had to be computed, and a count of requests."""
    latencies: list[tuple[float, float, int]] = Field(default_factory=list)
    """A `bound` on the time to first token, one on the mean inter-token latency, and a count."""
    failed: int = 0
    """The requests that were refused or failed through no fault of their own."""
    idle_seconds: float = 0
    """How long the coordinator has had no request. It is never more than its uptime."""
    prefill: PoolLoad = Field(default_factory=PoolLoad)
    decode: PoolLoad = Field(default_factory=PoolLoad)

    def attainment(self, first_token_seconds: float, inter_token_seconds: float) -> float | None:
        """The share of the ended requests that met both targets, or None if none has ended."""
        ended = self.failed + sum(count for _, _, count in self.latencies)
        met = sum(
            count
            for first, inter, count in self.latencies
            if first <= first_token_seconds and inter <= inter_token_seconds
        )
        return met / ended if ended > 0 else None


def add_up(loads: Sequence[LoadView]) -> LoadView | None:
    """The load on several coordinators together."""
    if len(loads) < 2:
        return loads[0] if loads else None
    series = {
        name: _add_series(getattr(load.traffic, name) for load in loads)
        for name in Traffic.model_fields
    }
    prompts = _add_counts(pair for load in loads for pair in load.prompts)
    latencies = _add_counts((cell[:2], cell[2]) for load in loads for cell in load.latencies)
    return LoadView(
        traffic=Traffic(**series),
        prompts=sorted(prompts.items()),
        latencies=[(*bounds, count) for bounds, count in sorted(latencies.items())],
        failed=sum(load.failed for load in loads),
        idle_seconds=min(load.idle_seconds for load in loads),
        prefill=max((load.prefill for load in loads), key=lambda pool: len(pool.steps)),
        decode=max((load.decode for load in loads), key=lambda pool: len(pool.steps)),
    )


def _add_series(series: Iterable[list[int]]) -> list[int]:
    """A younger coordinator has a shorter list, so the lists are aligned at their ends."""
    return [sum(second) for second in zip_longest(*map(reversed, series), fillvalue=0)][::-1]


def _add_counts(pairs: Iterable[tuple[_Key, int]]) -> Counter[_Key]:
    counts: Counter[_Key] = Counter()
    for key, count in pairs:
        counts[key] += count
    return counts
