"""The loads. A day has two halves: settings are tuned on the first, and the second is reported."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, cycle, pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.autoscaling.h100 import CONTEXT_TOKENS, GRAIN
from benchmarks.server import BenchmarkError
from pd_operator.loadgen import traces

RATE_SWING, MIX_SWING = 5, 4
_TRACE_LENGTHS = 2**1.5
"""Each length is two to four times the trace's, so that fewer requests fill a fleet."""
_NEIGHBOURS = 150
"""On each side of a request. Together they span about a minute of the Azure trace."""


class Arrival(NamedTuple):
    at: float
    prompt: int
    answer: int
    """Both lengths are in simulated tokens."""


class Sample(NamedTuple):
    gap: float
    """Since the request before, in units of the mean gap."""
    prompt: float
    answer: float


class Half(NamedTuple):
    seconds: int
    arrivals: list[Arrival]


Day = tuple[Half, Half]
Shape = Callable[[float], tuple[float, float, float]]
"""From the time to the rate, and to the factors on the lengths of prompts and of answers."""


def read_trace(path: Path) -> list[Sample]:
    try:
        requests = traces.read_trace(path)
    except traces.TraceError as error:
        raise BenchmarkError(f"cannot read {path}: {error}") from None
    middle = len(requests) // 2
    if middle < 50 or not requests[0][0] < requests[middle][0] < requests[-1][0]:
        raise BenchmarkError(f"{path} needs at least 100 requests, spread over some time")
    mean_gap = (requests[-1][0] - requests[0][0]) / (len(requests) - 1)
    return [Sample((b[0] - a[0]) / mean_gap, b[1], b[2]) for a, b in pairwise(requests)]


def seeded_samples(seed: int, prompt: float, answer: float) -> list[Sample]:
    """Independent arrivals, with log-normal lengths of about these means."""
    draw, spread = random.Random(seed), 0.7

    def length(mean: float) -> float:
        return mean * draw.lognormvariate(-(spread**2) / 2, spread)

    return [Sample(draw.expovariate(1), length(prompt), length(answer)) for _ in range(40_000)]


def levelled(samples: list[Sample]) -> list[Sample]:
    """Takes out the samples' slow changes of rate and of length, and keeps the quick ones."""

    def level(values: tuple[float, ...]) -> Iterator[float]:
        sums = [0, *accumulate(values)]
        for number, value in enumerate(values):
            start, end = max(number - _NEIGHBOURS, 0), min(number + _NEIGHBOURS + 1, len(values))
            nearby = (sums[end] - sums[start]) / (end - start)
            yield value * sums[-1] / len(values) / nearby if nearby else value

    return list(map(Sample, *map(level, zip(*samples, strict=True))))


def swinging(samples: list[Sample], seconds: int, peak_rate: float) -> Day:
    return _day(samples, seconds, *_swings(seconds, peak_rate, MIX_SWING, _TRACE_LENGTHS))


def shifting(samples: list[Sample], seconds: int, rate: float) -> Day:
    """The mix goes from one end of its swing to the other and back, and the total work is steady.

    A request with a long prompt is more work than one with a long answer, so fewer of those come.
    """

    def shape(time: float) -> tuple[float, float, float]:
        towards_prompts = math.cos(2 * math.pi * time / seconds)
        return rate * 1.15**-towards_prompts, *_mix(towards_prompts, MIX_SWING, _TRACE_LENGTHS)

    return _day(samples, seconds, shape, shape)


def bursts(seed: int, seconds: int, peak_rate: float, mix_swing: float = MIX_SWING) -> Day:
    """The slow swings, on which the rate triples for 10 s about once in 100 s."""

    def shape(half: int, slow: Shape) -> Shape:
        draw = random.Random(seed + half)
        starts = [draw.uniform(0, seconds) for _ in range(seconds // 100)]

        def at(time: float) -> tuple[float, float, float]:
            rate, prompts, answers = slow(time)
            factor = 3 if any(0 <= time - start < 10 for start in starts) else 1
            return factor * rate, prompts, answers

        return at

    first, second = _swings(seconds, peak_rate, mix_swing)
    return _day(seeded_samples(seed, 5000, 800), seconds, shape(0, first), shape(1, second))


def long_prompts(seed: int, seconds: int, peak_rate: float, mix_swing: float = MIX_SWING) -> Day:
    """The slow swings, with prompts of about 10,000 tokens, a few of which alone take 2 s."""
    return _day(seeded_samples(seed, 10_000, 400), seconds, *_swings(seconds, peak_rate, mix_swing))


def _swings(
    seconds: int, peak_rate: float, mix_swing: float, lengths: float = 1
) -> tuple[Shape, Shape]:
    """In each half the rate rises fivefold and falls again, and the mix swings to and fro."""
    trough = peak_rate / RATE_SWING

    def at(direction: int, time: float) -> tuple[float, float, float]:
        angle = 2 * math.pi * time / seconds
        rate = trough + (peak_rate - trough) * (1 - math.cos(angle)) / 2
        return rate, *_mix(direction * math.sin(angle), mix_swing, lengths)

    return partial(at, -1), partial(at, 1)


def _mix(towards_prompts: float, swing: float, lengths: float) -> tuple[float, float]:
    """From -1 to 1, the ratio of prompt to answer grows by the factor `swing`."""
    tilt = swing ** (towards_prompts / 4)
    return lengths * tilt, lengths / tilt


def _day(samples: list[Sample], seconds: int, first: Shape, second: Shape) -> Day:
    middle = len(samples) // 2
    return (
        Half(seconds, list(_arrivals(samples[:middle], seconds, first))),
        Half(seconds, list(_arrivals(samples[middle:], seconds, second))),
    )


def _arrivals(samples: list[Sample], seconds: int, shape: Shape) -> Iterator[Arrival]:
    """Stretches the samples' gaps to the rate.

    If they run out, it goes through them backwards. Starting over would join two unrelated moments
    of the trace, and make a jump in the load that the trace does not have.
    """
    time, longest = 0.0, CONTEXT_TOKENS // 2
    for sample in cycle([*samples, *reversed(samples)]):
        rate, prompts, answers = shape(time)
        time += sample.gap / rate
        if time >= seconds:
            return
        prompt, answer = (
            min(max(round(length / GRAIN), 2), longest)
            for length in (sample.prompt * prompts, sample.answer * answers)
        )
        yield Arrival(time, prompt, answer)
