"""Finds each policy's best setting on a day, and compares the results.

The autoscaler's setting is chosen on the first half of the day. The baselines have the advantage
that theirs are chosen on the second, which is the half that is reported.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from statistics import fmean

from benchmarks.autoscaling import days
from benchmarks.autoscaling.baselines import Foresight, Hpa, true_load
from benchmarks.autoscaling.days import Day, Half
from benchmarks.autoscaling.fleet import ATTAINMENT, Policy, Result, Sizes, serve
from pd_operator.api.names import ROLES, Role

BUDGET = 8
BUDGET_LOAD = 0.8
"""The share of the budget that the shifting load keeps busy, on average."""
_AMPLE = 5
"""A pool with this many workers more than its peak keeps busy makes no request wait for long."""
_SCALE_DOWN_SECONDS = (30, 60, 120, 300, 600)
_HEADROOMS = (1, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.6, 2)
_HPA_TARGETS = ((0.7, 0.8), (0.6, 0.7), (0.5, 0.6), (0.4, 0.5), (0.3, 0.4))
_HPA_SCALE_DOWN = ((60, 15), (600, 120))
"""The stabilization window and the seconds between removals. The second is the example's."""


def autoscaler(day: Day) -> Result:
    def policy(half: Half, seconds: int) -> Policy:
        name = f"Autoscaler, scaleDownSeconds {seconds}"
        settings = {"scaleDownSeconds": seconds}
        return Policy(name, _first(half), autoscaling=settings, role_switching=True)

    tuning, reported = day
    *shorter, longest = _SCALE_DOWN_SECONDS
    enough = (s for s in shorter if _meets(serve(tuning, policy(tuning, s), give_up=True)))
    return serve(reported, policy(reported, next(enough, longest)))


def smallest_fixed(day: Day) -> Result:
    """Finds the least that each pool needs beside an ample other, and tries every fleet from there."""
    half, load = day[1], true_load(day[1])
    ample = {role: math.ceil(max(load[role])) + _AMPLE for role in ROLES}

    def least(role: Role) -> int:
        def is_enough(size: int) -> bool:
            return _meets(serve(half, _fixed(ample | {role: size}), give_up=True))

        return bisect_left(range(ample[role]), True, lo=math.ceil(fmean(load[role])), key=is_enough)

    prefill, decode = map(least, ROLES)
    fleets = (
        _fixed({"prefill": prefill + more, "decode": decode + extra - more})
        for extra in range(2 * _AMPLE)
        for more in range(extra + 1)
    )
    return _first_to_meet(half, fleets)


def foresight(day: Day) -> Result:
    half = day[1]
    plans = (Foresight(true_load(half), headroom) for headroom in _HEADROOMS)
    policies = [Policy(f"Knows the future, headroom {p.headroom}", p.at(-60), p) for p in plans]
    return _first_to_meet(half, policies)


def hpa(day: Day) -> Result:
    """For each speed of scaling down, the highest utilization that meets the target."""
    half = day[1]

    def policies(window: int, pause: int) -> Iterator[Policy]:
        for prefill, decode in _HPA_TARGETS:
            name = f"HPA, utilization {prefill} and {decode}, window {window} s"
            scaler = Hpa({"prefill": prefill, "decode": decode}, window, pause)
            yield Policy(name, _first(half), scaler)

    results = [_first_to_meet(half, policies(*speed)) for speed in _HPA_SCALE_DOWN]
    if meeting := list(filter(_meets, results)):
        return min(meeting, key=lambda result: result.gpu_hours)
    return max(results, key=lambda result: result.met)


def budget_day(samples: list[days.Sample], seconds: int) -> Day:
    trial_rate = 20
    load = true_load(days.shifting(samples, seconds, trial_rate)[1])
    rate = trial_rate * BUDGET * BUDGET_LOAD / sum(map(fmean, load.values()))
    return days.shifting(samples, seconds, rate)


def on_a_budget(day: Day, role_switching: bool) -> Result:
    name = f"Autoscaler, maxRanks {BUDGET}, roleSwitching {str(role_switching).lower()}"
    settings = {"maxRanks": BUDGET}
    policy = Policy(name, _split(BUDGET // 2), autoscaling=settings, role_switching=role_switching)
    return serve(day[1], policy)


def best_split(day: Day) -> Result:
    """Goes from the even split in each direction, for as long as goodput rises."""
    best = serve(day[1], _fixed(_split(BUDGET // 2)))
    for direction in (range(BUDGET // 2 - 1, 0, -1), range(BUDGET // 2 + 1, BUDGET)):
        for prefill in direction:
            result = serve(day[1], _fixed(_split(prefill)))
            if result.met <= best.met:
                break
            best = result
    return best


def _split(prefill: int) -> Sizes:
    return {"prefill": prefill, "decode": BUDGET - prefill}


def _fixed(sizes: Sizes) -> Policy:
    return Policy(f"Fixed, {sizes['prefill']} prefill and {sizes['decode']} decode", sizes)


def _first(half: Half) -> Sizes:
    """A fleet that scales starts with enough for its first minute, as one that had been running."""
    return Foresight(true_load(half), 1.1).at(0)


def _meets(result: Result) -> bool:
    return result.attainment >= ATTAINMENT


def _first_to_meet(half: Half, policies: Iterable[Policy]) -> Result:
    """The policies go from cheap to dear. If none meets the target, it is the last one's result."""
    *cheaper, dearest = policies
    results = (serve(half, policy, give_up=True) for policy in cheaper)
    return next(filter(_meets, results), None) or serve(half, dearest)
