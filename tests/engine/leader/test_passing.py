"""Short prompts and new streams pass long prompts between chunks, and never starve them."""

import pytest
from msgspec.structs import replace

from pd_engine.protocol import commands, messages
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.sampling import Sample
from tests.engine.leader.test_core import data, loaded, tell

CHUNK = 8


class Prefill:
    """A prefill worker whose steps end when the test says."""

    def __init__(self, step_seconds=1, role="prefill"):
        self.leader = loaded(role, blocks=400, max_batch_tokens=CHUNK, prefix_caching=False)
        self.queued, self.ran = [], []
        """`ran` has, for each step, the tokens that it computed of each prompt."""
        self._step_seconds, self._attempts = step_seconds, 0

    def ask(self, mark, length):
        self._attempts += 1
        message = messages.Prefill(self._attempts, data([mark] * length), 0)
        self.queued += tell(self.leader, message).commands

    def step(self, seconds=None):
        step = self.queued.pop(0)
        self.ran.append({piece.tokens[0]: len(piece.tokens) for piece in step.slices})
        samples = {piece.sequence: Sample(9) for piece in step.slices if piece.sample}
        ended = commands.StepEnded(step.number, seconds or self._step_seconds, samples)
        self.leader.reported(0, ended, 0)
        self.queued += self.leader.advance(0).commands

    def finish(self):
        while self.queued:
            self.step()
        return self.ran


@pytest.mark.parametrize("length", [1, 2])
def test_a_short_prompt_waits_only_for_the_chunk_that_is_running(length):
    worker = Prefill()
    worker.ask(1, 5 * CHUNK)
    worker.step()
    worker.ask(2, length)
    assert worker.finish() == [{1: CHUNK}] * 2 + [{2: length}] + [{1: CHUNK}] * 3


def test_quick_chunks_are_still_queued_behind_each_other():
    worker = Prefill(step_seconds=0.01)
    worker.ask(1, 5 * CHUNK)
    worker.step()
    assert len(worker.queued) == 2


def test_a_long_prompt_gets_every_second_step_however_many_short_ones_come():
    worker = Prefill()
    worker.ask(1, 10 * CHUNK)
    for _ in range(19):
        for _ in range(3):
            worker.ask(2, 3)
        worker.step()
    assert sum(step.get(1, 0) for step in worker.ran) == 10 * CHUNK


def test_a_prompt_of_several_chunks_passes_a_much_longer_one():
    worker = Prefill()
    worker.ask(1, 10 * CHUNK)
    worker.ask(2, 2 * CHUNK)
    assert worker.finish()[:5] == [{1: CHUNK}, {2: CHUNK}, {1: CHUNK}, {2: CHUNK}, {1: CHUNK}]


def test_prompts_of_like_length_keep_their_order():
    worker = Prefill()
    worker.ask(1, 4 * CHUNK)
    worker.ask(2, 3 * CHUNK)
    assert worker.finish() == [{1: CHUNK}] * 4 + [{2: CHUNK}] * 3


class Decode(Prefill):
    """A decode worker that computes a long prompt itself, as with `Adaptive`."""

    def __init__(self, step_seconds=1):
        super().__init__(step_seconds, "decode")
        self._source = replace(self.leader.serving.offer.source, incarnation="p")
        tell(self.leader, messages.Introduce(self._source))
        self.queued += tell(self.leader, messages.Generate(0, data([1] * 10 * CHUNK))).commands

    def reserve(self):
        self._attempts += 1
        tell(self.leader, messages.Reserve(self._attempts, data([2] * 3, max_tokens=2), "p"))

    def hand_over(self, first_token):
        self.reserve()
        summary = messages.ExportSummary(self._source.fingerprint, token_hash([2] * 3))
        chunk = messages.Chunk(self._attempts, 0, 3, [0], summary=summary)
        (read,) = tell(self.leader, chunk).commands
        self.leader.reported(0, commands.ReadEnded(read.number), 0)
        self.leader.advance(0)
        self.queued += tell(self.leader, messages.Commit(self._attempts, first_token)).commands


def test_a_stream_that_was_handed_over_waits_only_for_the_chunk_that_is_running():
    worker = Decode()
    worker.hand_over(3)
    for _ in range(3):
        worker.step()
    assert worker.ran == [{1: CHUNK}, {3: 1}, {1: CHUNK}]


def test_a_prompt_gets_every_second_step_however_many_streams_are_handed_over():
    worker = Decode()
    for _ in range(10):
        worker.hand_over(3)
        worker.step()
    assert [1 in step for step in worker.ran] == [True, False] * 5


def test_during_a_handoff_the_step_behind_a_chunk_is_planned_by_a_chunks_time():
    worker = Decode(step_seconds=0.1)
    worker.step()
    worker.hand_over(3)
    worker.step()
    worker.step()
    worker.reserve()
    worker.step(seconds=0.01)
    assert worker.ran[-1] == {3: 1}
    assert len(worker.queued) == 1 and worker.leader.advance(0).wake_at == pytest.approx(0.075)
