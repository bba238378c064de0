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
    verdict = find_bottleneck(prefill, decode, requests=20)
    assert (verdict.severity, verdict.pool) == ("limited", pool)
    assert evidence in verdict.sentence
    assert verdict.sentence.endswith(f"grow the {pool} pool.")


@pytest.mark.parametrize("waiting", [0, 10])
def test_a_decode_pool_full_of_reservations_is_blamed_on_prefill(waiting):
    verdict = find_bottleneck(load(0.97, 0, 8 + waiting), load(1.0, waiting, 0.2), requests=20)
    assert (verdict.severity, verdict.pool) == ("limited", "prefill")


@pytest.mark.parametrize(
    ("prefill", "decode", "requests"),
    [
        (load(), load(), 0),
        (load(0.5, 0.1, 0.9), load(0.5, 0.1, 0.1), 20),
        (load(1.0, 0, 3.1), load(0.1), 1),
        (load(), load(0.99, 0, 1), 1),
    ],
    ids=["idle", "room in both", "one long prompt", "one long answer"],
)
def test_there_is_no_advice_while_another_worker_would_not_help(prefill, decode, requests):
    verdict = find_bottleneck(prefill, decode, requests)
    assert (verdict.severity, verdict.pool, "grow" in verdict.sentence) == ("ok", None, False)
