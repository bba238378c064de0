import pytest

from pd_operator.dashboard.bottleneck import PoolLoad, find_bottleneck


def load(utilization=0.0, waiting=0.0, occupancy=0.0):
    return PoolLoad(1, utilization, waiting, occupancy)


@pytest.mark.parametrize(
    ("prefill", "decode", "pool", "evidence"),
    [
        (load(1.0, 12, 14), load(0.1, 0, 1), "prefill", "12 requests wait for it"),
        (load(0.1, 0, 9), load(1.0, 8, 4), "decode", "8 requests wait for room"),
        (load(0.1, 0, 1), load(1.0, 0.7, 4), "decode", "1 request waits"),
        (load(0.93, 0, 3), load(0.2, 0, 1), "prefill", "busy 93% of the time"),
        (load(0.2, 0, 0.3), load(0.9, 0, 30), "decode", "90% full"),
        (load(0.9, 6, 9), load(0.9, 2, 30), "prefill", "6 requests wait"),
        (load(0.9, 2, 9), load(0.9, 6, 30), "decode", "6 requests wait"),
        (load(0.86, 0, 2), load(0.99, 0, 30), "decode", "99% full"),
    ],
)
def test_the_pool_that_is_short_is_named_with_its_evidence(prefill, decode, pool, evidence):
    verdict = find_bottleneck(prefill, decode, can_serve=True)
    assert (verdict.severity, verdict.pool) == ("limited", pool)
    assert evidence in verdict.sentence
    assert verdict.sentence.endswith(f"grow the {pool} pool.")


@pytest.mark.parametrize("waiting", [0, 10])
def test_a_decode_pool_full_of_reservations_is_blamed_on_prefill(waiting):
    verdict = find_bottleneck(load(0.97, 0, 8 + waiting), load(1.0, waiting, 0.2), can_serve=True)
    assert (verdict.severity, verdict.pool) == ("limited", "prefill")


@pytest.mark.parametrize(("before", "after", "pool"), [(0.1, 0.9, "decode"), (0.9, 0.1, "prefill")])
def test_with_room_in_both_pools_it_names_where_the_time_goes(before, after, pool):
    verdict = find_bottleneck(load(0.5, 0.1, before), load(0.5, 0.1, after), can_serve=True)
    assert (verdict.severity, verdict.pool) == ("ok", pool)
    assert f"90% of their time in {pool}" in verdict.sentence


def test_an_idle_fleet_has_no_pool_to_grow():
    verdict = find_bottleneck(load(), load(), can_serve=True)
    assert (verdict.severity, verdict.pool) == ("ok", None)


@pytest.mark.parametrize(
    ("prefill", "decode", "pool", "cause"),
    [
        (0, 2, "prefill", "no prefill worker is ready"),
        (2, 0, "decode", "no decode worker is ready"),
        (0, 0, None, "no worker is ready"),
        (1, 1, None, "can pair"),
    ],
)
def test_a_fleet_that_cannot_serve_says_what_is_missing(prefill, decode, pool, cause):
    verdict = find_bottleneck(PoolLoad(prefill, waiting=9), PoolLoad(decode), can_serve=False)
    assert (verdict.severity, verdict.pool) == ("down", pool)
    assert cause in verdict.sentence
