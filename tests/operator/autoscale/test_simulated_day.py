"""A few minutes of the benchmark, in which the autoscaler reads the real cores' figures."""

import pytest

from benchmarks.autoscaling import days
from benchmarks.autoscaling.baselines import true_load
from benchmarks.autoscaling.fleet import Policy, serve
from benchmarks.server import BenchmarkError


def test_it_learns_the_load_from_the_cores_and_keeps_up_with_a_ramp_that_one_pair_cannot():
    half = days.Half(240, [days.Arrival(240 * (n / 400) ** 0.7, 800, 3) for n in range(400)])
    assert 1.1 < max(true_load(half)["prefill"]) < 1.5
    pair = {"prefill": 1, "decode": 1}
    scaled, fixed = (serve(half, Policy("", pair, autoscaling=on)) for on in ({}, None))
    assert scaled.sizes[-1] in ((2, 1), (3, 1))
    assert scaled.attainment >= 0.95 > fixed.attainment


def test_a_file_that_is_no_trace_is_refused_with_the_columns_that_are_needed(tmp_path):
    (path := tmp_path / "trace.csv").write_text("time,tokens\n1,2\n")
    with pytest.raises(BenchmarkError, match="TIMESTAMP, ContextTokens, GeneratedTokens"):
        days.read_trace(path)


def test_a_levelled_trace_loses_its_slow_swing_and_keeps_its_means_and_its_quick_changes():
    slow = [1] * 2000 + [3] * 2000
    samples = [days.Sample(1, level * (100, 300)[n % 2], 50) for n, level in enumerate(slow)]
    levelled = days.levelled(samples)
    for start in (1000, 3000):
        assert levelled[start] == pytest.approx((1, 200, 50), rel=0.01)
        assert levelled[start + 1] == pytest.approx((1, 600, 50), rel=0.01)
