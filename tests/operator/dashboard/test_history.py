import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from pd_engine.coordinator.histogram import BOUNDS, COARSE_BOUNDS, LatencyHistogram
from pd_operator.dashboard.exposition import Series, parse
from pd_operator.dashboard.history import SPAN_SECONDS, History, Scrape, quantile


def served(uptime, requests):
    return Scrape(uptime, {Series("requests_total", "ok"): requests})


def rates(*rounds, every=10):
    history = History()
    for index, scrapes in enumerate(rounds):
        history.record(1000 + index * every, scrapes)
    return [pytest.approx(point.requests) for point in history.points]


def test_the_parser_reads_what_the_client_library_writes():
    registry = CollectorRegistry()
    labels = ("pdcluster", "worker")
    odd = 'a "b" }, le="1" \\ \n'
    Histogram("pdcluster_prefill_seconds", "h", labels, registry=registry).labels(
        odd, "w 0"
    ).observe(2)
    Counter("pdcluster_requests", "h", ("code",), registry=registry).labels("ok").inc(3e9)
    Counter("pdcluster_handoff_bytes", "h", registry=registry).inc(5)
    assert parse(generate_latest(registry).decode()) == {
        Series("prefill_seconds_sum", "", "w 0"): 2,
        Series("prefill_seconds_count", "", "w 0"): 1,
        Series("requests_total", "ok"): 3e9,
        Series("handoff_bytes_total"): 5,
    }


def test_a_value_that_json_cannot_carry_is_left_out():
    assert parse('pdcluster_pool_utilization_ratio{role="decode"} NaN\n') == {}


def test_what_a_coordinator_counted_before_we_met_is_no_spike():
    assert rates({"a": served(500, 9000)}, {"a": served(510, 9050)}) == [5]


@pytest.mark.parametrize("before", [9000, 10])
def test_history_survives_a_restart_whether_or_not_the_counter_fell(before):
    rounds = served(500, before - 10), served(510, before), served(6, 30), served(16, 70)
    assert rates(*({"a": scrape} for scrape in rounds)) == [1, 3, 4]


def test_a_new_coordinator_counts_from_zero_and_an_old_one_leaves_no_dip():
    assert rates(
        {"a": served(500, 100), "b": served(500, 900)},
        {"a": served(510, 120), "b": served(510, 920)},
        {"a": served(520, 140), "c": served(8, 20)},
    ) == [4, 4]


def test_silence_leaves_a_gap_and_the_increase_is_spread_over_it():
    history = History()
    for index, scrape in enumerate([served(500, 0), served(510, 10), None, None, served(540, 70)]):
        history.record(index * 10, {"a": scrape})
    assert [(point.at, point.requests) for point in history.points] == [(10, 1), (40, 2)]
    assert history.points[-1].follows_gap


def test_a_forgotten_worker_does_not_disturb_the_others():
    def prefills(uptime, **workers):
        samples = {}
        for worker, (seconds, count) in workers.items():
            samples[Series("prefill_seconds_sum", "", worker)] = seconds
            samples[Series("prefill_seconds_count", "", worker)] = count
        return {"a": Scrape(uptime, samples)}

    history = History()
    history.record(0, prefills(500, old=(900, 100), kept=(10, 100)))
    history.record(10, prefills(510, kept=(12, 110)))
    assert history.points[-1].prefill_mean == pytest.approx(0.2)


def test_waiting_adds_up_across_coordinators_and_utilization_does_not():
    def round_(uptime):
        samples = {
            Series("requests_waiting", "decode"): 3,
            Series("pool_utilization_ratio", "decode"): 0.5,
        }
        return {name: Scrape(uptime, samples) for name in "ab"}

    history = History()
    history.record(0, round_(500))
    history.record(2, round_(502))
    point = history.points[-1]
    assert (point.decode_waiting, point.decode_utilization) == (6, 0.5)
    assert point.queue_mean is point.inter_token_p50 is point.cache_hit_ratio is None


def test_errors_are_kept_by_code_and_a_client_that_leaves_is_not_one():
    codes = {"ok": 10, "cancelled": 20, "worker_lost": 30, "overloaded": 0}
    history = History()
    history.record(0, {})
    history.record(10, {"a": Scrape(5, {Series("requests_total", c): n for c, n in codes.items()})})
    point = history.points[-1]
    assert (point.requests, point.answered, point.errors) == (6, 1, {"worker_lost": 3})


def test_a_burst_is_smoothed_over_the_window_and_then_forgotten():
    rounds = [{"a": served(500 + 2 * index, 20 if index > 5 else 0)} for index in range(12)]
    assert rates(*rounds, every=2) == [0] * 5 + [2] * 5 + [0]


def test_only_the_last_15_minutes_are_kept():
    history = History()
    for at in range(0, 3000, 30):
        history.record(at, {"a": served(500 + at, at)})
    assert history.points[-1].at - history.points[0].at == SPAN_SECONDS


@given(st.lists(st.floats(0.0011, 600), min_size=1), st.sampled_from([0.5, 0.95]))
def test_a_percentile_is_within_a_tenth_and_never_above_the_maximum(seconds, share):
    histogram = LatencyHistogram("pdcluster_handoff_seconds", "h")
    for each in seconds:
        histogram.observe(each)
    buckets = {series.label: n for series, n in parse(generate_latest(histogram).decode()).items()}
    exact = sorted(seconds)[math.ceil(share * len(seconds)) - 1]
    assert exact / 1.1 < quantile(share, buckets) <= exact


def test_the_narrow_buckets_keep_every_bound_of_the_wide_ones():
    assert set(COARSE_BOUNDS) < set(BOUNDS) and sorted(set(BOUNDS)) == BOUNDS


def test_during_an_upgrade_a_percentile_comes_from_the_bounds_that_all_coordinators_have():
    registry = CollectorRegistry()
    old = Histogram("pdcluster_handoff_seconds", "h", buckets=COARSE_BOUNDS, registry=registry)
    new, history = LatencyHistogram("pdcluster_handoff_seconds", "h"), History()
    for histogram in old, new:
        histogram.observe(0.3)
    history.record(0, {})
    pages = {"old": generate_latest(registry), "new": generate_latest(new)}
    history.record(10, {name: Scrape(5, parse(page.decode())) for name, page in pages.items()})
    assert history.points[-1].handoff_p95 == 0.25
