"""What the adapter's core does about reads that may be late, and about an engine that is silent."""

import pytest

from pd_engine.protocol import messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.sampling import Sample, Sampling, SequenceData
from pd_engine.settings import WorkerSettings
from pd_engine.vllm.core import Adapter, Started
from pd_engine.vllm.files import ServedFiles
from pd_engine.vllm.jobs import Post

SESSION = 1
DATA = SequenceData(list(range(1, 14)), [], Sampling(max_tokens=20))


def adapter(role, lease):
    names = {"name": "w", "incarnation": "i", "model": "m"}
    core = Adapter(WorkerSettings(role=role, vllm_lease_seconds=lease, **names), 0, 0)
    core.started(Started("0.32", ServedFiles(Assets(100, {}), "", "d"), 4096, 4, 64, []), 0)
    return core


def submit(core, message, now):
    core.serving.advance(now)
    core.serving.submit(SESSION, message, now)
    core.serving.advance(now)


def posted(core):
    (post,) = (call for call in core.take_calls() if isinstance(call, Post))
    return post


def hand_off(prefill, decode, attempt, held_seconds=0):
    submit(decode, messages.Reserve(attempt, DATA, "i"), 0)
    submit(prefill, messages.Prefill(attempt, DATA, 0), 0)
    prefill.serving.ended(posted(prefill).number, b"{}", None, 0.1)
    _, chunk = prefill._outbox.messages[-1]
    decode.serving.follow_up(SESSION, chunk, 0.1 + held_seconds)
    return posted(decode)


@pytest.mark.parametrize("own_lease", [6, 30])
@pytest.mark.parametrize(("held_seconds", "is_shared"), [(0, True), (7, False)])
def test_a_read_is_shared_only_within_prefills_lease(own_lease, held_seconds, is_shared):
    decode = adapter("decode", own_lease)
    read = hand_off(adapter("prefill", 6), decode, 1, held_seconds)
    submit(decode, messages.Generate(2, DATA), held_seconds + 1)
    assert (posted(decode).body["cache_salt"] == read.body["cache_salt"]) == is_shared


@pytest.mark.parametrize(("noticed_at", "goes_on"), [(4.1, True), (8, False)])
def test_a_running_stream_moves_only_if_an_overdue_read_cannot_be_aborted(noticed_at, goes_on):
    prefill, decode = adapter("prefill", 6), adapter("decode", 6)
    running, _ = (hand_off(prefill, decode, attempt) for attempt in (1, 2))
    decode.serving.produced(running.number, [Sample(5)], 0.3)
    decode.serving.follow_up(SESSION, messages.Commit(1, -1), 0.4)
    decode.serving.advance(noticed_at)
    assert list(decode.serving.sequences.live) == [(SESSION, 1)] * goes_on


@pytest.mark.parametrize(("silent_seconds", "is_probed"), [(0.1, False), (1.5, True)])
def test_an_engine_that_fell_silent_in_a_stream_is_probed_when_that_ends(silent_seconds, is_probed):
    decode = adapter("decode", 6)
    submit(decode, messages.Generate(1, DATA), 0)
    decode.serving.produced(posted(decode).number, [Sample(5)], 1)
    decode.serving.follow_up(SESSION, messages.Abort(1), 1 + silent_seconds)
    decode.serving.advance(1 + silent_seconds)
    assert decode.serving.is_busy == is_probed
