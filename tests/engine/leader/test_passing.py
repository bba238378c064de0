"""Short prompts pass long ones between chunks, and never starve them."""

import pytest

from pd_engine.protocol import commands, messages
from pd_engine.protocol.sampling import Sample
from tests.engine.leader.test_core import data, loaded, tell

CHUNK = 8


class Prefill:
    """A prefill worker whose steps end when the test says."""

    def __init__(self, step_seconds=1):
        self.leader = loaded("prefill", blocks=400, max_batch_tokens=CHUNK, prefix_caching=False)
        self.queued, self.ran = [], []
        """`ran` has, for each step, the tokens that it computed of each prompt."""
        self._step_seconds, self._attempts = step_seconds, 0

    def ask(self, mark, length):
        self._attempts += 1
        message = messages.Prefill(self._attempts, data([mark] * length), 0)
        self.queued += tell(self.leader, message).commands

    def step(self):
        step = self.queued.pop(0)
        self.ran.append({piece.tokens[0]: len(piece.tokens) for piece in step.slices})
        samples = {piece.sequence: Sample(9) for piece in step.slices if piece.sample}
        self.leader.reported(0, commands.StepEnded(step.number, self._step_seconds, samples), 0)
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
