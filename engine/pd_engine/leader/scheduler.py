"""Continuous batching with chunked prefill: plans each step, and sends out the tokens it produced.

A step is one flat batch. It has one token for each sequence that is decoding, and the oldest prompts
fill the rest of the token budget. Short prompts pass long ones, but only in every second step, so a
long one is never starved.

Several steps are in flight at once, so that the ranks never wait for the leader. Without pipeline
parallelism, the next step is sent before this one's tokens are known. With it, there is one step for
each stage, and each step has different sequences.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from pd_engine.leader import exports
from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.protocol.commands import Slice, Step, StepEnded
from pd_engine.protocol.messages import Chunk, ReplyOutcome, Tokens
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Shape

SLOW_CHUNK_SECONDS = 0.2
"""Nothing is queued behind a chunk that takes this long. The ranks then idle for a millisecond or so
between chunks, but a short prompt waits for one chunk and not for two."""

_Want = tuple[Sequence, int]
"""A sequence, and how many of its tokens a step could compute."""


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    shape: Shape
    batch_tokens: int
    fingerprint: str
    checksums: bool


@dataclass(slots=True)
class _ScheduledSequence:
    sequence: Sequence
    start: int
    end: int
    """How many of its tokens will have KV after the step."""
    samples: bool
    chunk: Chunk | None
    """For an export, what decode may read after the step."""


def _passing(prompts: list[_Want], budget: int) -> list[_Want]:
    """The prompts that would not finish in this step, and are under half as long as an older one.

    Only then does passing save one prompt more time than it costs the other. The shortest come first.
    """
    passing, longest = [], 0
    for sequence, tokens in prompts:
        budget -= tokens
        if budget < 0 and 2 * tokens < longest:
            passing.append((sequence, tokens))
        longest = max(longest, tokens)
    return sorted(passing, key=lambda want: want[1])


class Scheduler:
    def __init__(
        self,
        outbox: Outbox,
        block_manager: BlockManager,
        sequences: SequenceTable,
        config: SchedulerConfig,
    ) -> None:
        self.steps_in_flight: dict[int, list[_ScheduledSequence]] = {}
        self.prompt_tokens = 0
        self._outbox = outbox
        self._block_manager = block_manager
        self._sequences = sequences
        self._config = config
        self._stages = config.shape.pipeline
        self._oldest_were_passed = False
        self._full_steps: set[int] = set()
        """Those in flight that have a chunk of a prompt and use the whole token budget."""
        self._full_step_seconds = inf

    def advance(self) -> None:
        while self._make_room():
            self._sequences.admit()
            is_slow = self._full_steps and self._full_step_seconds >= SLOW_CHUNK_SECONDS
            is_busy = len(self.steps_in_flight) >= max(1 if is_slow else 2, self._stages)
            if is_busy or not self._schedule_step(self._running()):
                return
        # The last decoding sequence has no block. After a switch of role, exports may hold the
        # blocks that it waits for, so they must go on without it.
        exporting = [s for s in self._running() if s.kind is SequenceKind.EXPORT]
        if exporting and not self.steps_in_flight:
            self._schedule_step(exporting)

    def step_ended(self, number: int, reports: list[StepEnded]) -> None:
        """Applies a step's results. `reports` has one from each rank, in rank order."""
        samples = reports[self._config.shape.sampling_rank].samples
        failures = {key: failure for report in reports for key, failure in report.failures.items()}
        outputs: defaultdict[int, list[tuple[int, Sample]]] = defaultdict(list)
        finished = []
        if number in self._full_steps:
            self._full_steps.remove(number)
            self._full_step_seconds = max(report.seconds for report in reports)
        for scheduled in self.steps_in_flight.pop(number):
            sequence = scheduled.sequence
            sequence.steps_in_flight -= 1
            if sequence.state is SequenceState.ENDED:
                self._sequences.free_blocks(sequence)
                continue
            if sequence.number in failures:
                self._sequences.end(sequence, ReplyOutcome.FAILED, failures[sequence.number])
                continue
            sequence.computed_tokens = scheduled.end
            self._block_manager.publish(sequence)
            sample = samples[sequence.number] if scheduled.samples else None
            if scheduled.chunk:
                digests = [report.digests.get(sequence.number, []) for report in reports]
                self._outbox.send(
                    sequence.session, exports.with_results(scheduled.chunk, digests, sample)
                )
                if sample:
                    sequence.move(SequenceState.EXPORTED)
            elif sample:
                sequence.tokens.append(sample.token)
                outputs[sequence.session].append((sequence.attempt, sample))
                if sequence.sampling.finish_reason(sample.token, sequence.generated):
                    finished.append(sequence)
        for session, tokens in outputs.items():
            self._outbox.send(session, Tokens(tokens))
        for sequence in finished:
            self._sequences.end(sequence, ReplyOutcome.DONE)

    def _running(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self._sequences.admitted
            if sequence.state is SequenceState.RUNNING
        ]

    def _schedulable_tokens(self, sequence: Sequence) -> int:
        """How many of the sequence's tokens a new step could compute.

        If all its known tokens are scheduled, a step in flight is sampling the next one. The ranks of
        a single stage will have that token by the time they need it, so it can be scheduled too.
        """
        if sequence in self._sequences.grammars.waiters:
            return 0
        unscheduled = len(sequence.tokens) - sequence.scheduled_tokens
        may_continue = len(sequence.tokens) + 1 < sequence.max_length
        if unscheduled == 0 and may_continue and self._stages == 1:
            return 1
        return max(unscheduled, 0)

    def _needs_block(self, sequence: Sequence) -> bool:
        capacity = len(sequence.block_table) * self._block_manager.block_size
        return sequence.scheduled_tokens == capacity and self._schedulable_tokens(sequence) > 0

    def _make_room(self) -> bool:
        """Gives a block to each sequence whose next token needs one. False means that one must wait.

        When no block is left, the youngest sequence is preempted, once no step is in flight. The
        oldest is never preempted, so it always finishes. At worst it waits for handoffs to end, or
        for quarantined blocks to be released.
        """
        for sequence in [s for s in self._running() if self._needs_block(s)]:
            while sequence.state is SequenceState.RUNNING:
                if self._block_manager.append_block(sequence):
                    break
                preemptible = [s for s in self._running() if s.kind is SequenceKind.LOCAL]
                if self.steps_in_flight or len(preemptible) == 1:
                    return False
                self._sequences.preempt(preemptible[-1])
        return True

    def _schedule_step(self, running: list[Sequence]) -> bool:
        decodes: list[_Want] = []
        prompts: list[_Want] = []
        for sequence in running:
            if wanted := self._schedulable_tokens(sequence):
                is_decoding = wanted == 1 and sequence.scheduled_tokens >= len(sequence.data.prompt)
                (decodes if is_decoding else prompts).append((sequence, wanted))
        del decodes[-(-len(running) // self._stages) :]
        if not decodes and not prompts and not self._sequences.retired:
            return False

        step = Step(self._outbox.number(), [], {}, self._sequences.retired)
        self._sequences.retired = []
        batch = self.steps_in_flight[step.number] = []
        budget = self._config.batch_tokens
        # The passing prompts get the step to themselves, or they would wait for one more chunk.
        passing = [] if self._oldest_were_passed else _passing(prompts, budget - len(decodes))
        self._oldest_were_passed = bool(passing)
        for sequence, wanted in decodes + (passing or prompts):
            if not budget:
                break
            count = min(wanted, budget)
            budget -= count
            batch.append(self._add_slice(step, sequence, count))
        if prompts and not budget:
            self._full_steps.add(step.number)
        self._outbox.commands.append(step)
        return True

    def _add_slice(self, step: Step, sequence: Sequence, count: int) -> _ScheduledSequence:
        start, end = sequence.scheduled_tokens, sequence.scheduled_tokens + count
        samples = end >= len(sequence.tokens)
        chunk = None
        if sequence.kind is SequenceKind.EXPORT:
            chunk = exports.next_chunk(
                sequence, end, self._block_manager.block_size, self._config.fingerprint
            )
        if not sequence.sent_blocks:
            step.admitted[sequence.number] = sequence.current_data()
        tokens = sequence.tokens[start:end]
        new_blocks = sequence.block_table[sequence.sent_blocks :]
        digest = chunk.blocks if chunk and self._config.checksums else []
        step.slices.append(Slice(sequence.number, start, tokens, new_blocks, samples, digest))
        sequence.scheduled_tokens, sequence.sent_blocks = end, len(sequence.block_table)
        sequence.steps_in_flight += 1
        self.prompt_tokens += max(0, min(end, len(sequence.data.prompt)) - start)
        return _ScheduledSequence(sequence, start, end, samples, chunk)
