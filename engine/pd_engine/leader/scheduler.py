"""Continuous batching with chunked prefill: plans each step, and sends out the tokens it produced.

A step is one flat batch. It has one token for each sequence that is decoding, and the oldest prompts
fill the rest of the token budget. Short prompts pass long ones, but only in every second step, so a
long one is never starved. In the same way, a stream that was just handed over passes all prompts.

Several steps are in flight at once, so that the ranks never wait for the leader. Without pipeline
parallelism, the next step is sent before this one's tokens are known. With it, there is one step for
each stage, and each step has different sequences.

With speculation, a decoding sequence may have proposed tokens after its own. They count as neither
scheduled nor computed until they are accepted, and nothing is planned ahead of such a step.
"""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace

from pd_engine.leader import exports
from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.grammars import GrammarCache
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.leader.speculation import Speculation
from pd_engine.protocol.commands import Slice, Step, StepEnded
from pd_engine.protocol.messages import Chunk, ReplyOutcome, Tokens
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Shape

SLOW_CHUNK_SECONDS = 0.2
"""Nothing is queued behind a chunk that takes this long. The ranks then idle for a millisecond or so
between chunks, but a short prompt waits for one chunk and not for two."""

LEAD_SECONDS, LEAD_SHARE = 0.004, 0.25
"""While a handoff is under way, the next step is planned only this long before the running one should
end, or this share of its length. A commit meanwhile then joins that step, and not the one after."""
_TIMER_SECONDS = 0.001
"""A timer may fire this early."""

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
    piece: Slice
    start: int
    end: int
    """How many of its tokens will have KV after the step, apart from proposals."""
    chunk: Chunk | None
    """For an export, what decode may read after the step."""

    @property
    def decodes(self) -> bool:
        """A chunk that recomputes one token after a preemption is no decode, and samples nothing."""
        return self.piece.sample and _is_decoding(self.sequence, self.start, self.end - self.start)


def _is_decoding(sequence: Sequence, start: int, count: int) -> bool:
    return count == 1 and start >= len(sequence.data.prompt)


def _extend(sequence: Sequence, samples: list[Sample], out: list[tuple[int, Sample]]) -> bool:
    """Takes a step's samples up to the answer's end, and returns whether that came."""
    for sample in samples:
        sequence.tokens.append(sample.token)
        out.append((sequence.attempt, sample))
        if sample.accepted:
            sequence.computed_tokens = sequence.scheduled_tokens = len(sequence.tokens)
        if sequence.sampling.finish_reason(sample.token, sequence.generated):
            return True
    return False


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
        grammars: GrammarCache,
        config: SchedulerConfig,
        speculation: Speculation | None = None,
    ) -> None:
        self.speculation = speculation
        self.steps_in_flight: dict[int, list[_ScheduledSequence]] = {}
        self.prompt_tokens = 0
        self._outbox = outbox
        self._block_manager = block_manager
        self._sequences = sequences
        self._grammars = grammars
        self._config = config
        self._stages = config.shape.pipeline
        self._oldest_were_passed = self._prompts_sat_out = False
        self._full_steps: set[int] = set()
        """Those in flight that have a chunk of a prompt and use the whole token budget."""
        self._full_step_seconds = inf
        self._recent_seconds: deque[float] = deque(maxlen=3)
        self._began_at = 0.0
        """When the oldest step in flight began to run."""
        self.wake_at: float | None = None
        """When `advance` must be called again, even if nothing has happened."""

    @property
    def is_busy(self) -> bool:
        return bool(self.steps_in_flight)

    @property
    def proposed(self) -> tuple[int, int]:
        counts = self.speculation
        return (counts.accepted_tokens, counts.rejected_tokens) if counts else (0, 0)

    def advance(self, now: float) -> None:
        self.wake_at = None
        if not self.steps_in_flight:
            self._began_at = now
        while self._make_room():
            self._sequences.admit()
            is_slow = self._full_steps and self._full_step_seconds >= SLOW_CHUNK_SECONDS
            is_busy = len(self.steps_in_flight) >= max(1 if is_slow else 2, self._stages)
            if is_busy or self._awaits_tokens() or self._is_early(now):
                return
            if not self._schedule_step(self._running()):
                return
        # The last decoding sequence has no block. After a switch of role, exports may hold the
        # blocks that it waits for, so they must go on without it.
        exporting = [s for s in self._running() if s.kind is SequenceKind.EXPORT]
        if exporting and not self.steps_in_flight:
            self._schedule_step(exporting)

    def step_ended(self, number: int, reports: list[StepEnded], now: float) -> None:
        """Applies a step's results. `reports` has one from each rank, in rank order."""
        sampled = reports[self._config.shape.sampling_rank]
        failures = {key: failure for report in reports for key, failure in report.failures.items()}
        outputs: defaultdict[int, list[tuple[int, Sample]]] = defaultdict(list)
        finished = []
        if number in self._full_steps:
            self._full_steps.remove(number)
            self._full_step_seconds = max(report.seconds for report in reports)
        batch, self._began_at = self.steps_in_flight.pop(number), now
        if batch:
            self._recent_seconds.append(max(report.seconds for report in reports))
        if self.speculation and batch and all(each.decodes for each in batch):
            self.speculation.decode_step_ended([each.piece for each in batch], sampled)
        for scheduled in batch:
            sequence = scheduled.sequence
            sequence.steps_in_flight -= 1
            if sequence.state is SequenceState.ENDED:
                self._sequences.free_blocks(sequence)
                continue
            if sequence.number in failures:
                self._sequences.end(sequence, ReplyOutcome.FAILED, failures[sequence.number])
                continue
            sequence.computed_tokens = scheduled.end
            sample = sampled.samples[sequence.number] if scheduled.piece.sample else None
            if scheduled.chunk:
                digests = [report.digests.get(sequence.number, []) for report in reports]
                self._outbox.send(
                    sequence.session, exports.with_results(scheduled.chunk, digests, sample)
                )
                if sample:
                    sequence.move(SequenceState.EXPORTED)
            elif sample:
                samples = [*sampled.accepted.get(sequence.number, ()), sample]
                if _extend(sequence, samples, outputs[sequence.session]):
                    finished.append(sequence)
                if self.speculation:
                    self.speculation.slice_ended(sequence, scheduled.piece, sampled)
            self._block_manager.publish(sequence)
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
        if sequence in self._grammars.waiters:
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

    def _is_early(self, now: float) -> bool:
        """Whether to put the next step off. If the running one ends first, the ranks wait a moment."""
        seconds = min(self._recent_seconds, default=0)
        if next(iter(self.steps_in_flight), None) in self._full_steps:
            seconds = self._full_step_seconds
        due = self._began_at + seconds - max(LEAD_SECONDS, LEAD_SHARE * seconds)
        if now + _TIMER_SECONDS >= due or not self.steps_in_flight or self._stages > 1:
            return False
        if any(sequence.kind is SequenceKind.IMPORT for sequence in self._sequences.admitted):
            self.wake_at = due
        return self.wake_at is not None

    def _awaits_tokens(self) -> bool:
        """Whether the next step must wait for the tokens of those in flight, in order to speculate.

        The whole batch waits. Otherwise a sequence that speculates would miss every second step.
        """
        if not (self.speculation and self.steps_in_flight and self._stages == 1):
            return False
        if any(each.piece.speculates for step in self.steps_in_flight.values() for each in step):
            return True
        return not self.speculation.drafts and bool(self._lengths(*self._wants(self._running())))

    def _wants(self, running: list[Sequence]) -> tuple[list[_Want], list[_Want]]:
        """Those of the sequences that are decoding, and those of the prompts."""
        decodes: list[_Want] = []
        prompts: list[_Want] = []
        for sequence in running:
            if wanted := self._schedulable_tokens(sequence):
                is_decoding = _is_decoding(sequence, sequence.scheduled_tokens, wanted)
                (decodes if is_decoding else prompts).append((sequence, wanted))
        return decodes, prompts

    def _lengths(self, decodes: list[_Want], prompts: list[_Want]) -> Mapping[Sequence, int]:
        """Prompts leave no arithmetic idle, so beside them nothing new is proposed."""
        spare = self._config.batch_tokens - len(decodes)
        if not self.speculation or prompts or spare <= 0:
            return {}
        return self.speculation.lengths([sequence for sequence, _ in decodes], spare)

    def _schedule_step(self, running: list[Sequence]) -> bool:
        decodes, prompts = self._wants(running)
        del decodes[-(-len(running) // self._stages) :]
        if not decodes and not prompts and not self._sequences.retired:
            return False

        step = Step(self._outbox.number(), [], {}, self._sequences.retired)
        self._sequences.retired = []
        batch = self.steps_in_flight[step.number] = []
        budget = self._config.batch_tokens
        lengths, spare = self._lengths(decodes, prompts), budget - len(decodes)
        for sequence, wanted in decodes + self._prompts_for_step(decodes, prompts):
            if not budget:
                break
            spare = min(spare, budget - 1)
            scheduled = self._add_slice(step, sequence, min(wanted, budget))
            if self.speculation and scheduled.decodes and sequence.kind is SequenceKind.LOCAL:
                self._speculate(self.speculation, scheduled, lengths.get(sequence, 0), spare)
                step.slices[-1] = scheduled.piece
                spare -= len(scheduled.piece.proposals)
            budget -= scheduled.end - scheduled.start + len(scheduled.piece.proposals)
            batch.append(scheduled)
        if prompts and not budget:
            self._full_steps.add(step.number)
        self._outbox.commands.append(step)
        return True

    def _prompts_for_step(self, decodes: list[_Want], prompts: list[_Want]) -> list[_Want]:
        """Whatever passes gets the step to itself, or it would wait for one more chunk.

        A stream that was just handed over has already waited through one since its first token.
        """
        has_newcomer = any(not sequence.sent_blocks for sequence, _ in decodes)
        self._prompts_sat_out = has_newcomer and bool(prompts) and not self._prompts_sat_out
        if self._prompts_sat_out:
            return []
        budget = self._config.batch_tokens - len(decodes)
        passing = [] if self._oldest_were_passed else _passing(prompts, budget)
        self._oldest_were_passed = bool(passing)
        return passing or prompts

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
        return _ScheduledSequence(sequence, step.slices[-1], start, end, chunk)

    def _speculate(
        self, speculation: Speculation, scheduled: _ScheduledSequence, length: int, spare: int
    ) -> None:
        """Adds proposals to a decode's slice, and asks for the next draft. Neither preempts anyone."""
        sequence, piece, end = scheduled.sequence, scheduled.piece, scheduled.end
        # A draft has been paid for already, so all of it is verified.
        wanted = max(0, spare) if speculation.drafts else length
        proposals = speculation.proposals(sequence, wanted) if piece.tokens else []
        draft = length if speculation.drafts else 0
        if not proposals and not draft:
            return
        needed = min(end + len(proposals) + draft, sequence.max_length - 1)
        kept_blocks = len(self._sequences.admitted) - 1
        room = min(needed, self._block_manager.lend_room(sequence, needed, kept_blocks)) - end
        scheduled.piece = replace(
            piece,
            new_blocks=piece.new_blocks + sequence.block_table[sequence.sent_blocks :],
            proposals=proposals[:room],
            draft=max(0, room - len(proposals)),
        )
        sequence.sent_blocks = len(sequence.block_table)
