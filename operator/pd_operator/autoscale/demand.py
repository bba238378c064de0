"""Turns the coordinators' counts into the load to size for: its rates, and what requests are like."""

from dataclasses import dataclass
from math import ceil

from pd_admin.load import WINDOW_SECONDS, LoadView, Traffic
from pd_operator.autoscale.rate import Rate, estimate
from pd_operator.autoscale.trend import BLOCK_SECONDS, Block, follow, in_blocks, mean

LEVEL_SECONDS = 30
"""The load is averaged over at least this long, or over `scaleDownSeconds` if that is shorter."""
MIX_REQUESTS = 100
"""Lengths are averaged over at least `LEVEL_SECONDS`, and over enough to cover this many."""
LENGTH_SPREAD = 2
"""The standard deviation of a length, as a multiple of the mean. It is on the high side, because
the short answers of a burst end before its long ones."""
LONGER_ANSWERS = 1.1
"""Answers that have grown show in the output well before they end. The output is believed once it
implies answers this many times as long as those that have ended."""
_WITHIN_BOUND = 0.9
"""A histogram's values lie, on average, at this share of their bound."""


@dataclass(frozen=True)
class Demand:
    requests: Rate
    prompt_tokens: Rate
    """Those that no prefix cache holds."""
    prompts: list[tuple[float, float]]
    """Pairs of a number of tokens to compute and the share of the prompts that have that many."""
    cached_tokens: float
    """The mean length of the prefix that a prompt finds cached, and attends to."""
    answer_tokens: float
    running_tokens: float
    """What the running answers take in a second, if too few have begun lately to account for them."""
    context_tokens: float
    """The mean length of a sequence while it decodes."""


def measure(load: LoadView, scale_down_seconds: float, look_ahead_seconds: float) -> Demand | None:
    """It is None if no request has got far enough to show what requests are like."""
    traffic, counted = load.traffic, sum(count for _, count in load.prompts)
    window = _last(traffic, WINDOW_SECONDS)
    read = sum(window.requests) - sum(window.unread)
    recent = _latest(traffic)
    started, output = sum(recent.started), sum(recent.output_tokens)
    are_few, latest = started < MIX_REQUESTS, _last(traffic, LEVEL_SECONDS)
    decoded = max(sum(latest.output_tokens) - sum(latest.started), 0)
    running_tokens = decoded / LEVEL_SECONDS if are_few else 0
    if output and not any(window.requests):
        context_tokens = sum(recent.context_tokens) / output
        return Demand(Rate(0, 1), Rate(0, 1), [], 0, 0, running_tokens, context_tokens)
    if counted <= 0 or read <= 0 or not sum(window.started_tokens):
        return None
    prompts = [(bound * _WITHIN_BOUND, count / counted) for bound, count in load.prompts]
    mean_square = sum(tokens**2 * share for tokens, share in prompts)
    random_dispersion = mean_square / sum(tokens * share for tokens, share in prompts)

    computed = 1 - sum(recent.cached_tokens) / max(sum(recent.started_tokens), 1)
    mean_prompt = sum(window.prompt_tokens) / read
    offered_tokens = [
        (tokens + unread * mean_prompt) * computed
        for tokens, unread in zip(traffic.prompt_tokens, traffic.unread, strict=False)
    ]
    seconds = len(recent.started)
    answer_tokens = _length(traffic.finished_tokens, traffic.finished, 1, seconds)
    asked_for = 0 if are_few else output / _askers(traffic.started, seconds)
    if asked_for > LONGER_ANSWERS * answer_tokens:
        answer_tokens = asked_for
    shortest = round(min(max(scale_down_seconds, BLOCK_SECONDS), LEVEL_SECONDS) / BLOCK_SECONDS)
    return Demand(
        requests=estimate(traffic.requests, 1, shortest, look_ahead_seconds),
        prompt_tokens=estimate(offered_tokens, random_dispersion, shortest, look_ahead_seconds),
        prompts=prompts,
        cached_tokens=sum(recent.cached_tokens) / max(started, 1),
        answer_tokens=answer_tokens,
        running_tokens=running_tokens,
        context_tokens=_length(
            traffic.context_tokens, traffic.output_tokens, answer_tokens, seconds
        ),
    )


def _length(tokens: list[int], counts: list[int], per_request: float, seconds: int) -> float:
    """Follows a mean length over at least `seconds`. One request adds `per_request` to `counts`."""
    pairs = zip(in_blocks(tokens), in_blocks(counts), strict=False)
    blocks = [Block(summed.total, counted.total) for summed, counted in pairs]
    shortest = ceil(seconds / BLOCK_SECONDS)
    variance = (LENGTH_SPREAD * mean(blocks[-shortest:])) ** 2 * per_request
    return follow(blocks, variance, shortest).level


def _askers(started: list[int], seconds: int) -> int:
    """The most requests that can account for the output of the last `seconds`.

    Output follows its requests, so just after a burst the latest ones alone would seem long.
    """
    ends = range(max(len(started) - 2 * LEVEL_SECONDS, 0), len(started) + 1)
    return max(sum(started[max(end - seconds, 0) : end]) for end in ends)


def _latest(traffic: Traffic) -> Traffic:
    seconds = LEVEL_SECONDS
    while seconds < WINDOW_SECONDS and sum(traffic.started[-seconds:]) < MIX_REQUESTS:
        seconds += LEVEL_SECONDS
    return _last(traffic, seconds)


def _last(traffic: Traffic, seconds: int) -> Traffic:
    return Traffic(**{name: series[-seconds:] for name, series in traffic})
