"""With `maxRetries`, a client sees a pause and nothing else."""

import pytest

from pd_engine.protocol import messages as m
from tests.support.fleet_faults import (
    assert_ended,
    assert_right,
    new_prompt,
    scenario,
    tapped_fleet,
)
from tests.support.fleet_processes import freeze
from tests.support.fleet_waiting import until

pytestmark = pytest.mark.timers

MAX_TOKENS = 40
SEEDED = {"temperature": 1, "seed": 7, "frequency_penalty": 0.5, "repetition_penalty": 1.2}


@pytest.fixture(scope="module", params=["Tcp", pytest.param("Nixl", marks=pytest.mark.soak)])
def shared(request):
    with tapped_fleet(transport=request.param, max_retries=2, peer_seconds=3) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def pause_in_mid_stream(fleet, prompt, **parameters):
    """The client has exactly ten tokens, whatever the worker has gone on to compute."""
    steps = iter(range(2, MAX_TOKENS + 1))
    trap = fleet.decode.tap.up.pause_at(m.Tokens, lambda _: next(steps) > 10)
    call = fleet.send(prompt, MAX_TOKENS, **parameters)
    trap.wait()
    return call.wait_for_tokens(10)


def events(fleet, answer, name):
    return [event["detail"] for event in fleet.timeline(answer)["events"] if event["event"] == name]


def assert_resumed(fleet, answer, after):
    assert_right(fleet, answer)
    assert len(answer.tokens) == MAX_TOKENS
    assert fleet.decode.tap.down.seen(m.Reserve)[-1].data.generated == answer.tokens[:after]


def test_a_stream_outlives_its_killed_worker(fleet):
    """The longer handoff after a resume is committed."""
    call = pause_in_mid_stream(fleet, new_prompt(100))
    fleet.restart(fleet.decode)
    assert_resumed(fleet, call.result(), after=10)
    [why] = events(fleet, call.answer, "retried")
    assert why.startswith("worker_lost")


def test_a_stream_outlives_its_frozen_worker(fleet):
    call = pause_in_mid_stream(fleet, new_prompt(100))
    fleet.decode.freeze()
    fleet.wait_lost(fleet.decode)
    assert len(call.answer.tokens) == 10
    fleet.decode.thaw()
    assert_resumed(fleet, call.result(), after=10)


def test_a_seeded_sample_with_penalties_is_the_same_after_a_resume(fleet):
    prompt = new_prompt(100)
    call = pause_in_mid_stream(fleet, prompt, **SEEDED)
    fleet.decode.tap.reset()
    resumed = call.result()
    assert len(events(fleet, resumed, "retried")) == 1
    undisturbed = fleet.complete(prompt, MAX_TOKENS, stream=True, **SEEDED)
    assert (resumed.tokens, resumed.text) == (undisturbed.tokens, undisturbed.text)
    assert resumed.tokens != fleet.complete(prompt, MAX_TOKENS).tokens


def test_a_stream_outlives_a_failed_transfer(fleet):
    call = fleet.stall_transfer()
    fleet.prefill.relays[0].reset()
    fleet.heal()
    assert_right(fleet, call.result())
    [why] = events(fleet, call.answer, "retried")
    assert why.startswith("kv_transfer_failed")


def two_telling_tokens(fleet):
    """A prompt and its answer, whose second token differs from the first and adds whole text."""
    for _ in range(50):
        prompt = new_prompt(400)
        one, two = (fleet.complete(prompt, count, cache_salt="calm") for count in (1, 2))
        if len(set(two.tokens)) == 2 and two.text.isascii() and two.text != one.text:
            return prompt, two
    pytest.fail("no prompt has such an answer")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["max_tokens", "stop_token_ids", "stop"])
def test_an_answer_that_ends_on_token_two_ends_alike_after_a_resume(fleet, ending, stream):
    """The transfer fails after token 1, so the two tokens come from different attempts."""
    prompt, two = two_telling_tokens(fleet)
    body = {"max_tokens": 8, "stream": stream}
    body[ending] = {"max_tokens": 2, "stop_token_ids": two.tokens[1:], "stop": two.text}[ending]

    lane = fleet.prefill.relays[0].down
    lane.hold(after=50_000)
    call = fleet.send(prompt, **body)
    until(lambda: lane.waiting and fleet.prefill.tap.up.seen(m.Chunk)[-1].sample)
    fleet.prefill.relays[0].reset()
    fleet.heal()
    resumed, undisturbed = call.result(), fleet.complete(prompt, **body)
    assert len(events(fleet, resumed, "retried")) == 1
    assert (resumed.tokens, resumed.text) == (undisturbed.tokens, undisturbed.text)
    assert resumed.usage["completion_tokens"] == undisturbed.usage["completion_tokens"] == 2


def test_a_request_stops_at_its_retry_limit_with_its_first_error(fleet):
    tap = fleet.decode.tap
    call = fleet.stall_transfer()
    traps = [tap.down.edit(m.Reserve, lambda _: tap.reset()) for _ in range(2)]
    fleet.prefill.relays[0].reset()
    assert_ended(fleet, call.result(), "kv_transfer_failed")
    assert all(trap.wait() for trap in traps)
    assert len(tap.down.seen(m.Reserve)) == 3


def test_a_worker_that_reaches_drain_seconds_passes_its_streams_on(fleet):
    """That is no retry. Its rank is frozen, so the stream cannot finish in time."""
    worker = fleet.restart(fleet.decode, drain_seconds=0.5, peer_seconds=60)
    fleet.wait_ready()
    commit = worker.tap.down.pause_at(m.Commit)
    call = fleet.send(new_prompt(100), MAX_TOKENS)
    commit.wait()
    freeze(fleet.view(worker)["rankPids"][0])
    worker.tap.down.resume()
    fleet.catch_up(worker)
    worker.pods[0].terminate()
    assert worker.pods[0].wait() == 0
    fleet.restart(worker, drain_seconds=None)
    assert_resumed(fleet, call.result(), after=1)
    assert events(fleet, call.answer, "requeued") == ["decode-0 is draining"]
    assert not events(fleet, call.answer, "retried")
