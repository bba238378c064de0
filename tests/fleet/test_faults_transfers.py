"""KV transfers that stop, break or are abandoned, over each transport. No timer fires in this fleet."""

import os
import signal

import msgspec
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from pd_engine.protocol.errors import Code
from pd_engine.protocol.messages import (
    Abort,
    Commit,
    Introduce,
    Offer,
    Prefill,
    Release,
    Reply,
    ReplyOutcome,
    Reserved,
    TransferEnded,
)
from pd_engine.transport.connector import Endpoint, NixlEndpoint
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


@pytest.fixture(scope="module", params=["Nixl", "Tcp"])
def shared(request):
    with tapped_fleet(transport=request.param, verify_checksums=True) as fleet:
        assert fleet.view(fleet.decode)["transport"] == request.param
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def drains(fleet, attempt):
    fleet.catch_up(fleet.decode)
    return [drained.complete for drained in fleet.decode.tap.up.seen(TransferEnded, attempt)]


def test_a_read_that_fails_gets_one_failed_reply(fleet):
    call = fleet.stall_transfer()
    attempt = fleet.last_attempt()
    fleet.prefill.relays[0].reset()
    assert_ended(fleet, call.result(), "kv_transfer_failed")
    fleet.heal()
    fleet.assert_settled()
    assert drains(fleet, attempt) == [False]
    [reply] = fleet.decode.tap.up.seen(Reply, attempt)
    assert (reply.outcome, reply.failure.code) == (ReplyOutcome.FAILED, Code.KV_TRANSFER_FAILED)


def introduce_again(fleet):
    """Prefill's session ends, so decode forgets how to reach it."""
    tap = fleet.prefill.tap
    offers = len(tap.up.seen(Offer))
    tap.reset()
    until(lambda: len(tap.up.seen(Offer)) > offers)
    fleet.catch_up(fleet.prefill)
    fleet.wait_ready()
    fleet.catch_up(fleet.decode)


def unusable(introduce):
    """NIXL raises on the metadata. A TCP endpoint has none, so it cannot be read at all."""
    endpoint = msgspec.msgpack.decode(introduce.source.endpoints[0], type=Endpoint)
    spoiled = replace(endpoint, metadata=b"junk") if isinstance(endpoint, NixlEndpoint) else "junk"
    return Introduce(replace(introduce.source, endpoints=[msgspec.msgpack.encode(spoiled)]))


def test_a_read_that_raises_before_it_starts_gets_one_failed_reply(fleet):
    introduce_again(fleet)
    trap = fleet.decode.tap.down.edit(Introduce, unusable)
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "kv_transfer_failed")
    assert trap.wait()
    fleet.assert_settled()
    assert drains(fleet, fleet.last_attempt()) == [False]
    [reply] = fleet.decode.tap.up.seen(Reply, fleet.last_attempt())
    assert reply.failure.code is Code.KV_TRANSFER_FAILED
    introduce_again(fleet)


def test_a_read_from_a_dead_worker_stays_quarantined_until_it_ends(fleet):
    """Only its rank is killed, which ends the worker."""
    call = fleet.stall_transfer()
    attempt = fleet.last_attempt()
    os.kill(fleet.view(fleet.prefill)["rankPids"][0], signal.SIGKILL)
    assert_ended(fleet, call.result(), "worker_lost")
    assert fleet.prefill.pods[0].wait() == 1
    assert fleet.prefill.pods[0].last_words.startswith("RankLost: rank 0 ")
    until(lambda: fleet.blocks(fleet.decode)["quarantined"])
    assert fleet.view(fleet.decode)["routes"] == 0
    assert drains(fleet, attempt) == []
    fleet.prefill.relays[0].reset()
    fleet.assert_settled()
    assert drains(fleet, attempt) == [False]
    fleet.restart(fleet.prefill)


def test_workers_whose_first_contact_fails_pair_later(fleet):
    fleet.wait_ready(fleet.restart(fleet.prefill))
    [relay] = fleet.prefill.relays
    relay.refuse()
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "kv_transfer_failed")
    assert relay.accepted
    assert not relay.down.forwarded
    relay.heal()
    assert_right(fleet, fleet.complete(new_prompt(100), 8))
    if fleet.settings["transport"] == "Nixl":
        fleet.restart(fleet.prefill)  # Its replies now go round the relay: see `relay_endpoints`.


def test_abort_is_acknowledged_only_after_the_last_read(fleet):
    """With a second abort that comes after the request's own state has gone."""
    fleet.stall_transfer().cancel()
    attempt = fleet.last_attempt()
    assert fleet.reply_to(fleet.decode, attempt).outcome is ReplyOutcome.ABORTED
    fleet.decode.tap.down.inject(Abort(attempt))
    assert drains(fleet, attempt) == []
    until(lambda: fleet.blocks(fleet.decode)["quarantined"])
    fleet.heal()
    fleet.assert_settled()
    assert drains(fleet, attempt) == [False]
    assert len(fleet.decode.tap.up.seen(Reply, attempt)) == 1


@pytest.mark.parametrize(("paused_at", "complete"), [(Prefill, False), (Release, True)])
def test_abort_with_no_read_out_is_acknowledged_once_and_at_once(fleet, paused_at, complete):
    """Before the first read, and after the last."""
    trap = fleet.prefill.tap.down.pause_at(paused_at)
    call = fleet.send(new_prompt(300), 8)
    attempt = trap.wait().attempt
    call.cancel()
    assert fleet.reply_to(fleet.decode, attempt).outcome is ReplyOutcome.ABORTED
    assert drains(fleet, attempt) == [complete]
    until(lambda: fleet.blocks(fleet.decode)["held"] == 0)
    fleet.heal()
    fleet.assert_settled()
    assert drains(fleet, attempt) == [complete]


@pytest.mark.parametrize("ending", ["stop_token_ids", "stop"])
def test_an_answer_that_ends_on_token_one_does_not_wait_for_its_transfer(fleet, ending):
    word = Tokenizer.from_file(str(fleet.model / "tokenizer.json")).token_to_id("Hello")
    stop = {ending: [word if ending == "stop_token_ids" else "ll"]}
    answer = fleet.stall_transfer(logit_bias={word: 100}, **stop).result()
    assert (answer.code, answer.finish_reason, answer.tokens) == ("ok", "stop", [word])
    attempt = fleet.last_attempt()
    until(lambda: fleet.blocks(fleet.decode)["quarantined"])
    assert drains(fleet, attempt) == []
    fleet.heal()
    fleet.assert_settled()
    assert drains(fleet, attempt) == [False]
    assert not fleet.decode.tap.down.seen(Commit)


def test_the_late_bytes_of_an_abandoned_transfer_hurt_nobody(fleet):
    """Other requests take every block that they can get, before the rest of the read lands."""
    [relay] = fleet.prefill.relays
    fleet.stall_transfer().cancel()
    quarantined = until(lambda: fleet.blocks(fleet.decode)["quarantined"])
    prompt = new_prompt(POOL_TOKENS - (quarantined + 1) * BLOCK)
    fleet.assert_computes(fleet.decode, prompt, 4)
    too_long = fleet.submit_to(fleet.decode, prompt + new_prompt(BLOCK), 4)
    until(lambda: fleet.view(fleet.decode)["waiting"] == 1)

    forwarded = relay.down.forwarded
    relay.heal()
    assert fleet.reply_to(fleet.decode, too_long).outcome is ReplyOutcome.DONE
    assert relay.down.forwarded > forwarded
    assert_right(fleet, fleet.complete([*prompt, 7], 8))
    assert fleet.decode.tap.up.seen(Reserved)[-1].cached_tokens == len(prompt)


def test_clients_may_leave_at_any_byte_of_a_transfer(fleet):
    """Each is followed at once by a request that wants its blocks."""
    lane = fleet.prefill.relays[0].down
    for offset in (0, 1, 100_000, 700_000, 1_500_000):
        lane.hold(after=offset)
        call = fleet.send(new_prompt(700), 8)
        until(lambda: lane.waiting)
        assert_ended(fleet, call.cancel(), "broken")
        until(lambda: fleet.blocks(fleet.decode)["quarantined"])
        successor = fleet.send(new_prompt(700), 8)
        lane.heal()
        assert_right(fleet, successor.result())
        fleet.assert_settled()


def test_checksums_catch_a_flipped_byte(fleet):
    lane = fleet.prefill.relays[0].down
    prompt = new_prompt(100)
    lane.flip(after=100_000)
    answer = fleet.send(prompt, 8).result()
    assert_ended(fleet, answer, "kv_handoff_mismatch")
    assert "failed its checksum" in answer.error["message"]
    assert lane.flipped == 1
    assert not fleet.decode.tap.down.seen(Commit)
    assert_right(fleet, fleet.complete(prompt, 8))
