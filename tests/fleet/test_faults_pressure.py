"""Full pools, and clients that leave or stop reading. No timer fires in these fleets."""

import contextlib
import http.client
import json
import socket

import pytest

from pd_engine.protocol import messages as m
from tests.support.fleet import MODEL_NAME, Fleet
from tests.support.fleet_faults import (
    BLOCK,
    POOL_TOKENS,
    SMALL_POOLS,
    assert_ended,
    assert_right,
    assert_sound,
    new_prompt,
    scenario,
    storm,
    tapped_fleet,
)
from tests.support.fleet_processes import freeze, thaw
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy
from tests.support.relay_tap import Tap


@pytest.fixture(scope="module", params=["Nixl", pytest.param("Tcp", marks=pytest.mark.soak)])
def shared(request):
    with tapped_fleet(transport=request.param) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def test_blocks_are_not_given_to_an_import_while_a_queued_step_can_write_them(fleet):
    """The rank is frozen with the first request's steps in its queue."""
    tap, [rank] = fleet.decode.tap, fleet.view(fleet.decode)["rankPids"]
    commit = tap.down.pause_at(m.Commit)
    first = fleet.send(new_prompt(700), 8)
    attempt = commit.wait().attempt
    freeze(rank)
    tap.down.resume()
    fleet.catch_up(fleet.decode)
    first.cancel()
    assert fleet.reply_to(fleet.decode, attempt).outcome is m.ReplyOutcome.ABORTED

    second = fleet.send(new_prompt(700), 8)
    until(lambda: fleet.status()["requests"]["queued"] == 1)
    fleet.catch_up(fleet.decode)
    assert fleet.blocks(fleet.decode)["held"] >= 700 // 16
    assert len(tap.up.seen(m.Reserved)) == 1
    thaw(rank)
    assert_right(fleet, second.result())


def test_a_storm_of_long_prompts_and_cancels_wedges_nothing(fleet):
    storm(fleet, requests=60, longest_prompt=900, max_tokens=40)
    assert fleet.health() == 200


def test_more_choices_than_the_pool_holds_each_get_their_own_answer(fleet):
    answers = fleet.complete_all([new_prompt(300) for _ in range(4)], 8, n=3, stream=False)
    for answer in answers:
        choices = answer.events[0]["choices"]
        assert [(each["index"], len(each["token_ids"])) for each in choices] == [
            (index, 8) for index in range(3)
        ]
        for choice in choices:
            assert_greedy(fleet.model, answer.prompt, choice["token_ids"])
    handed_over, joined = (fleet.decode.tap.down.seen(kind) for kind in (m.Commit, m.Generate))
    attempts = [message.attempt for message in handed_over + joined]
    assert len(attempts) == len(set(attempts)) == 4 * 3
    assert len(handed_over) >= 4 and joined


def test_answers_of_one_and_two_tokens_fit_at_the_edge_of_the_pool(fleet):
    """One token needs no decode worker."""
    for max_tokens in (1, 2):
        for stream in (False, True):
            prompt = new_prompt(POOL_TOKENS - max_tokens)
            assert_right(fleet, fleet.complete(prompt, max_tokens, stream=stream))
        assert len(fleet.decode.tap.down.seen(m.Reserve)) == 2 * (max_tokens - 1)


def test_a_client_that_stops_reading_is_aborted_and_slows_nobody(fleet):
    body = {
        "model": MODEL_NAME,
        "prompt": new_prompt(8),
        "stream": True,
        "n": 64,
        "max_tokens": 200,
    }
    body |= {"logprobs": 20, "ignore_eos": True}
    cancelled = fleet.metric("requests_total", code="cancelled")
    tokens = fleet.metric("tokens_total", kind="completion")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", fleet.port)) as deaf:
        deaf.sock = socket.socket()
        deaf.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        deaf.sock.connect(("127.0.0.1", fleet.port))
        deaf.request(
            "POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"}
        )
        until(lambda: fleet.decode.tap.up.seen(m.Tokens))
        assert_right(fleet, fleet.complete(new_prompt(100), 8))
        until(lambda: fleet.metric("requests_total", code="cancelled") > cancelled, every=0.2)
        fleet.assert_settled()
    assert fleet.metric("tokens_total", kind="completion") - tokens < 64 * 200


def test_workers_free_everything_when_their_coordinator_is_killed(fleet):
    """With requests decoding, reading, reserved and queued. They keep their caches."""
    [rank] = fleet.view(fleet.decode)["rankPids"]
    commit = fleet.decode.tap.down.pause_at(m.Commit)
    decoding = fleet.send(new_prompt(100), 50)
    commit.wait()
    freeze(rank)
    fleet.decode.tap.down.resume()
    reading = fleet.send(new_prompt(400), 8).wait_for_tokens(1)
    prefill = fleet.prefill.tap.down.pause_at(m.Prefill)
    reserved = fleet.send(new_prompt(300), 8)
    prefill.wait()
    queued = fleet.send(new_prompt(600), 8)
    until(lambda: fleet.status()["requests"] == {"queued": 1, "active": 3})

    fleet.coordinator.kill()
    for call in (decoding, reading, reserved, queued):
        assert_ended(fleet, call.result(), "broken")
    fleet.start_coordinator()
    fleet.wait_ready()
    until(lambda: fleet.blocks(fleet.decode)["quarantined"])
    assert fleet.blocks(fleet.prefill)["held"] == 0
    fleet.heal()
    answer = fleet.complete(decoding.answer.prompt, 8)
    assert_right(fleet, answer)
    assert answer.usage["prompt_tokens_details"]["cached_tokens"] == 96
    assert fleet.decode.tap.up.seen(m.Reserved)[-1].cached_tokens == 96


@pytest.fixture(scope="module")
def two_coordinators():
    """They share one worker of each role, whose taps are given by role, then by coordinator."""
    settings = SMALL_POOLS | {"secret": "", "transport": "Tcp"}
    with contextlib.ExitStack() as stack:
        one, two = (stack.enter_context(Fleet(**settings)) for _ in range(2))
        taps = {
            role: [stack.enter_context(Tap(each.link_port)) for each in (one, two)]
            for role in ("prefill", "decode")
        }
        for role, pair in taps.items():
            worker = one.start_worker(role, coordinators=",".join(tap.address for tap in pair))
            two.workers[worker.name] = worker
        yield one, two, taps


def test_requests_that_reach_two_tiny_pools_in_opposite_orders_do_not_deadlock(two_coordinators):
    """Two coordinators see the same room, and each pool holds one request."""
    one, two, taps = two_coordinators
    one.wait_ready()
    two.wait_ready()
    taps["prefill"][0].down.log.clear()

    # Left to itself, the first would reach prefill first, and the second decode.
    slow_to_decode = taps["decode"][0].down.pause_at(m.Reserve)
    slow_to_prefill = taps["prefill"][1].down.pause_at(m.Prefill)
    first = one.send(new_prompt(900), 8)
    slow_to_decode.wait()
    second = two.send(new_prompt(900), 8)
    slow_to_prefill.wait()
    taps["decode"][0].heal()
    until(lambda: one.view(one.decode)["waiting"] == 1)
    assert not taps["prefill"][0].down.seen(m.Prefill)

    taps["prefill"][1].heal()
    assert_right(one, first.result())
    assert_right(two, second.result())
    assert_sound(one)
    two.assert_settled()


def test_a_coordinators_death_leaves_another_coordinators_requests_alone(two_coordinators):
    """Each has a request that holds blocks on both workers."""
    one, two, taps = two_coordinators
    calls = []
    for each, tap in zip((one, two), taps["prefill"], strict=True):
        each.wait_ready()
        release = tap.down.pause_at(m.Release)
        calls.append(each.send(new_prompt(10 * BLOCK - 8), 8))
        release.wait()

    def held():
        return [two.view(worker)["blocks"]["held"] for worker in (two.prefill, two.decode)]

    until(lambda: held() == [20, 20])
    one.coordinator.kill()
    assert_ended(one, calls[0].result(), "broken")
    until(lambda: held() == [10, 10])
    taps["prefill"][1].heal()
    assert_right(two, calls[1].result())
    assert_sound(two)
    one.start_coordinator()
