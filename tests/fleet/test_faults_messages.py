"""Messages that are wrong, late or lost, between real processes. No timer fires in this fleet."""

import pytest
from msgspec.structs import replace

from pd_engine.protocol import messages as m
from pd_engine.protocol.errors import Code
from pd_engine.protocol.sampling import Sampling, SequenceData
from tests.support.fleet_faults import (
    BLOCK,
    assert_ended,
    assert_right,
    new_prompt,
    scenario,
    tapped_fleet,
)
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy


def is_last(chunk):
    return chunk.summary is not None


HANDOFF = [
    pytest.param("decode", "down", m.Reserve, None, id="Reserve"),
    pytest.param("decode", "up", m.Reserved, None, id="Reserved"),
    pytest.param("prefill", "down", m.Prefill, None, id="Prefill"),
    pytest.param("prefill", "up", m.Started, None, id="Started"),
    pytest.param("prefill", "up", m.Chunk, None, id="first Chunk from prefill"),
    pytest.param("decode", "down", m.Chunk, None, id="first Chunk to decode"),
    pytest.param("prefill", "up", m.Chunk, is_last, id="last Chunk from prefill"),
    pytest.param("decode", "down", m.Chunk, is_last, id="last Chunk to decode"),
    pytest.param("decode", "up", m.TransferEnded, None, id="TransferEnded"),
    pytest.param("prefill", "down", m.Release, None, id="Release"),
    pytest.param("prefill", "up", m.Reply, None, id="Reply"),
    pytest.param("decode", "down", m.Commit, None, id="Commit"),
    pytest.param("decode", "up", m.Tokens, None, id="Tokens"),
]
at_each_step_of_the_handoff = pytest.mark.parametrize(
    ("role", "direction", "kind", "when"), HANDOFF
)


@pytest.fixture(scope="module", params=["Nixl", pytest.param("Tcp", marks=pytest.mark.soak)])
def shared(request):
    with tapped_fleet(transport=request.param) as fleet:
        yield fleet


@pytest.fixture
def fleet(shared):
    with scenario(shared):
        yield shared


def lane(fleet, role, direction):
    return getattr(getattr(fleet, role).tap, direction)


def wait_rejoined(fleet, worker, sessions):
    until(lambda: len(worker.tap.up.seen(m.Offer)) >= sessions)
    fleet.catch_up(worker)
    fleet.wait_ready()


def test_one_wrong_block_changes_the_test_models_answer(fleet):
    """Otherwise right answers would say nothing about the KV."""
    fleet.decode.tap.down.edit(m.Chunk, lambda c: replace(c, blocks=[c.blocks[1], *c.blocks[1:]]))
    answer = fleet.complete(new_prompt(400), 8)
    with pytest.raises(AssertionError, match="the reference prefers"):
        assert_greedy(fleet.model, answer.prompt, answer.tokens)


def unreadable(message):
    return {"type": type(message).__name__, "attempt": message.attempt, "submission": "nonsense"}


def outside_the_vocabulary(message):
    return replace(message, data=replace(message.data, prompt=[5, 10**6]))


@pytest.mark.parametrize("spoil", [unreadable, outside_the_vocabulary])
@pytest.mark.parametrize(
    ("role", "kind"), [("decode", m.Reserve), ("prefill", m.Prefill), ("prefill", m.Generate)]
)
def test_a_bad_submission_fails_alone(fleet, role, kind, spoil):
    worker = getattr(fleet, role)
    bystander = fleet.stall_transfer()
    trap = worker.tap.down.edit(kind, spoil)
    answer = fleet.send(new_prompt(50), 1 if kind is m.Generate else 8).result()
    assert (answer.status, answer.code, answer.tokens) == (400, "invalid_request", [])
    attempt = trap.wait().attempt
    fleet.heal()
    assert_right(fleet, bystander.result())
    [reply] = worker.tap.up.seen(m.Reply, attempt)
    assert answer.error["message"] == reply.failure.message
    assert not worker.tap.up.seen(m.Reserved | m.Started | m.Chunk, attempt)
    if kind is m.Reserve:
        assert not fleet.prefill.tap.down.seen(m.Prefill, attempt)
    if kind is m.Prefill:
        assert fleet.reply_to(fleet.decode, attempt).outcome is m.ReplyOutcome.ABORTED


def test_a_submission_for_the_other_role_gets_a_reply_and_holds_nothing(fleet):
    submission = SequenceData(new_prompt(50), [], Sampling(max_tokens=8))
    for worker, message in [
        (fleet.decode, m.Prefill(10**6, submission, 0)),
        (fleet.prefill, m.Reserve(10**6, submission, fleet.prefill.incarnation)),
        (fleet.prefill, m.Generate(10**6 + 1, submission)),
    ]:
        worker.tap.down.inject(message)
        failure = fleet.reply_to(worker, message.attempt).failure
        assert failure.code is Code.INTERNAL_ERROR
        assert "other role" in failure.message
        assert not any(status.blocks.held for status in worker.tap.up.seen(m.Status))


@pytest.mark.parametrize("cancelled", [False, True])
def test_messages_about_an_attempt_that_is_over_bring_nothing_back(fleet, cancelled):
    """Every message of the handoff but its submissions comes a second time."""
    call = fleet.stall_transfer()
    if cancelled:
        call.cancel()
        fleet.reply_to(fleet.decode, fleet.last_attempt())
    fleet.heal()
    assert_ended(fleet, call.result(), "broken" if cancelled else "ok")
    fleet.assert_settled()
    attempt, endings = fleet.last_attempt(), fleet.metric("requests_total")
    late = (
        m.Chunk
        | m.Release
        | m.Commit
        | m.Abort
        | m.Reserved
        | m.Started
        | m.TransferEnded
        | m.Reply
    )
    lanes = [each for w in (fleet.prefill, fleet.decode) for each in (w.tap.up, w.tap.down)]
    before = [each.seen(late, attempt) for each in lanes]
    for each in lanes:
        for message in [*each.seen(late, attempt), *each.seen(m.Tokens)]:
            each.inject(message)
    assert all(before)
    assert_right(fleet, fleet.complete(new_prompt(50), 4))
    assert [each.seen(late, attempt) for each in lanes] == before
    assert fleet.metric("requests_total") == endings + 1


def other_tokens(prefill):
    return replace(prefill, data=replace(prefill.data, prompt=new_prompt(100)))


MISMATCHES = {
    "short": ("decode", m.Chunk, lambda chunk: replace(chunk, end=99)),
    "long": ("decode", m.Chunk, lambda chunk: replace(chunk, end=101)),
    "rounded up": ("decode", m.Chunk, lambda chunk: replace(chunk, end=112)),
    "a block short": ("decode", m.Chunk, lambda chunk: replace(chunk, blocks=chunk.blocks[:-1])),
    "no such block": ("decode", m.Chunk, lambda c: replace(c, blocks=[10**6, *c.blocks[1:]])),
    "another model": (
        "decode",
        m.Chunk,
        lambda c: replace(c, summary=replace(c.summary, fingerprint="x")),
    ),
    "prefix left out": ("prefill", m.Prefill, lambda prefill: replace(prefill, export_from=BLOCK)),
    "other tokens": ("prefill", m.Prefill, other_tokens),
}


@pytest.mark.parametrize("mismatch", MISMATCHES)
def test_kv_that_is_not_what_decode_reserved_is_never_committed(fleet, mismatch):
    role, kind, spoil = MISMATCHES[mismatch]
    trap = lane(fleet, role, "down").edit(kind, spoil)
    prompt = new_prompt(100)
    answer = fleet.send(prompt, 8).result()
    assert answer.code == "kv_handoff_mismatch"
    assert len(answer.tokens) <= 1
    if spoil is not other_tokens:  # There, token 1 answers the prompt that prefill was given.
        assert_ended(fleet, answer, "kv_handoff_mismatch")
    assert trap.wait()
    assert not fleet.decode.tap.down.seen(m.Commit)
    assert_right(fleet, fleet.complete(prompt, 8))
    assert fleet.decode.tap.up.seen(m.Reserved)[-1].cached_tokens == 0


def test_a_handoff_that_leaves_out_a_cached_prefix_is_committed(fleet):
    prompt = new_prompt(100)
    assert_right(fleet, fleet.complete(prompt, 2))
    assert_right(fleet, fleet.complete(prompt + new_prompt(30), 8))
    last = fleet.decode.tap.down.seen(m.Chunk)[-1]
    assert (last.start, last.end) == (96, 130)


@at_each_step_of_the_handoff
def test_a_client_may_leave_at_any_step_of_the_handoff(fleet, role, direction, kind, when):
    cancelled = fleet.metric("requests_total", code="cancelled")
    trap = lane(fleet, role, direction).pause_at(kind, when)
    call = fleet.send(new_prompt(700), 8)
    trap.wait()
    assert_ended(fleet, call.cancel(), "broken")
    until(lambda: fleet.metric("requests_total", code="cancelled") == cancelled + 1)
    assert fleet.view(getattr(fleet, role))["routes"] == 1, "only the worker's reply frees a route"
    successor = fleet.send(call.answer.prompt[:500] + new_prompt(300), 8)
    fleet.heal()
    assert_right(fleet, successor.result())
    assert (
        len(
            fleet.decode.tap.up.seen(
                m.TransferEnded, fleet.decode.tap.down.seen(m.Reserve)[0].attempt
            )
        )
        == 1
    )


@at_each_step_of_the_handoff
def test_a_lost_message_of_the_handoff_fails_its_request(fleet, role, direction, kind, when):
    lost = lane(fleet, role, direction)
    trap = lost.lose(kind, when)
    answer = fleet.send(new_prompt(300), 8).result()
    assert trap.wait()
    assert_ended(fleet, answer, "worker_lost")
    assert "a message was lost" in answer.error["message"]
    wait_rejoined(fleet, getattr(fleet, role), sessions=1)


def leave_in_mid_transfer(fleet):
    fleet.stall_transfer().cancel()


def complete_or_fail(fleet):
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "ok", "worker_lost")


def ask_for_one_token(fleet):
    assert_ended(fleet, fleet.send(new_prompt(100), 1).result(), "worker_lost")


def reconnect_prefill(fleet):
    fleet.prefill.tap.reset()


def pair_again(fleet):
    reconnect_prefill(fleet)
    wait_rejoined(fleet, fleet.prefill, sessions=1)
    assert_ended(fleet, fleet.send(new_prompt(100), 8).result(), "worker_lost")


def restart_coordinator_without_decode(fleet):
    fleet.decode.tap.refuse()
    fleet.coordinator.kill()
    fleet.start_coordinator()


@pytest.mark.parametrize(
    ("role", "direction", "kind", "provoke"),
    [
        ("decode", "down", m.Abort, leave_in_mid_transfer),
        ("prefill", "down", m.Generate, ask_for_one_token),
        ("decode", "up", m.Reply, complete_or_fail),
        ("decode", "up", m.Status, complete_or_fail),
        ("decode", "up", m.Totals, complete_or_fail),
        ("decode", "up", m.CacheUpdate, complete_or_fail),
        ("prefill", "up", m.Hello, reconnect_prefill),
        ("prefill", "up", m.Offer, reconnect_prefill),
        ("decode", "down", m.Forget, reconnect_prefill),
        ("decode", "down", m.Introduce, pair_again),
        ("prefill", "down", m.AssetsWanted, restart_coordinator_without_decode),
        ("prefill", "up", m.AssetsGiven, restart_coordinator_without_decode),
    ],
)
def test_any_other_lost_message_costs_only_its_session(fleet, role, direction, kind, provoke):
    assert_right(fleet, fleet.complete(new_prompt(20), 2))  # The two workers are introduced.
    fleet.assert_settled()
    worker = getattr(fleet, role)
    sessions_at_the_loss = []
    trap = lane(fleet, role, direction).lose(
        kind, lambda _: sessions_at_the_loss.append(len(worker.tap.up.seen(m.Hello))) is None
    )
    provoke(fleet)
    trap.wait()
    until(lambda: len(worker.tap.up.seen(m.Hello)) > sessions_at_the_loss[0])
    fleet.catch_up(worker)


def test_a_connection_reset_as_a_request_is_sent_fails_that_request(fleet):
    tap = fleet.decode.tap
    trap = tap.down.edit(m.Reserve, lambda _: tap.reset())
    answer = fleet.send(new_prompt(100), 8).result()
    assert trap.wait()
    assert (answer.status, answer.code) == (503, "worker_lost")
    assert not fleet.prefill.tap.down.seen(m.Prefill)
    wait_rejoined(fleet, fleet.decode, sessions=1)
