"""Turns the coordinators' counts into the load to size for: its level, its trend and its bursts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import sqrt
from statistics import fmean, linear_regression

from pd_admin.load import LoadView, Traffic

LEVEL_SECONDS = 30
"""The level of the load is its mean over this long, or over `scaleDownSeconds` if that is shorter."""
BURST_SECONDS = 5
"""If a stretch of this length in the last two of them was clearly busier, that is the level."""
BURST_ERRORS = 3
TREND_ERRORS = 1.5
"""A burst or a trend counts only beyond this many standard errors, so that noise changes no size."""
MAX_LOOK_AHEAD = 1.5
"""A trend raises the level by at most this factor, since a step in load looks like a steep trend."""
BLOCK_SECONDS = 3
"""Burstiness is the variance between neighbouring blocks of this length."""
MIX_REQUESTS = 100
"""The lengths of answers are averaged over `LEVEL_SECONDS`, or over more to cover this many."""
_WITHIN_BOUND = 0.9
"""A histogram's values lie, on average, at this share of their bound."""


@dataclass(frozen=True)
class Rate:
    mean: float
    """For each second, as expected by the time that a worker started now is ready."""
    dispersion: float
    """The variance of one second's count, divided by its mean."""


@dataclass(frozen=True)
class Demand:
    requests: Rate
    prompt_tokens: Rate
    """Those that no prefix cache holds."""
    prompts: list[tuple[float, float]]
    """Pairs of a number of tokens to compute and the share of the prompts that have that many."""
    answer_tokens: float
    context_tokens: float
    """The mean length of a sequence while it decodes."""


def measure(load: LoadView, scale_down_seconds: float, look_ahead_seconds: float) -> Demand | None:
    """It is None if no request has got far enough to show what requests are like."""
    traffic, counted = load.traffic, sum(count for _, count in load.prompts)
    read = sum(traffic.requests) - sum(traffic.unread)
    if counted <= 0 or read <= 0 or not sum(traffic.started_tokens):
        return None
    prompts = [(bound * _WITHIN_BOUND, count / counted) for bound, count in load.prompts]
    mean_square = sum(tokens**2 * share for tokens, share in prompts)
    random_dispersion = mean_square / sum(tokens * share for tokens, share in prompts)

    recent = _latest(traffic)
    computed = 1 - sum(recent.cached_tokens) / max(sum(recent.started_tokens), 1)
    mean_prompt = sum(traffic.prompt_tokens) / read
    offered_tokens = [
        (tokens + unread * mean_prompt) * computed
        for tokens, unread in zip(traffic.prompt_tokens, traffic.unread, strict=False)
    ]
    # Each of the two estimates runs low for a while: the first after the load has risen, and the
    # second after answers have grown longer.
    answer_tokens = max(
        sum(recent.output_tokens) / max(sum(recent.started), 1),
        sum(recent.finished_tokens) / max(sum(recent.finished), 1),
    )
    window = round(min(max(scale_down_seconds, BURST_SECONDS), LEVEL_SECONDS))
    return Demand(
        requests=_rate(traffic.requests, 1, window, look_ahead_seconds),
        prompt_tokens=_rate(offered_tokens, random_dispersion, window, look_ahead_seconds),
        prompts=prompts,
        answer_tokens=answer_tokens,
        context_tokens=sum(recent.context_tokens) / max(sum(recent.output_tokens), 1),
    )


def _latest(traffic: Traffic) -> Traffic:
    seconds = LEVEL_SECONDS
    while seconds < len(traffic.started) and sum(traffic.started[-seconds:]) < MIX_REQUESTS:
        seconds += LEVEL_SECONDS
    return Traffic(**{name: series[-seconds:] for name, series in traffic})


def _rate(
    counts: Sequence[float], random_dispersion: float, window: int, look_ahead_seconds: float
) -> Rate:
    """`random_dispersion` is what the counts would have if requests arrived independently."""
    if not any(counts):
        return Rate(0, random_dispersion)
    level = fmean(counts[-window:])
    # The operator asks every five seconds or so, and a burst may straddle two of its questions.
    latest = counts[-2 * BURST_SECONDS :]
    burst = max(sum(latest[i : i + BURST_SECONDS]) for i in range(len(latest))) / BURST_SECONDS
    noise = sqrt(level * random_dispersion / BURST_SECONDS)
    if burst > level + BURST_ERRORS * noise:
        level = burst - noise
    dispersion = max(_dispersion(counts), random_dispersion)
    ahead = _trend(counts, dispersion, look_ahead_seconds)
    return Rate(min(max(level, ahead), level * MAX_LOOK_AHEAD), dispersion)


def _dispersion(counts: Sequence[float]) -> float:
    """It compares neighbours rather than each block with the mean, so that a trend adds nothing."""
    ends = range(len(counts), BLOCK_SECONDS - 1, -BLOCK_SECONDS)
    blocks = [sum(counts[end - BLOCK_SECONDS : end]) for end in ends]
    if len(blocks) < 2 or not any(blocks):
        return 0
    return fmean([(a - b) ** 2 for a, b in pairwise(blocks)]) / 2 / fmean(blocks)


def _trend(counts: Sequence[float], dispersion: float, seconds: float) -> float:
    """Where a clearly rising load will be in `seconds`. For any other load it is 0."""
    if len(counts) < LEVEL_SECONDS:
        return 0
    slope, intercept = linear_regression(range(len(counts)), counts)
    error = sqrt(12 * fmean(counts) * dispersion / len(counts) ** 3)
    return intercept + slope * (len(counts) + seconds) if slope > TREND_ERRORS * error else 0
