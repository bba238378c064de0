"""Shows that the simulator can fail: it catches each of these bugs, planted in a production core."""

import re

import pytest
from msgspec.structs import replace

from pd_engine.coordinator.attempt import AttemptState
from pd_engine.coordinator.core import Coordinator
from pd_engine.coordinator.handoff import Handoffs
from pd_engine.coordinator.membership import Membership
from pd_engine.coordinator.shared_prompts import SharedPrompt, SharedPrompts
from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.grammars import GrammarCache
from pd_engine.leader.imports import Imports
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.leader.serving import Serving
from pd_engine.leader.speculation import Speculation
from pd_engine.protocol.messages import Chunk, Reply, ReplyOutcome, TransferEnded
from pd_engine.protocol.sampling import Sampling, SequenceData
from tests.sim.run import Run
from tests.sim.world import Violation

BUGS = []


def bug(owner, method, faults, complaint):
    """Replaces `owner.method` by the decorated function, which gets the real one as `real`."""

    def register(buggy):
        BUGS.append(pytest.param(owner, method, buggy, faults, complaint, id=buggy.__name__))

    return register


@bug(Imports, "read_failed", ["fail_read"], "no reply to")
def no_reply_to_a_failed_import(real, self, number, failure):
    real(self, number, failure)
    self._outbox.messages[:] = [m for m in self._outbox.messages if not isinstance(m[1], Reply)]


@bug(Coordinator, "cancel", ["cancel"], "freed without a reply")
def route_freed_on_client_disconnect(real, self, request, now):
    attempt = self.handoffs.attempts.get(request.attempt)
    real(self, request, now)
    if attempt:
        attempt.decode.free_route(attempt.id)


@bug(Imports, "_time_out", ["hang_read"], "a read is still out to blocks|reused under a read")
def destination_freed_on_a_timer(real, self, entry, now):
    real(self, entry, now)
    if not entry.sequence.block_table:
        for number in entry.posted:
            self._block_manager.device.release(number)
            self._block_manager.device.share(number, [])


@bug(Imports, "_end_transfer", ["cancel"], "a second TransferEnded")
def transfer_ended_twice(real, self, entry, complete):
    real(self, entry, complete)
    if not complete:
        self._outbox.send(entry.sequence.session, TransferEnded(entry.sequence.attempt, False))


@bug(Imports, "_end_transfer", ["cancel"], "no TransferEnded")
def transfer_never_ended(real, self, entry, complete):
    real(self, entry, complete)
    if not complete:
        self._outbox.messages.pop()


@bug(Imports, "_quarantine", ["cancel", "hang_read"], "before its last read")
def transfer_ended_before_the_last_read(real, self, entry, now):
    real(self, entry, now)
    self._end_transfer(entry, complete=False)


@bug(Handoffs, "transfer_ended", ["cancel"], "without prefill's reply")
def commit_without_prefills_reply(real, self, worker, message, now):
    attempt = self.attempts[message.attempt]
    real(self, worker, message, now)
    if attempt.state is AttemptState.RELEASING:
        self._commit(attempt, now)


@bug(Imports, "_mismatch", ["distort_chunk"], "used the wrong KV")
def no_length_check(real, self, entry, chunk):
    mismatch = real(self, entry, chunk)
    return None if mismatch and "but decode" in mismatch and chunk.end <= chunk.start else mismatch


@bug(Serving, "follow_up", ["repeat_late", "cancel"], "which had its reply")
def late_message_recreates_state(real, self, session, message, now):
    if isinstance(message, Chunk) and (session, message.attempt) not in self.sequences.live:
        submission = SequenceData([0] * message.end, [], Sampling(max_tokens=2))
        self.sequences.add(Sequence(session, message.attempt, SequenceKind.IMPORT, submission, 1e9))
    else:
        real(self, session, message, now)


@bug(Serving, "submit", ["bad_submission"], "blocks are held by .* nobody")
def rejected_request_allocates(real, self, session, message, now):
    refusal = real(self, session, message, now)
    if refusal:
        self.block_manager.admit(
            Sequence(session, message.attempt, SequenceKind.LOCAL, message.data, now)
        )
    return refusal


@bug(SequenceTable, "free_blocks", ["cancel"], "a queued step or copy uses")
def blocks_freed_under_a_queued_step(real, self, sequence):
    if sequence.block_table and sequence.steps_in_flight:
        self._block_manager.device.release(sequence.number)
        self._block_manager.device.share(sequence.number, [])
    real(self, sequence)


@bug(BlockManager, "copy_ended", ["cancel"], "host slots are held by .* nobody")
def host_slots_leak_on_abort(real, self, number, ok):
    waiter = self._copies[number].waiter
    if waiter and not waiter.block_table:
        self.host.share(-number, self.host._holdings[number])
    return real(self, number, ok)


@bug(Imports, "_end_transfer", ["cancel"], "published before their commit")
def block_published_before_its_commit(real, self, entry, complete):
    real(self, entry, complete)
    if complete:
        entry.sequence.computed_tokens = len(entry.sequence.tokens)
        self._block_manager.publish(entry.sequence)


@bug(BlockManager, "copy_ended", ["fail_copy"], "used the wrong KV")
def failed_restore_is_trusted(real, self, number, ok):
    return real(self, number, True)


@bug(Serving, "switch_to", ["trade_roles"], "no injected fault explains")
def switch_fails_the_old_work(real, self, role):
    for sequence in list(self.sequences.live.values()):
        self.sequences.end(sequence, ReplyOutcome.ABORTED)
    real(self, role)


@bug(Membership, "switched", ["switch_role"], "no injected fault explains|did not come to rest")
def switch_leaves_the_worker_in_its_old_pool(real, self, worker, hello):
    worker.hello = replace(hello, role=worker.hello.role)


@bug(SharedPrompts, "ended", ["cancel"], "no answer for")
def choices_wait_for_a_carrier_that_has_ended(real, self, request, generator, now):
    if (shared := self.of.get(request)) and shared.carrier is request:
        shared.waiting.clear()
    real(self, request, generator, now)


@bug(SharedPrompt, "is_on", ["cancel"], "a second handoff")
def every_choice_has_its_own_handoff(real, self, worker, now):
    return False


@bug(BlockManager, "share", ["cancel"], "used the wrong KV")
def a_prompts_last_block_is_shared_too(real, self, sequence):
    real(self, sequence)
    prompt, shared = sequence.data.prompt, sequence.shared
    if shared and len(prompt) % self.block_size:
        # That block is only partly the prompt's, and each choice fills the rest in its own way.
        sequence.hashes.append(bytes(prompt))


@bug(BlockManager, "unshare", ["cancel"], "cached for nobody")
def shared_blocks_outlive_their_request(real, self, session, number=None):
    self._shared = {k: v for k, v in self._shared.items() if k != (session, number or k[1])}


@bug(GrammarCache, "require", ["cancel"], "a step waits for a grammar")
def sequence_is_scheduled_before_its_grammar_is_compiled(real, self, sequence):
    real(self, sequence)
    self.advance(self.waiters)
    self.waiters.clear()


@bug(Speculation, "slice_ended", ["cancel"], "used the wrong KV")
def a_rejected_position_enters_the_prefix_cache(real, self, sequence, piece, report):
    real(self, sequence, piece, report)
    if piece.proposals:
        sequence.computed_tokens = len(sequence.tokens)


@bug(BlockManager, "lend_room", ["cancel"], "writes past its blocks")
def proposals_are_given_room_that_they_lack(real, self, sequence, tokens, kept_blocks):
    return max(tokens, real(self, sequence, tokens, kept_blocks))


@pytest.mark.parametrize(("owner", "method", "buggy", "faults", "complaint"), BUGS)
def test_the_simulator_catches(monkeypatch, owner, method, buggy, faults, complaint):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *args, **named: buggy(real, *args, **named))
    with pytest.raises(Violation) as caught:
        for seed in range(500):
            Run(seed, faults).play()
    assert re.search(complaint, str(caught.value))

    monkeypatch.undo()
    Run(seed, faults).play()  # without the bug, that very seed passes
