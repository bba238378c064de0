"""KV is only a cache: hits, evictions, the host tier, preemption and a resume change no answer."""

import contextlib

import pytest

from tests.support.checkpoints import KV_BYTES_PER_TOKEN
from tests.support.choices import assert_choices_share_their_prompt
from tests.support.fleet import running_fleet
from tests.support.fleet_faults import BLOCK, assert_sound
from tests.support.fleet_processes import freeze, thaw
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy, greedy, random_prompt


def cached_tokens(answer):
    return answer.usage["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def decode_paused(fleet):
    """Its leader goes on reserving, so requests sent meanwhile will surely decode together."""
    [pid] = fleet.view(fleet.decode)["rankPids"]
    freeze(pid)
    try:
        yield
    finally:
        thaw(pid)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [({}, {}), ({"tensor_parallel": 2}, {"pipeline_parallel": 2})],
    ids=["equal", "unequal"],
)
def test_answers_are_the_same_cold_hit_partly_hit_and_restored_from_the_host(prefill, decode):
    pool = 20 * BLOCK
    with running_fleet(prefill, decode, kv_cache_tokens=pool, host_cache_tokens=4096) as fleet:

        def reuse(prompt):
            """The tokens that prefill did not compute, and the blocks that decode read."""
            before = fleet.metric("handoff_bytes_total")
            answer = fleet.complete(prompt, 8)
            fleet.assert_settled()
            assert_greedy(fleet.model, prompt, answer.tokens)
            moved = fleet.metric("handoff_bytes_total") - before
            return cached_tokens(answer), moved / (BLOCK * KV_BYTES_PER_TOKEN)

        prompt = random_prompt(10 * BLOCK + 5)
        assert reuse(prompt) == (0, 11)
        assert reuse(prompt) == (10 * BLOCK, 1)
        assert reuse(prompt[: 4 * BLOCK + 3] + random_prompt(2 * BLOCK)) == (4 * BLOCK, 3)

        for seed in range(2):  # each takes every block of both workers
            assert reuse(random_prompt(pool - 8, seed)) == (0, 20)
        for worker in (fleet.prefill, fleet.decode):
            assert fleet.view(worker)["hostBlocks"]["cached"] >= 10
        assert reuse(prompt) == (10 * BLOCK, 1)


@pytest.fixture(scope="module")
def uncached():
    settings = {"prefix_caching": False, "host_cache_tokens": 4096, "max_retries": 1}
    with running_fleet(kv_cache_tokens=4096, **settings) as fleet:
        yield fleet


def test_answers_are_the_same_with_the_prefix_cache_off(uncached):
    prompt = random_prompt(10 * BLOCK + 5)
    answers = [uncached.complete(prompt, 8) for _ in range(2)]

    assert [answer.tokens for answer in answers] == [greedy(uncached.model, prompt, 8)] * 2
    assert [cached_tokens(answer) for answer in answers] == [0, 0]
    uncached.assert_settled()


def test_choices_share_their_prompt_with_the_prefix_cache_off_and_leave_nothing_cached(uncached):
    assert_choices_share_their_prompt(uncached)
    until(lambda: not any(w["blocks"]["cached"] for w in uncached.status()["workers"]))


def test_aborting_a_preempted_request_releases_its_host_slots(uncached):
    fleet = uncached
    with decode_paused(fleet):
        older = fleet.send(random_prompt(1000), 3096).wait_for_tokens(1)
        younger = fleet.send(random_prompt(3000), 1096).wait_for_tokens(1)

    def host():
        return fleet.view(fleet.decode)["hostBlocks"]

    until(lambda: host()["cached"])
    with decode_paused(fleet):
        assert fleet.view(fleet.decode)["waiting"] == 1
        younger.cancel()
        until(lambda: host()["cached"] == 0)
        assert not older.done

    older.cancel()
    fleet.assert_settled()
    assert host()["free"] == host()["total"]
    assert_greedy(fleet.model, older.answer.prompt, older.answer.tokens[:100])
    assert_sound(fleet)


def test_a_seeded_sample_is_the_same_alone_in_a_batch_after_preemption_and_after_a_resume(uncached):
    fleet, prompt, length = uncached, random_prompt(100), 1500
    seeded = {"temperature": 0.9, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.1}
    alone = fleet.complete(prompt, length, **seeded).tokens
    assert alone[:20] != fleet.complete(prompt, 20, **seeded | {"seed": 8}).tokens

    with decode_paused(fleet):
        others = [fleet.send(random_prompt(30, n), 200, temperature=n / 4) for n in range(5)]
        batched = fleet.send(prompt, 200, **seeded).wait_for_tokens(1)
    assert batched.result().tokens == alone[:200]
    assert {call.result().code for call in others} == {"ok"}

    preemptions = fleet.metric("preemptions_total")
    with decode_paused(fleet):
        older = fleet.send(random_prompt(3800), 250).wait_for_tokens(1)
        preempted = fleet.send(prompt, 300, **seeded).wait_for_tokens(1)
    assert preempted.result().tokens == alone[:300]
    assert older.result().code == "ok"
    until(lambda: fleet.metric("preemptions_total") > preemptions)

    resumed = fleet.send(prompt, length, **seeded).wait_for_tokens(5)
    fleet.restart(fleet.decode)
    assert resumed.result().tokens == alone
    assert fleet.metric("retries_total") == 1
    assert_sound(fleet)
