"""What is taken for the level, for a burst and for noise."""

import random

import pytest

from pd_operator.autoscale.rate import estimate

BURST = [60] * 10
CALM = [20] * 90


def rate(counts):
    return estimate(counts, random_dispersion=1, shortest=6, look_ahead_seconds=60)


def test_a_ramp_is_followed_ahead_and_a_decline_is_not():
    rising = [100 + second / 5 for second in range(600)]
    assert rate(rising).mean == pytest.approx(100 + 660 / 5, rel=0.005)
    assert rate(rising[::-1]).mean == pytest.approx(100, rel=0.005)


@pytest.mark.parametrize("seed", range(3))
def test_noise_hardly_moves_the_level(seed):
    draw = random.Random(seed)
    counts = [sum(draw.random() < 0.02 for _ in range(1000)) for _ in range(1200)]
    levels = [rate(counts[:end]).mean for end in range(600, 1200, 5)]
    assert levels == pytest.approx([20] * len(levels), rel=0.1)


@pytest.mark.parametrize("offset", range(5))
def test_bursts_that_come_close_together_are_no_new_level(offset):
    crowded = (BURST + [20] * 10) * 5 + [20] * offset
    estimated = rate((CALM + BURST) * 4 + CALM + crowded)
    again = [multiple * estimated.mean for multiple in estimated.bursts]
    assert (again[0], max(again)) == pytest.approx((20, 60), rel=0.15)


@pytest.mark.parametrize(
    ("latest", "level"),
    [(BURST, 23), ([60] * 25, 60), ([120] * 5, 120)],
    ids=["like the others", "longer", "higher"],
)
def test_a_rise_becomes_the_level_once_it_differs_from_the_bursts_that_recur(latest, level):
    assert rate((CALM + BURST) * 4 + CALM + latest).mean == pytest.approx(level, rel=0.15)


def test_bursts_grow_with_the_level_but_not_without_bound():
    def highest(level):
        estimated = rate((CALM + BURST) * 3 + CALM + [level] * 500)
        return max(estimated.bursts) * estimated.mean

    assert [highest(level) for level in (20, 30, 100)] == pytest.approx([60, 90, 120], rel=0.02)


@pytest.mark.parametrize(
    "period",
    [[40] * 55 + [0] * 5, [40] * 10 + [0] * 90, [1] + [0] * 9],
    ids=["short gaps", "batches", "a trickle"],
)
def test_a_load_with_gaps_keeps_its_mean_after_a_quiet_time(period):
    counts = period * (840 // len(period))
    assert rate([0] * 60 + counts).mean == pytest.approx(sum(period) / len(period), rel=0.3)


@pytest.mark.parametrize("seconds", [*range(1, 12), 59, 60, 61, 900])
def test_a_sparse_or_short_history_gives_a_rate_within_what_was_seen(seconds):
    draw = random.Random(seconds)
    for _ in range(30):
        counts = [draw.choice((0, 0, 0, 0, 1, 1000)) for _ in range(seconds)]
        estimated = rate(counts)
        assert 0 <= estimated.mean <= 1.5 * max(counts)
        assert all(0 <= multiple < float("inf") for multiple in estimated.bursts)
