"""The choices of one request share a prefill, and a handoff for each decode worker.

The simulator's clients check every token against what a request of its own would have got.
"""

import pytest

from pd_engine.protocol import messages
from pd_engine.protocol.sampling import Sampling
from tests.sim import model
from tests.sim.coordinator import Client
from tests.sim.fleet import Fleet, spec
from tests.sim.run import settle
from tests.sim.world import World

PROMPT = [token % model.VOCABULARY for token in range(7, 7 + 202)]
TAIL = 2
"""The prompt's tokens after its last whole block, which every choice computes for itself."""
POOL = {"kvCacheTokens": 1024, "maxBatchTokens": 64, "maxBatchRequests": 64}

caching_on_and_off = pytest.mark.parametrize("caching", [True, False], ids=["cached", "uncached"])


def start(caching, prefill=(), decode=(), first_release_share=0, **sections):
    manifest = spec(
        POOL | dict(prefill), POOL | dict(decode), kvCache={"prefixCaching": caching}, **sections
    )
    fleet = Fleet(World(0), manifest)
    fleet.first_release_share = first_release_share
    return fleet.start()


def ask(fleet, n, max_tokens=6, **sampling):
    name = f"request-{next(fleet.world.ids)}"
    choices = [
        Client(name, PROMPT, Sampling(max_tokens=max_tokens, choice=i, **sampling), key=(name, i))
        for i in range(n)
    ]
    fleet.coordinators[0].submit(*choices)
    return choices


def answer(fleet, *args, **named):
    choices = ask(fleet, *args, **named)
    settle(fleet, choices)
    return [choice.ending for choice in choices]


def computed(fleet, role):
    workers = (worker for worker in fleet.all_workers.values() if worker.role == role)
    return sum(worker.core.serving.scheduler.prompt_tokens for worker in workers)


def handoffs(fleet):
    return fleet.world.reached["event committed"]


@caching_on_and_off
def test_sixteen_choices_have_one_prefill_and_one_handoff(caching):
    fleet = start(caching, {"replicas": 2}, {"replicas": 2, "tensorParallel": 2})
    assert answer(fleet, 16) == ["length"] * 16
    assert computed(fleet, "prefill") == len(PROMPT)
    assert (handoffs(fleet), computed(fleet, "decode")) == (1, 15 * TAIL)


@caching_on_and_off
def test_more_choices_than_a_worker_holds_have_a_handoff_for_each_decode_worker(caching):
    fleet = start(caching, {"replicas": 2}, {"replicas": 3, "maxBatchRequests": 4})
    assert answer(fleet, 40, max_tokens=20) == ["length"] * 40
    assert computed(fleet, "prefill") == len(PROMPT) + 2 * TAIL
    assert (handoffs(fleet), computed(fleet, "decode")) == (3, 37 * TAIL)


def test_very_many_choices_spread_over_idle_workers_though_one_has_room():
    fleet = start(True, decode={"replicas": 2})
    assert answer(fleet, 50) == ["length"] * 50
    assert handoffs(fleet) == 2


@caching_on_and_off
def test_choices_of_one_token_share_a_prefill_and_need_no_handoff(caching):
    fleet = start(caching, {"replicas": 2, "maxBatchRequests": 4})
    assert answer(fleet, 4, max_tokens=1) == ["length"] * 4
    assert computed(fleet, "prefill") == len(PROMPT) + 3 * TAIL
    assert (handoffs(fleet), computed(fleet, "decode")) == (0, 0)


@caching_on_and_off
def test_the_prompt_is_not_computed_again_when_its_carrier_stops_at_the_first_token(caching):
    fleet = start(caching, {"replicas": 2})
    first = model.answer(fleet.workers[0].weights, PROMPT, Sampling(max_tokens=1))
    assert answer(fleet, 4, stop_tokens=tuple(first))[0] == "stop"
    assert computed(fleet, "prefill") + computed(fleet, "decode") == len(PROMPT) + 3 * TAIL
    assert handoffs(fleet) == 1


@caching_on_and_off
def test_an_adaptive_decode_worker_computes_the_prompt_once_too(caching):
    fleet = start(caching, {"replicas": 0}, routing={"disaggregation": "Adaptive"})
    assert answer(fleet, 8) == ["length"] * 8
    assert computed(fleet, "decode") == len(PROMPT) + 7 * TAIL


@caching_on_and_off
def test_choices_that_lose_their_worker_resume_and_share_the_prompt_again(caching):
    fleet = start(caching, decode={"replicas": 2}, routing={"maxRetries": 1})
    choices = ask(fleet, 6, max_tokens=40)
    assert fleet.world.run_until(lambda: all(len(each.tokens) > 8 for each in choices), 5)
    next(worker for worker in fleet.role("decode") if worker.core.serving.sequences.live).die(137)
    settle(fleet, choices)
    assert [choice.ending for choice in choices] == ["length"] * 6
    assert fleet.world.reached["event retried"] == 6
    assert computed(fleet, "prefill") == len(PROMPT) + 6 * TAIL


@caching_on_and_off
def test_choices_that_outgrow_the_cache_are_preempted_and_all_finish(caching):
    fleet = start(caching, decode={"kvCacheTokens": 280, "hostCacheTokens": 64})
    assert answer(fleet, 8, max_tokens=60) == ["length"] * 8
    assert fleet.role("decode")[0].core.serving.sequences.preemptions


def test_choices_do_not_time_out_behind_a_prefill_that_outlasts_queue_seconds():
    fleet = start(False, {"maxBatchTokens": 2})
    fleet.role("prefill")[0].ranks[0].slowness = 10
    started = fleet.world.now
    assert answer(fleet, 4) == ["length"] * 4
    assert fleet.world.now - started > fleet.spec.timeouts.queue_seconds


def test_after_an_eviction_only_one_choice_computes_the_prompt_again():
    fleet = start(False)
    [decode] = fleet.role("decode")
    serving = decode.core.serving
    commit, device = serving.imports.commit, serving.block_manager.device

    def commit_and_evict(sequence, token):
        commit(sequence, token)
        device.withdraw(sequence.hashes)

    serving.imports.commit = commit_and_evict
    assert answer(fleet, 8) == ["length"] * 8
    assert computed(fleet, "decode") == len(PROMPT) + 6 * TAIL


@pytest.mark.parametrize(("caching", "expected"), [(True, 1), (False, 4)])
def test_workers_of_the_first_release_share_only_through_their_prefix_cache(caching, expected):
    fleet = start(caching, first_release_share=1)
    assert answer(fleet, 4) == ["length"] * 4
    assert handoffs(fleet) == expected


def test_without_prefix_caching_two_requests_share_nothing():
    fleet = start(False)
    both = ask(fleet, 2) + ask(fleet, 2)
    settle(fleet, both)
    assert (handoffs(fleet), computed(fleet, "prefill")) == (2, 2 * len(PROMPT))
    log = fleet.role("decode")[0].message_log
    assert sum(isinstance(message, messages.Unshare) for _, message in log) == 2
