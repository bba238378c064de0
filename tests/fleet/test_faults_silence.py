"""Freezes and cut links, which only a timer can notice."""

import time

import pytest

from pd_engine.protocol import messages as m
from tests.support.fleet_faults import (
    BLOCK,
    POOL_TOKENS,
    assert_ended,
    assert_right,
    new_prompt,
    scenario,
    tapped_fleet,
)
from tests.support.fleet_waiting import until

pytestmark = pytest.mark.timers

PEER_SECONDS, TRANSFER_SECONDS = 3, 2

with_one_transport = pytest.mark.parametrize("shared", ["Nixl"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=["Nixl", "Tcp"])
def shared(request):
    timeouts = {"peer_seconds": PEER_SECONDS, "transfer_seconds": TRANSFER_SECONDS}
    with tapped_fleet(transport=request.param, replace_seconds=600, **timeouts) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def can_cancel(fleet):
    """Closing a socket ends a TCP read for good. Nothing but its source can end one of NIXL's."""
    return fleet.settings["transport"] == "Tcp"


def test_a_read_that_never_ends_times_out_while_others_decode(fleet):
    """Its chunks and a commit, sent after the timeout, bring nothing back."""
    started = time.monotonic()
    call = fleet.stall_transfer()
    attempt = fleet.last_attempt()
    fleet.assert_computes(fleet.decode, new_prompt(100), 50)
    assert_ended(fleet, call.result(), "kv_transfer_timeout")
    assert time.monotonic() - started >= TRANSFER_SECONDS
    for late in (*fleet.decode.tap.down.seen(m.Chunk, attempt), m.Commit(attempt, 7)):
        fleet.decode.tap.down.inject(late)
    fleet.assert_computes(fleet.decode, new_prompt(100), 50)
    [reply] = fleet.decode.tap.up.seen(m.Reply, attempt)
    assert reply.outcome is m.ReplyOutcome.FAILED
    if not can_cancel(fleet):
        assert fleet.blocks(fleet.decode)["quarantined"]
        assert not fleet.decode.tap.up.seen(m.TransferEnded, attempt)
        assert fleet.health() == 503
        fleet.heal()
    assert until(lambda: fleet.decode.tap.up.seen(m.TransferEnded, attempt)) == [
        m.TransferEnded(attempt, False)
    ]


def test_prefill_that_thaws_after_every_timeout_overwrites_nothing(fleet):
    """Decode fills with another prompt, whose cached KV must still be right afterwards."""
    assert_right(fleet, fleet.complete(new_prompt(20), 2))
    [relay] = fleet.prefill.relays
    relay.up.hold()
    call = fleet.send(new_prompt(400), 8).wait_for_tokens(1)
    until(lambda: relay.up.waiting)
    fleet.prefill.freeze()
    relay.heal()  # The reads now wait in the frozen rank's socket.
    assert_ended(fleet, call.result(), "kv_transfer_timeout", "worker_lost")
    assert fleet.wait_lost(fleet.prefill) == f"silent for {PEER_SECONDS} s"
    assert fleet.health() == 503

    if can_cancel(fleet):
        fleet.assert_settled()
    quarantined = fleet.blocks(fleet.decode)["quarantined"]
    assert bool(quarantined) != can_cancel(fleet)
    prompt = new_prompt(POOL_TOKENS - (quarantined + 1) * BLOCK)
    fleet.assert_computes(fleet.decode, prompt, 4)

    forwarded = relay.down.forwarded
    fleet.prefill.thaw()
    fleet.wait_ready()
    fleet.assert_settled()
    assert can_cancel(fleet) or relay.down.forwarded > forwarded + 100_000
    assert_right(fleet, fleet.complete([*prompt, 7], 8))
    assert fleet.decode.tap.up.seen(m.Reserved)[-1].cached_tokens == len(prompt)


def test_decode_that_thaws_and_reads_another_prompts_kv_never_uses_it(fleet):
    """Its read reaches prefill only after the blocks have been reused."""
    assert_right(fleet, fleet.complete(new_prompt(20), 2))
    [relay] = fleet.prefill.relays
    relay.up.hold()
    call = fleet.send(new_prompt(100), 8).wait_for_tokens(1)
    until(lambda: relay.up.waiting)
    fleet.decode.freeze()
    assert_ended(fleet, call.result(), "worker_lost", "kv_transfer_timeout")
    fleet.wait_lost(fleet.decode)
    fleet.assert_computes(fleet.prefill, new_prompt(POOL_TOKENS - 1), 1)

    forwarded = relay.down.forwarded
    relay.heal()
    until(lambda: relay.down.forwarded > forwarded + 30_000)
    fleet.decode.thaw()
    fleet.wait_ready()
    fleet.assert_settled()
    assert_right(fleet, fleet.complete(call.answer.prompt, 8))
    assert fleet.decode.tap.up.seen(m.Reserved)[-1].cached_tokens == 0


def side(relay, direction):
    return relay if direction == "both" else getattr(relay, direction)


@pytest.mark.parametrize("direction", ["up", "down", pytest.param("both", marks=pytest.mark.soak)])
def test_a_cut_data_link_fails_the_transfer_and_loses_no_worker(fleet, direction):
    assert_right(fleet, fleet.complete(new_prompt(20), 2))
    [relay] = fleet.prefill.relays
    dropped = relay.up.dropped + relay.down.dropped
    side(relay, direction).cut()
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "kv_transfer_timeout")
    assert relay.up.dropped + relay.down.dropped > dropped
    assert not fleet.prefill.tap.up.seen(m.Hello) + fleet.decode.tap.up.seen(m.Hello)
    relay.heal()
    relay.reset()  # As the kernel would, which never sees this cut.


@with_one_transport
@pytest.mark.parametrize(
    ("role", "direction"),
    [
        ("decode", "up"),
        ("prefill", "down"),
        pytest.param("decode", "down", marks=pytest.mark.soak),
        pytest.param("prefill", "up", marks=pytest.mark.soak),
        pytest.param("decode", "both", marks=pytest.mark.soak),
        pytest.param("prefill", "both", marks=pytest.mark.soak),
    ],
)
def test_a_cut_control_link_loses_the_worker_until_it_heals(fleet, role, direction):
    """The data link works throughout, and every byte of the KV crosses it."""
    worker = getattr(fleet, role)
    lane = worker.tap.up if role == "decode" else worker.tap.down
    severed = side(worker.tap, direction)

    def cut(message):
        severed.cut()
        return None if severed in (lane, worker.tap) else message

    trap = lane.edit(m.TransferEnded | m.Release, cut)
    answer = fleet.send(new_prompt(300), 8).result()
    assert trap.wait()
    assert_ended(fleet, answer, "worker_lost")
    assert f"silent for {PEER_SECONDS} s" in answer.error["message"]
    assert fleet.view(worker)["state"] == "Lost"
    assert fleet.health() == 503
    assert not fleet.decode.tap.down.seen(m.Commit)


@with_one_transport
def test_workers_let_go_of_a_frozen_coordinators_requests(fleet):
    """With requests decoding, exported and queued. It blames nobody for its own pause."""
    commit = fleet.decode.tap.down.pause_at(m.Commit)
    decoding = fleet.send(new_prompt(100), 900)
    commit.wait()
    fleet.decode.tap.up.pause_at(m.TransferEnded)
    fleet.decode.tap.down.resume()
    exported = fleet.send(new_prompt(200), 8).wait_for_tokens(1)
    queued = fleet.send(new_prompt(POOL_TOKENS - BLOCK), 8)
    until(lambda: fleet.status()["requests"]["queued"] == 1)
    logs = [(worker.pods[0], len(worker.pods[0].log)) for worker in fleet.workers.values()]

    fleet.coordinator.freeze()
    until(lambda: all("ended: silent" in pod.log[start:] for pod, start in logs))
    fleet.coordinator.thaw()
    assert_ended(fleet, decoding.result(), "worker_lost", "ok")
    assert_ended(fleet, exported.result(), "worker_lost")
    assert "was lost: silent" not in exported.answer.error["message"]
    assert_ended(fleet, queued.result(), "ok", "worker_lost")


@with_one_transport
def test_a_quarantine_that_never_ends_ends_its_worker(fleet):
    fleet.wait_ready(fleet.restart(fleet.decode, replace_seconds=0.5))
    fleet.stall_transfer().cancel()
    [pod] = fleet.decode.pods
    assert pod.wait() == 1
    assert pod.last_words.startswith("QuarantineExpired: ")
    fleet.restart(fleet.decode, replace_seconds=600)
