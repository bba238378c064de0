"""Faults that strike one rank of several. A worker has one fate.

Both pools start with two pipeline stages, so decode's rank 1 reads through relay 1 and no other.
"""

import contextlib
import threading
import time

import pytest
from msgspec.structs import replace

from pd_engine.protocol import messages as m
from tests.support.checkpoints import KV_BYTES_PER_TOKEN, KV_HEADS, LAYERS
from tests.support.fleet_faults import (
    BLOCK,
    POOL_TOKENS,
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

pytestmark = pytest.mark.timers

STAGES = {"tensor_parallel": 1, "pipeline_parallel": 2}


@pytest.fixture(scope="module", params=["Nixl", pytest.param("Tcp", marks=pytest.mark.soak)])
def shared(request):
    settings = {"verify_checksums": True, "host_cache_tokens": 2 * POOL_TOKENS, **STAGES}
    with tapped_fleet(transport=request.param, **settings) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def stall_the_second_rank(fleet):
    """The first has read all that it was asked to."""
    first = fleet.prefill.relays[0].down
    target = first.forwarded + 120 * KV_BYTES_PER_TOKEN * 2 // LAYERS
    call = fleet.stall_transfer(rank=1, length=120)
    until(lambda: first.forwarded >= target)
    fleet.catch_up(fleet.decode)
    assert not fleet.decode.tap.up.seen(m.TransferEnded)
    return call


def test_a_commit_waits_for_the_slowest_ranks_read(fleet):
    """The worker's ranks go on stepping together in the meantime."""
    call = stall_the_second_rank(fleet)
    fleet.assert_computes(fleet.decode, new_prompt(50), 8)
    assert not fleet.decode.tap.down.seen(m.Commit)
    fleet.heal()
    assert_right(fleet, call.result())


def test_one_ranks_cut_data_link_fails_the_request_on_all(fleet):
    """One read has failed beside one that is done."""
    call = stall_the_second_rank(fleet)
    fleet.prefill.relays[1].reset()
    assert_ended(fleet, call.result(), "kv_transfer_failed")
    assert "from rank 1 " in call.answer.error["message"]
    assert not fleet.decode.tap.down.seen(m.Commit)


@pytest.mark.soak
def test_one_ranks_silent_data_link_times_the_request_out(fleet):
    fleet.wait_ready(fleet.restart(fleet.decode, transfer_seconds=3))
    assert_right(fleet, fleet.complete(new_prompt(20), 2))
    first, second = fleet.prefill.relays
    target = first.down.forwarded + 120 * KV_BYTES_PER_TOKEN * 2 // LAYERS
    dropped = second.up.dropped
    second.cut()
    assert_ended(fleet, fleet.send(new_prompt(120), 8).result(), "kv_transfer_timeout")
    assert first.down.forwarded >= target
    assert second.up.dropped > dropped
    fleet.assert_computes(fleet.decode, new_prompt(50), 8)
    assert not fleet.decode.tap.down.seen(m.Commit, fleet.last_attempt())
    if fleet.settings["transport"] == "Nixl":
        assert fleet.blocks(fleet.decode)["quarantined"] == 8
    second.heal()
    second.reset()  # As the kernel would, which never sees this cut.
    assert_sound(fleet)
    fleet.restart(fleet.decode, transfer_seconds=60)


def test_one_ranks_failed_read_frees_nothing_while_anothers_is_out(fleet):
    first, second = fleet.prefill.relays
    first.down.hold(after=1000)
    call = fleet.stall_transfer(rank=1, length=120)
    until(lambda: first.down.waiting)
    first.reset()
    assert_ended(fleet, call.result(), "kv_transfer_failed")
    fleet.assert_computes(fleet.decode, new_prompt(50), 8)
    assert fleet.blocks(fleet.decode)["quarantined"] == 8
    assert not fleet.decode.tap.up.seen(m.TransferEnded)
    second.heal()
    assert until(lambda: fleet.decode.tap.up.seen(m.TransferEnded)) == [
        m.TransferEnded(fleet.last_attempt(), False)
    ]


def test_a_restore_from_the_host_holds_its_blocks_until_every_rank_has_done_it(fleet):
    prompt = new_prompt(400)
    for each in (prompt, new_prompt(POOL_TOKENS - BLOCK)):  # The second pushes out the first.
        assert_right(fleet, fleet.complete(each, 2))
    fleet.assert_settled()
    freeze(fleet.view(fleet.decode)["rankPids"][1])
    call = fleet.send([*prompt, 7], 8)
    until(lambda: fleet.view(fleet.decode)["hostBlocks"]["held"])
    call.cancel()
    attempt = fleet.last_attempt()
    assert fleet.reply_to(fleet.decode, attempt).outcome is m.ReplyOutcome.ABORTED
    fleet.catch_up(fleet.decode)
    assert not fleet.decode.tap.up.seen(m.Reserved, attempt)
    assert fleet.blocks(fleet.decode)["held"] >= 400 // BLOCK

    fleet.heal()
    assert_right(fleet, fleet.complete([*prompt, 7], 8))
    assert fleet.decode.tap.up.seen(m.Reserved)[-1].cached_tokens == 400


def test_a_wrong_length_is_refused_before_any_rank_reads(fleet):
    assert_right(fleet, fleet.complete(new_prompt(20), 2))
    forwarded = [relay.down.forwarded for relay in fleet.prefill.relays]
    trap = fleet.decode.tap.down.edit(m.Chunk, lambda chunk: replace(chunk, end=112))
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "kv_handoff_mismatch")
    assert trap.wait().end == 100
    fleet.assert_settled()
    for relay, before in zip(fleet.prefill.relays, forwarded, strict=True):
        assert relay.down.forwarded - before < 1000


@contextlib.contextmanager
def slowed(pid):
    """The process runs for a quarter of the time. Yields the list of its pauses."""
    pauses, stop = [], threading.Event()

    def throttle():
        while not stop.wait(0.01):
            freeze(pid)
            pauses.append(time.sleep(0.03))
            thaw(pid)

    thread = threading.Thread(target=throttle)
    thread.start()
    try:
        yield pauses
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(("role", "stage"), [("decode", 0), ("decode", 1), ("prefill", 1)])
def test_a_slow_pipeline_stage_changes_no_answer(fleet, role, stage):
    with slowed(fleet.view(getattr(fleet, role))["rankPids"][stage]) as pauses:
        answers = fleet.complete_all([new_prompt(10 + 7 * each) for each in range(24)], 24)
    assert len(pauses) > 1
    for answer in answers:
        assert_right(fleet, answer)


def test_an_abort_storm_on_a_full_pipelined_worker_leaks_nothing(fleet):
    storm(fleet, requests=36, longest_prompt=200, max_tokens=150)
    assert any(
        status.blocks.held == status.blocks.total for status in fleet.decode.tap.up.seen(m.Status)
    )


def freeze_in_mid_stream(fleet, rank):
    """One request is committed, and another reserved, just after one of decode's ranks froze."""
    commit = fleet.decode.tap.down.pause_at(m.Commit)
    calls = [fleet.send(new_prompt(100), 50)]
    commit.wait()
    calls.append(fleet.send(new_prompt(100), 50))
    until(lambda: fleet.view(fleet.decode)["routes"] == 2)
    freeze(fleet.view(fleet.decode)["rankPids"][rank])
    fleet.decode.tap.down.resume()
    for call in calls:
        assert_ended(fleet, call.result(), "worker_lost")


def test_more_ranks_than_kv_heads_decode_rightly_until_one_freezes_in_a_collective(fleet):
    """With more ranks than KV heads. `peerSeconds` is long, so only the watchdog can tell."""
    wide = {"tensor_parallel": KV_HEADS + 1, "pipeline_parallel": 1, "stall_seconds": 8}
    fleet.wait_ready(fleet.restart(fleet.decode, **wide))
    for answer in fleet.complete_all([new_prompt(length) for length in (1, 16, 17, 300)], 8):
        assert_right(fleet, answer)

    freeze_in_mid_stream(fleet, 2)
    assert fleet.decode.pods[0].wait() == 1
    assert fleet.decode.pods[0].last_words.startswith("StepStalled: ")
    fleet.restart(fleet.decode, stall_seconds=60, peer_seconds=3, pod_count=2, **STAGES)


def test_a_frozen_rank_ends_its_worker_though_the_leader_lives(fleet):
    """The rank is in another pod, which follows its leader once it thaws."""
    if len(fleet.decode.pods) == 1:
        fleet.wait_ready(fleet.restart(fleet.decode, peer_seconds=3, pod_count=2))
    freeze_in_mid_stream(fleet, 1)
    first, second = fleet.decode.pods
    assert first.wait() == 1
    assert first.last_words == "RankLost: rank 1 was lost: silent for 3 s"
    second.thaw()
    assert second.wait() == 1
    fleet.restart(fleet.decode, peer_seconds=60, pod_count=1)


@pytest.mark.soak
def test_a_prefill_rank_that_freezes_while_it_is_read_ends_its_worker(fleet):
    """Its leader kills it, which also ends the read."""
    fleet.wait_ready(fleet.restart(fleet.prefill, peer_seconds=3))
    call = stall_the_second_rank(fleet)
    freeze(fleet.view(fleet.prefill)["rankPids"][1])
    assert_ended(fleet, call.result(), "worker_lost")
    assert fleet.prefill.pods[0].wait() == 1
    assert fleet.prefill.pods[0].last_words == "RankLost: rank 1 was lost: silent for 3 s"
    fleet.heal()
    fleet.restart(fleet.prefill, peer_seconds=60)
