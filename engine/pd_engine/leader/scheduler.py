"""Decides what runs in each step, and hands out what the step produced.

A step is one flat batch: a token for each sequence that is decoding, then as much of the oldest
prompts as the budget allows. More than one step is out at a time, so the ranks never wait for the
leader. A single stage is sent the next step before the tokens of this one are known; a pipeline is
sent a step for each stage, with different sequences in each.
"""

from collections import defaultdict
from dataclasses import dataclass

from pd_engine.leader import exports
from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.protocol.commands import Slice, Step, StepEnded
from pd_engine.protocol.messages import Chunk, Outcome, Tokens
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Shape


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
    samples: bool
    chunk: Chunk | None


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

    def advance(self) -> None:
        while self._make_room():
            self._sequences.admit()
            is_busy = len(self.steps_in_flight) >= max(2, self._stages)
            if is_busy or not self._plan_step(self._running()):
                return
        # The last decoding sequence has no block. After a switch of role, exports may hold the
        # blocks that it waits for, so they must go on without it.
        exporting = [s for s in self._running() if s.kind is SequenceKind.EXPORT]
        if exporting and not self.steps_in_flight:
            self._plan_step(exporting)

    def step_ended(self, number: int, reports: list[StepEnded]) -> None:
        """Takes every rank's report, in rank order."""
        samples = reports[self._config.shape.sampling_rank].samples
        failures = {key: failure for report in reports for key, failure in report.failures.items()}
        outputs: defaultdict[int, list[tuple[int, Sample]]] = defaultdict(list)
        finished = []
        for share in self.steps_in_flight.pop(number):
            sequence = share.sequence
            sequence.steps_in_flight -= 1
            if sequence.state is SequenceState.ENDED:
                self._sequences.free_blocks(sequence)
                continue
            if sequence.number in failures:
                self._sequences.end(sequence, Outcome.FAILED, failures[sequence.number])
                continue
            sequence.computed_tokens = share.end
            self._block_manager.publish(sequence)
            sample = samples[sequence.number] if share.samples else None
            if share.chunk:
                digests = [report.digests.get(sequence.number, []) for report in reports]
                self._outbox.send(sequence.session, exports.filled(share.chunk, digests, sample))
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
            self._sequences.end(sequence, Outcome.DONE)

    def _running(self) -> list[Sequence]:
        return [
            sequence
            for sequence in self._sequences.admitted
            if sequence.state is SequenceState.RUNNING
        ]

    def _wanted(self, sequence: Sequence) -> int:
        """How many of its tokens a new step could compute."""
        known = len(sequence.tokens) - sequence.scheduled_tokens
        goes_on = len(sequence.tokens) + 1 < sequence.max_length
        return 1 if known == 0 and goes_on and self._stages == 1 else max(known, 0)

    def _is_full(self, sequence: Sequence) -> bool:
        capacity = len(sequence.block_table) * self._block_manager.block_size
        return sequence.scheduled_tokens == capacity and self._wanted(sequence) > 0

    def _make_room(self) -> bool:
        """Gives a block to each sequence that needs one for its next token.

        With none left, the youngest is preempted, but only once no step is out. The oldest never is,
        so it always finishes: at worst it waits for handoffs or quarantine to end.
        """
        for sequence in [s for s in self._running() if self._is_full(s)]:
            while sequence.state is SequenceState.RUNNING and not self._block_manager.grow(
                sequence
            ):
                rivals = [rival for rival in self._running() if rival.kind is SequenceKind.LOCAL]
                if self.steps_in_flight or len(rivals) == 1:
                    return False
                self._sequences.preempt(rivals[-1])
        return True

    def _plan_step(self, running: list[Sequence]) -> bool:
        wants = [(sequence, self._wanted(sequence)) for sequence in running]
        fair_share = -(-len(running) // self._stages)
        decodes = [want for want in wants if want[1] == 1][:fair_share]
        prompts = [want for want in wants if want[1] > 1]
        if not decodes and not prompts and not self._sequences.retired:
            return False

        step = Step(self._outbox.number(), [], {}, self._sequences.retired)
        self._sequences.retired = []
        shares = self.steps_in_flight[step.number] = []
        budget = self._config.batch_tokens
        for sequence, wanted in decodes + prompts:
            if not budget:
                break
            count = min(wanted, budget)
            budget -= count
            shares.append(self._add_slice(step, sequence, count))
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
        tokens, new_blocks = (
            sequence.tokens[start:end],
            sequence.block_table[sequence.sent_blocks :],
        )
        digest = chunk.blocks if chunk and self._config.checksums else []
        step.slices.append(Slice(sequence.number, start, tokens, new_blocks, samples, digest))
        sequence.scheduled_tokens, sequence.sent_blocks = end, len(sequence.block_table)
        sequence.steps_in_flight += 1
        self.prompt_tokens += max(0, min(end, len(sequence.data.prompt)) - start)
        return _ScheduledSequence(sequence, start, end, samples, chunk)
