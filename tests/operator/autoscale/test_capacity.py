"""The replay of bursts, against figures that are worked out in another way."""

import pytest

from pd_operator.autoscale.capacity import USABLE, DecodePrediction, PrefillPrediction

BURSTS = [1] * 20 + [6, 6] + [1] * 20


def test_prompts_miss_from_when_a_bursts_backlog_passes_their_slack_until_it_is_back_there():
    pool = PrefillPrediction(
        busy_workers=USABLE, bursts=BURSTS, left_to_decode=0, variance=1e-6, slacks=[(2, 1)]
    )
    # With 4 workers the wait rises to 5 s in the burst, and then falls by 0.75 s in each second.
    # So it is over 2 s for the burst's last 6 s, and for about 4 s more.
    assert pool.misses(4) == pytest.approx((6 * 6 + 4) / (5 * sum(BURSTS)), rel=0.05)
    assert pool.misses(5) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_decode_misses_in_a_burst_as_a_batch_does_that_is_stepped_token_by_token(workers):
    """A step takes 10 ms and 0.4 ms for each of up to 100 sequences, and answers have 200 tokens."""
    places, running, late = workers * 100 * USABLE, 0, 0
    for multiple in BURSTS:
        for _ in range(500):
            batch = min(running, places) / workers
            step = 0.01 + 0.0004 * batch
            running += 0.01 * (5 * multiple - workers * batch / step / 200)
            late += 0.01 * multiple * (running > places)
    pool = DecodePrediction(
        busy_workers=0.5,
        bursts=BURSTS,
        batch=100,
        dispersion=1,
        seconds=10,
        fixed_share=0.2,
        may_wait=0,
    )
    assert pool.misses(workers) == pytest.approx(late / (5 * sum(BURSTS)), abs=0.03)
