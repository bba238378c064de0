import asyncio
from itertools import islice, pairwise
from statistics import mean, stdev
from xml.etree import ElementTree

import pytest

from pd_operator.bench.plot import plot
from pd_operator.bench.summary import Latencies, Objective, Summary
from pd_operator.loadgen.arrivals import concurrently, on_schedule, poisson
from pd_operator.loadgen.client import Answer
from pd_operator.loadgen.workload import Workload


def answer(sent_at, arrivals, tokens, code="ok"):
    usage = {"prompt_tokens": 10, "completion_tokens": tokens}
    return Answer({}, sent_at, ended_at=arrivals[-1], code=code, arrivals=arrivals, usage=usage)


def test_a_seed_fixes_the_requests():
    workload = Workload(range(5, 9), range(1, 4), prefix_tokens=20)
    one, same, other = (list(islice(workload.requests(seed), 100)) for seed in (1, 1, 2))
    assert one == same != other
    assert {len(body["prompt"]) for body in one} == {25, 26, 27, 28}
    assert {body["max_tokens"] for body in one} == {1, 2, 3}
    assert len({tuple(body["prompt"][:20]) for body in one}) == 1
    assert len({tuple(body["prompt"]) for body in one}) == 100


def test_poisson_gaps_are_exponential():
    gaps = [b - a for a, b in pairwise(islice(poisson(50, seed=0), 20_000))]
    assert mean(gaps) == pytest.approx(1 / 50, rel=0.03)
    assert stdev(gaps) == pytest.approx(1 / 50, rel=0.03)


def test_concurrency_is_held_and_each_request_is_sent_once():
    flying, seen = set(), []

    async def send(body):
        flying.add(body)
        seen.append(len(flying))
        await asyncio.sleep(0)
        flying.remove(body)
        return body

    assert sorted(asyncio.run(concurrently(send, range(10), 3))) == list(range(10))
    assert seen == [1, 2] + [3] * 8


def test_scheduled_requests_do_not_wait_for_earlier_ones():
    async def run():
        all_sent = asyncio.Barrier(5)

        async def send(body):
            await all_sent.wait()
            return body

        return await asyncio.wait_for(on_schedule(send, range(5), poisson(1000, 0)), 60)

    assert asyncio.run(run()) == [0, 1, 2, 3, 4]


def test_percentiles_interpolate():
    latencies = Latencies([4, 1, 3, 2])
    assert [latencies.percentile(p) for p in (0, 50, 100)] == [1, 2.5, 4]
    assert Latencies([7]).percentile(99) == 7
    assert [latencies.share_above(limit) for limit in (0, 3, 4)] == [1, 0.25, 0]


def test_figures_count_only_what_succeeded_and_goodput_only_what_was_in_time():
    answers = [
        answer(0, [1, 2, 3], tokens=3),
        answer(0, [3, 4], tokens=2),  # a late first token
        answer(1, [2, 10], tokens=5),  # 2 s a token, though four came in one event
        answer(1, [2], tokens=1, code="worker_lost"),
    ]
    summary = Summary(answers, Objective(first_token_seconds=2, token_seconds=1.5))
    assert summary.endings == {"ok": 3, "worker_lost": 1}
    assert (summary.token_rate, summary.request_rate, summary.goodput) == (1, 0.3, 0.1)
    assert summary.first_token.percentile(100) == 3
    assert summary.inter_token.percentile(100) == 8
    assert summary.per_token.percentile(100) == 2


def test_the_plot_is_well_formed_with_markup_in_its_title_and_a_run_that_failed():
    runs = {
        "good": Summary([answer(0, [1, 2, 3], tokens=3)]),
        "bad": Summary([answer(0, [1], tokens=0, code="hang")]),
    }
    svg = ElementTree.fromstring(plot("<a> & b", runs))
    assert {"<a> & b", "good", "bad"} <= {text.text for text in svg.findall(".//{*}text")}
    assert len(svg.findall(".//{*}polyline")) == 2


def test_one_long_gap_misses_the_objective_though_the_mean_meets_it():
    answers = [answer(0, [1, 2, 3, 4], tokens=4), answer(0, [1, 1, 1, 4], tokens=4)]
    assert Summary(answers, Objective(2, 1.5)).attainment == 1
    assert Summary(answers, Objective(2, 1.5, longest_gap_seconds=2)).attainment == 0.5
