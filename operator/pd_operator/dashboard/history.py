"""A cluster's last 15 minutes, as rates computed from successive scrapes. No I/O and no clock.

Counters are differenced for each coordinator and each series before anything is summed, so a
coordinator that restarts, or forgets a worker, leaves neither a spike nor a dip.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from pd_operator.dashboard.exposition import GAUGES, Samples

SPAN_SECONDS = 15 * 60
WINDOW_SECONDS = 10
"""Each point averages over this long, or over one interval between scrapes if that is longer."""
_WIDE_BUCKETS = 50
"""A coordinator with fewer buckets than this is of release 0.1.0."""

_Levels = defaultdict[tuple[str, str], float]
"""Maps a metric's name and label to a counter's increase per second, or to a gauge's value."""


class Scrape(NamedTuple):
    uptime_seconds: float
    samples: Samples


class AutoscalingPoint(NamedTuple):
    attainment: float | None
    target: float
    prefill: int
    decode: int


class Point(NamedTuple):
    """One point of the charts.

    Rates are per second and times are in seconds. None means that there was nothing to measure.
    """

    at: float
    follows_gap: bool
    requests: float
    """All that ended, however they did."""
    answered: float
    errors: dict[str, float]
    prompt_tokens: float
    completion_tokens: float
    queue_mean: float | None
    prefill_mean: float | None
    first_token_p95: float | None
    inter_token_p50: float | None
    inter_token_p95: float | None
    handoff_p50: float | None
    handoff_p95: float | None
    handoff_bytes: float
    cache_hit_ratio: float | None
    prefill_utilization: float
    decode_utilization: float
    prefill_waiting: float
    decode_waiting: float
    before_first_token: float
    """The mean number of requests that have no token yet. By Little's law, this equals the seconds
    that requests spend in that phase per second."""
    after_first_token: float
    autoscaling: AutoscalingPoint | None = None


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque()
        self._previous: dict[str, Scrape] = {}
        self._window: deque[tuple[float, _Levels]] = deque()
        self._at: float | None = None
        self._gap = False

    @property
    def is_current(self) -> bool:
        """Whether the last scrape produced a point."""
        return bool(self.points) and not self._gap

    def record(
        self,
        at: float,
        scrapes: Mapping[str, Scrape | None],
        autoscaling: AutoscalingPoint | None = None,
    ) -> None:
        """Adds one scrape of each of the cluster's coordinators.

        None means that one did not answer.
        """
        seconds = 0.0 if self._at is None else at - self._at
        self._at = at
        levels: _Levels = defaultdict(float)
        measured = [
            _add(levels, scrape, self._previous.get(name), seconds)
            for name, scrape in scrapes.items()
            if scrape is not None
        ]
        self._previous = {
            name: latest
            for name, scrape in scrapes.items()
            if (latest := scrape or self._previous.get(name))
        }
        follows_gap, self._gap = self._gap, not any(measured) or seconds <= 0
        if self._gap:
            self._window.clear()
        else:
            self._window.append((seconds, levels))
            while sum(length for length, _ in self._window) - self._window[0][0] >= WINDOW_SECONDS:
                self._window.popleft()
            self.points.append(
                _point(at, follows_gap, self._mean())._replace(autoscaling=autoscaling)
            )
        while self.points and self.points[0].at < at - SPAN_SECONDS:
            self.points.popleft()

    def _mean(self) -> _Levels:
        """Averages over exactly `WINDOW_SECONDS`, so the oldest interval may count only in part."""
        mean: _Levels = defaultdict(float)
        total = min(sum(length for length, _ in self._window), WINDOW_SECONDS)
        left = total
        for length, levels in reversed(self._window):
            share = min(length, left)
            left -= share
            for key, level in levels.items():
                mean[key] += level * share / total
        return mean


def _add(levels: _Levels, scrape: Scrape, previous: Scrape | None, round_seconds: float) -> bool:
    """Adds one coordinator's rates to `levels`.

    It returns False if there is no earlier value to compute them from.
    """
    before: Samples
    if scrape.uptime_seconds <= round_seconds:
        before, seconds = {}, round_seconds
    elif previous is None:
        return False
    elif scrape.uptime_seconds < previous.uptime_seconds:
        before, seconds = {}, scrape.uptime_seconds
    else:
        before, seconds = previous.samples, scrape.uptime_seconds - previous.uptime_seconds
    if seconds <= 0:
        return False
    bounds = [series.label for series in scrape.samples if series.name == "handoff_seconds_bucket"]
    if len(bounds) < _WIDE_BUCKETS:
        levels.update({("wide_bound", bound): 1 for bound in bounds})
    for series, value in scrape.samples.items():
        key = series.name, series.label
        if series.name == "pool_utilization_ratio":
            levels[key] = max(levels[key], value)
        elif series.name in GAUGES:
            levels[key] += value
        else:
            increase = value - before.get(series, 0.0)
            levels[key] += (value if increase < 0 else increase) / seconds
    return True


def _point(at: float, follows_gap: bool, levels: _Levels) -> Point:
    def by_label(name: str) -> dict[str, float]:
        return {label: level for (other, label), level in levels.items() if other == name}

    def ratio(above: str, below: tuple[str, str]) -> float | None:
        return levels[above, ""] / levels[below] if levels[below] else None

    def buckets(name: str) -> dict[str, float]:
        """Where a coordinator has only the wide ones, the others hold only part of the counts."""
        counts, wide = by_label(f"{name}_seconds_bucket"), by_label("wide_bound")
        return {bound: count for bound, count in counts.items() if bound in wide or not wide}

    requests = by_label("requests_total")
    inter_token, handoff = buckets("inter_token"), buckets("handoff")
    cache_hits = ratio("prefix_cache_hit_tokens_total", ("tokens_total", "prompt"))
    return Point(
        at=at,
        follows_gap=follows_gap,
        requests=sum(requests.values()),
        answered=requests.get("ok", 0.0),
        errors={
            code: rate
            for code, rate in requests.items()
            if rate and code not in ("ok", "cancelled")
        },
        prompt_tokens=levels["tokens_total", "prompt"],
        completion_tokens=levels["tokens_total", "completion"],
        queue_mean=ratio("queue_seconds_sum", ("queue_seconds_count", "")),
        prefill_mean=ratio("prefill_seconds_sum", ("prefill_seconds_count", "")),
        first_token_p95=quantile(0.95, buckets("time_to_first_token")),
        inter_token_p50=quantile(0.5, inter_token),
        inter_token_p95=quantile(0.95, inter_token),
        handoff_p50=quantile(0.5, handoff),
        handoff_p95=quantile(0.95, handoff),
        handoff_bytes=levels["handoff_bytes_total", ""],
        cache_hit_ratio=None if cache_hits is None else min(cache_hits, 1.0),
        prefill_utilization=levels["pool_utilization_ratio", "prefill"],
        decode_utilization=levels["pool_utilization_ratio", "decode"],
        prefill_waiting=levels["requests_waiting", "prefill"],
        decode_waiting=levels["requests_waiting", "decode"],
        before_first_token=levels["queue_seconds_sum", ""] + levels["prefill_seconds_sum", ""],
        after_first_token=levels["inter_token_seconds_sum", ""],
    )


def quantile(share: float, buckets: Mapping[str, float]) -> float | None:
    """The lower bound of the cumulative bucket that holds it, so that it is never above the maximum.

    A coordinator's buckets are narrow enough for that to be right to within a tenth.
    """
    rank = share * buckets.get("+Inf", 0.0)
    if not rank:
        return None
    bounds = (float(bound) for bound, count in buckets.items() if count < rank)
    return max(bounds, default=0.0)
