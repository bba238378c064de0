"""The leader's core, with the test playing its coordinator and its one rank."""

import math

import pytest
from msgspec.structs import replace

from pd_engine.leader.core import Leader
from pd_engine.leader.shell import AwakeClock
from pd_engine.protocol import commands, messages
from pd_engine.protocol.assets import Assets
from pd_engine.protocol.errors import Cause, Code, Failure, FatalError, WarningReason
from pd_engine.protocol.messages import Reply, ReplyOutcome
from pd_engine.protocol.sampling import Sample, Sampling, SequenceData
from pd_engine.protocol.topology import Geometry
from pd_engine.settings import WorkerSettings

SESSION = 1


def unloaded(role="decode", **settings):
    given = WorkerSettings(
        role=role, name="w", incarnation="i", model="m", block_size=4, **settings
    )
    return Leader(given, pid=1, now=0)


def loaded(role="decode", blocks=8, **settings):
    leader = unloaded(role, **settings)
    leader.opened(SESSION)
    facts = commands.ModelFacts("weights", "", Geometry(1, 1, 8, 4, 4), context_tokens=100)
    leader.reported(0, commands.Joined("i", 0, 2, "pod", "node"), 0)
    leader.reported(0, commands.Loaded(facts, None, blocks, Assets(50, {})), 0)
    leader.reported(0, commands.Allocated("Tcp", b"", "native"), 0)
    leader.advance(0)
    return leader


def data(prompt=(1, 2, 3), salt="", **sampling):
    return SequenceData(list(prompt), [], Sampling(**{"max_tokens": 4} | sampling), salt)


def tell(leader, message):
    leader.received(SESSION, message, 0)
    return leader.advance(0)


def sent_of(effects, kind):
    return [message for _, message in effects.messages if isinstance(message, kind)]


def run_steps(leader, steps):
    """Runs every step that follows, sampling 9 each time. Returns them, and all that was sent."""
    sent = []
    for step in steps:
        samples = {piece.sequence: Sample(9) for piece in step.slices if piece.sample}
        leader.reported(0, commands.StepEnded(step.number, samples=samples), 0)
        effects = leader.advance(0)
        steps += effects.commands
        sent += [message for _, message in effects.messages]
    return steps, sent


@pytest.mark.parametrize(
    ("role", "message", "code"),
    [
        ("decode", messages.Generate(1, data([])), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data([50])), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data([-1])), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data(max_tokens=0)), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data(temperature=math.nan)), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data(logit_bias=((50, 1),))), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data(logprobs=51)), Code.INVALID_REQUEST),
        ("decode", messages.Generate(1, data(max_tokens=30)), Code.CONTEXT_LENGTH_EXCEEDED),
        ("decode", messages.Prefill(1, data(), 0), Code.INTERNAL_ERROR),
        ("decode", messages.Reserve(1, data(), "unknown"), Code.KV_HANDOFF_MISMATCH),
        ("prefill", messages.Reserve(1, data(), "i"), Code.INTERNAL_ERROR),
        ("prefill", messages.Generate(1, data()), Code.INTERNAL_ERROR),
        ("prefill", messages.Prefill(1, data(), 4), Code.KV_HANDOFF_MISMATCH),
    ],
)
def test_a_refused_submission_gets_one_reply_and_changes_nothing(role, message, code):
    effects = tell(loaded(role), message)
    assert [reply.failure.code for reply in sent_of(effects, Reply)] == [code]
    assert len(sent_of(effects, messages.TransferEnded)) == isinstance(message, messages.Reserve)
    assert not effects.commands and not sent_of(effects, messages.Status)


def test_the_next_step_is_sent_before_this_ones_token_is_known():
    leader = loaded()
    first, second = tell(leader, messages.Generate(1, data())).commands
    assert (first.slices[0].tokens, second.slices[0].tokens) == ([1, 2, 3], [])
    steps, sent = run_steps(leader, [first, second])
    assert sum(len(step.slices) for step in steps) == 4  # and none past max_tokens
    assert Reply(1, ReplyOutcome.DONE) in sent


def test_a_long_prompt_is_cut_to_what_the_decodes_leave_of_the_budget():
    leader = loaded(max_batch_tokens=5)
    steps = tell(leader, messages.Generate(1, data(max_tokens=8))).commands
    steps += tell(leader, messages.Generate(2, data(range(10), max_tokens=1))).commands
    steps, _ = run_steps(leader, steps)
    sizes = [[max(1, len(piece.tokens)) for piece in step.slices] for step in steps]
    assert sizes[2:5] == [[1, 4], [1, 4], [1, 2]]


@pytest.mark.parametrize(
    ("second", "cached"),
    [
        (data(range(9), "ours"), 8),
        (data(range(8), "ours"), 4),
        (data(range(9), "theirs"), 0),
        (data(range(9), "ours", prompt_logprobs=0), 0),
    ],
)
def test_a_prefix_is_reused_in_whole_blocks_and_within_one_salt(second, cached):
    leader = loaded()
    run_steps(leader, tell(leader, messages.Generate(1, data(range(9), "ours"))).commands)
    assert sent_of(tell(leader, messages.Generate(2, second)), messages.Started) == [
        messages.Started(2, cached)
    ]


def test_a_sequence_that_cannot_be_sampled_fails_alone():
    leader = loaded()
    leader.received(SESSION, messages.Generate(1, data()), 0)
    first, second = tell(leader, messages.Generate(2, data())).commands
    bad, good = (piece.sequence for piece in first.slices)
    failure = Failure(Code.INVALID_REQUEST, "a bad grammar")
    leader.reported(0, commands.StepEnded(first.number, 0, {good: Sample(9)}, {bad: failure}), 0)
    _, sent = run_steps(leader, [second])
    replies = [message for message in sent if isinstance(message, Reply)]
    assert replies == [Reply(1, ReplyOutcome.FAILED, failure), Reply(2, ReplyOutcome.DONE)]


def test_a_draining_worker_exits_only_after_its_coordinators_goodbye():
    leader = loaded()
    leader.drain(0)
    effects = tell(leader, messages.Generate(1, data()))
    assert sent_of(effects, Reply) == [Reply(1, ReplyOutcome.DRAINING)]
    assert not effects.drained
    assert tell(leader, messages.Goodbye()).drained


def test_a_start_that_takes_too_long_names_the_late_ranks():
    leader = unloaded(tensor_parallel=2, startup_seconds=5)
    leader.reported(0, commands.Joined("i", 0, 2, "pod", "node"), 0)
    with pytest.raises(FatalError, match=r"ranks \[1\] had not joined after 5 s") as caught:
        leader.advance(5)
    assert caught.value.cause is Cause.STARTUP_TIMEOUT


def test_a_ranks_warning_is_logged_once_and_told_to_every_coordinator():
    leader = loaded()
    for message in ("x" * 9000, "another rank says so too"):
        leader.reported(0, commands.Warned(WarningReason.KERNEL_FALLBACK, message), 0)
    warning = messages.WorkerWarning("KernelFallback", "x" * 499 + "…")
    effects = leader.advance(0)
    assert effects.warnings == [warning]
    assert [status.warnings for status in sent_of(effects, messages.Status)] == [(warning,)]

    leader.opened(SESSION + 1)
    effects = leader.advance(0)
    assert effects.warnings == []
    assert [status.warnings for status in sent_of(effects, messages.Status)] == [(warning,)]
    assert [offer.kernels for offer in sent_of(effects, messages.Offer)] == ["native"]


def test_the_leaders_clock_skips_its_own_pause():
    clock = AwakeClock(100)
    assert clock.read(100.25) == 0.25
    assert clock.read(400) == 0.75


def test_a_starting_worker_tells_how_far_its_slowest_rank_has_come():
    leader, told = unloaded(tensor_parallel=2), []
    leader.opened(SESSION)
    for rank, report in [
        (0, commands.Joined("i", 0, 2, "pod", "node")),
        (1, commands.Joined("i", 1, 3, "pod", "node")),
        (0, commands.Progressed(messages.Stage.LOADING, 0.5)),
        (1, commands.Progressed(messages.Stage.DOWNLOADING, 0.9)),
        (1, commands.Progressed(messages.Stage.LOADING, 0.7)),
    ]:
        leader.reported(rank, report, 0)
        told += [(s.stage, s.progress) for s in sent_of(leader.advance(0), messages.Status)]
    assert told == [("Gathering", 0.5), ("Preparing", None), ("Downloading", 0.9), ("Loading", 0.5)]


@pytest.mark.parametrize("importing", [False, True])
def test_while_a_handoff_is_under_way_the_next_step_is_planned_late(importing):
    leader = loaded(blocks=20)
    first, _ = tell(leader, messages.Generate(1, data(max_tokens=9))).commands
    if importing:
        source = replace(leader.serving.offer.source, incarnation="p")
        tell(leader, messages.Introduce(source))
        tell(leader, messages.Reserve(2, data(), "p"))
    samples = {first.slices[0].sequence: Sample(9)}
    leader.reported(0, commands.StepEnded(first.number, 0.04, samples), 1)
    effects = leader.advance(1)
    assert (len(effects.commands), effects.wake_at) == ((0, 1.03) if importing else (1, None))
    assert len(leader.advance(1.03).commands) == importing
