"""A cluster's last 15 minutes, as rates computed from successive scrapes. No I/O and no clock.

Counters are differenced for each coordinator and each series before anything is summed, so a
coordinator that restarts, or forgets a worker, leaves neither a spike nor a dip.
"""

import math
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

from pd_operator.dashboard.exposition import GAUGES, Samples

SPAN_SECONDS = 15 * 60
WINDOW_SECONDS = 10
"""Each point averages over this long, or over one interval between scrapes if that is longer."""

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

    requests = by_label("requests_total")
    inter_token = by_label("inter_token_seconds_bucket")
    handoff = by_label("handoff_seconds_bucket")
    cache_hits = ratio("prefix_cache_hit_tokens_total", ("tokens_total", "prompt"))
    return Point(
        at=at,
        follows_gap=follows_gap,
        requests=sum(requests.values()),
        errors={
            code: rate
            for code, rate in requests.items()
            if rate and code not in ("ok", "cancelled")
        },
        prompt_tokens=levels["tokens_total", "prompt"],
        completion_tokens=levels["tokens_total", "completion"],
        queue_mean=ratio("queue_seconds_sum", ("queue_seconds_count", "")),
        prefill_mean=ratio("prefill_seconds_sum", ("prefill_seconds_count", "")),
        first_token_p95=quantile(0.95, by_label("time_to_first_token_seconds_bucket")),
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
    """Interpolates within cumulative buckets, keyed by upper bound, as Prometheus does."""
    rank = share * buckets.get("+Inf", 0.0)
    if not rank:
        return None
    lower, below = 0.0, 0.0
    for upper, count in sorted((float(bound), count) for bound, count in buckets.items()):
        if count >= rank and math.isfinite(upper):
            return lower + (upper - lower) * (rank - below) / (count - below)
        if math.isfinite(upper):
            lower, below = upper, count
    return lower
