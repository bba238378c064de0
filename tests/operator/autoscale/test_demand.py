"""Loads whose cost does not follow from the number and the lengths of the latest requests."""

import pytest

from pd_admin.fleet import FleetView
from pd_admin.load import WINDOW_SECONDS, LoadView, PoolLoad, StepTime, Traffic
from pd_operator.api.manifest import parse_spec
from pd_operator.autoscale.demand import measure
from pd_operator.autoscale.forecast import Forecast
from tests.support.loaded_world import DECODE, LIMITS, PREFILL

SPEC = parse_spec({"model": {"name": "m"}, "autoscaling": {}})
QUIET = [0] * WINDOW_SECONDS


def forecast(arrivals, output, cached=0, prefill=PREFILL):
    """Each prompt has 900 tokens to compute, and `output` tokens are made in each second."""
    tokens = [count * (900 + cached) for count in arrivals]
    traffic = Traffic(
        requests=arrivals,
        unread=QUIET,
        prompt_tokens=tokens,
        started=arrivals,
        started_tokens=tokens,
        cached_tokens=[count * cached for count in arrivals],
        output_tokens=[output] * WINDOW_SECONDS,
        context_tokens=[output * 1000] * WINDOW_SECONDS,
    )
    prompts = [(1000, sum(arrivals))] * any(arrivals)
    load = LoadView(traffic=traffic, prompts=prompts, prefill=prefill, decode=DECODE)
    return Forecast.of(SPEC, SPEC.autoscaling, FleetView(workers=[], load=load), 60)


@pytest.mark.parametrize("cached", [0, 100_000])
def test_prefill_is_sized_for_the_attention_to_a_cached_prefix(cached):
    def step(tokens, cached):
        attended = tokens * (cached + tokens / 2)
        seconds = 0.005 + tokens * 3e-5 + attended * 1e-9
        return StepTime(prompts=True, steps=32, tokens=tokens, attended=attended, seconds=seconds)

    steps = [step(tokens, start) for tokens in (200, 900, 8000) for start in (0, 50_000)]
    pools = forecast([40] * WINDOW_SECONDS, 40, cached, PoolLoad(steps=steps, **LIMITS)).pools
    assert pools["prefill"].busy_workers == pytest.approx(40 * step(900, cached).seconds, rel=0.01)


@pytest.mark.parametrize("arrivals", [QUIET, [*QUIET[1:], 10]], ids=["none", "a few"])
def test_long_answers_keep_their_workers_and_are_not_charged_to_new_requests(arrivals):
    predicted = forecast(arrivals, output=5000)
    assert None not in predicted.pools.values()
    assert [predicted.needed(role, 8) for role in ("prefill", "decode")] == [1, 3]


def test_the_output_of_a_burst_that_has_passed_is_not_charged_to_the_requests_after_it():
    """Answers have 100 tokens, and come 10 s after their requests."""
    arrivals = [10] * (WINDOW_SECONDS - 40) + [50] * 10 + [10] * 30
    output = [100 * count for count in [10] * 10 + arrivals[:-10]]
    traffic = dict.fromkeys(("requests", "prompt_tokens", "started", "started_tokens"), arrivals)
    traffic = Traffic(**traffic, unread=QUIET, output_tokens=output)
    asked = measure(LoadView(traffic=traffic, prompts=[(1, 1)]), 30, 60)
    assert asked.answer_tokens == pytest.approx(100)


def answer_tokens(finished_tokens, output_tokens):
    """Ten requests start and ten end in each second."""
    steady = [10] * len(finished_tokens)
    counts = ("requests", "prompt_tokens", "started", "started_tokens", "finished")
    traffic = Traffic(
        **dict.fromkeys(counts, steady),
        unread=[0] * len(steady),
        finished_tokens=finished_tokens,
        output_tokens=output_tokens,
    )
    return measure(LoadView(traffic=traffic, prompts=[(1, 1)]), 30, 60).answer_tokens


def test_a_few_long_answers_that_end_together_hardly_move_the_mean_length():
    assert answer_tokens([1000] * 570 + [1200] * 30, [1000] * 600) < 106


def test_answers_that_have_grown_count_before_any_of_them_has_ended():
    assert answer_tokens([1000] * 600, [1000] * 570 + [2000] * 30) == pytest.approx(200)
