"""Decides what runs in each step, and hands out what the step produced.

A step is one flat batch: a token for each sequence that is decoding, then as much of the oldest
prompts as the budget allows. More than one step is out at a time, so the ranks never wait for the
leader. A single stage is sent the next step before the tokens of this one are known; a pipeline is
sent a step for each stage, with different sequences in each.
"""

from collections import defaultdict
from dataclasses import dataclass

from pd_engine.leader import exports
from pd_engine.leader.memory import Memory
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.roster import Roster
from pd_engine.leader.sequence import Kind, Sequence, Stage
from pd_engine.protocol.commands import Slice, Step, StepEnded
from pd_engine.protocol.messages import Chunk, Outcome, Tokens
from pd_engine.protocol.sampling import Sample
from pd_engine.protocol.topology import Shape


@dataclass(frozen=True, slots=True)
class Policy:
    shape: Shape
    batch_tokens: int
    fingerprint: str
    checksums: bool


@dataclass(slots=True)
class _Share:
    sequence: Sequence
    end: int
    samples: bool
    chunk: Chunk | None


class Scheduler:
    def __init__(self, outbox: Outbox, memory: Memory, roster: Roster, policy: Policy) -> None:
        self.steps_out: dict[int, list[_Share]] = {}
        self.prompt_tokens = 0
        self._outbox = outbox
        self._memory = memory
        self._roster = roster
        self._policy = policy
        self._stages = policy.shape.pipeline

    def advance(self) -> None:
        while self._make_room():
            self._roster.admit()
            if len(self.steps_out) >= max(2, self._stages) or not self._plan_step():
                return

    def step_ended(self, number: int, reports: list[StepEnded]) -> None:
        """Takes every rank's report, in rank order."""
        samples = reports[self._policy.shape.sampling_rank].samples
        failures = {key: failure for report in reports for key, failure in report.failures.items()}
        outputs: defaultdict[int, list[tuple[int, Sample]]] = defaultdict(list)
        finished = []
        for share in self.steps_out.pop(number):
            sequence, tenancy = share.sequence, share.sequence.held
            tenancy.steps_out -= 1
            if sequence.stage is Stage.ENDED:
                self._roster.vacate(sequence)
                continue
            if tenancy.number in failures:
                self._roster.end(sequence, Outcome.FAILED, failures[tenancy.number])
                continue
            tenancy.computed = share.end
            self._memory.publish(sequence)
            sample = samples[tenancy.number] if share.samples else None
            if share.chunk:
                digests = [report.digests.get(tenancy.number, []) for report in reports]
                self._outbox.send(sequence.session, exports.filled(share.chunk, digests, sample))
                if sample:
                    sequence.move(Stage.EXPORTED)
            elif sample:
                sequence.tokens.append(sample.token)
                outputs[sequence.session].append((sequence.attempt, sample))
                if sequence.sampling.finish_reason(sample.token, sequence.generated):
                    finished.append(sequence)
        for session, tokens in outputs.items():
            self._outbox.send(session, Tokens(tokens))
        for sequence in finished:
            self._roster.end(sequence, Outcome.DONE)

    def _running(self) -> list[Sequence]:
        return [sequence for sequence in self._roster.seated if sequence.stage is Stage.RUNNING]

    def _wanted(self, sequence: Sequence) -> int:
        """How many of its tokens a new step could compute."""
        known = len(sequence.tokens) - sequence.held.planned
        goes_on = len(sequence.tokens) + 1 < sequence.longest
        return 1 if known == 0 and goes_on and self._stages == 1 else max(known, 0)

    def _is_full(self, sequence: Sequence) -> bool:
        tenancy = sequence.held
        capacity = len(tenancy.blocks) * self._memory.block_size
        return tenancy.planned == capacity and self._wanted(sequence) > 0

    def _make_room(self) -> bool:
        """Gives a block to each sequence that needs one for its next token.

        With none left, the youngest is preempted, but only once no step is out. The oldest never is,
        so it always finishes: at worst it waits for reservations to commit, or quarantine to end.
        """
        for sequence in [s for s in self._running() if self._is_full(s)]:
            while sequence.stage is Stage.RUNNING and not self._memory.grow(sequence):
                rivals = [rival for rival in self._running() if rival.kind is Kind.LOCAL]
                if self.steps_out or len(rivals) == 1:
                    return False
                self._roster.preempt(rivals[-1])
        return True

    def _plan_step(self) -> bool:
        running = self._running()
        wants = [(sequence, self._wanted(sequence)) for sequence in running]
        fair_share = -(-len(running) // self._stages)
        decodes = [want for want in wants if want[1] == 1][:fair_share]
        prompts = [want for want in wants if want[1] > 1]
        if not decodes and not prompts and not self._roster.retired:
            return False

        step = Step(self._outbox.number(), [], {}, self._roster.retired)
        self._roster.retired = []
        shares = self.steps_out[step.number] = []
        budget = self._policy.batch_tokens
        for sequence, wanted in decodes + prompts:
            if not budget:
                break
            count = min(wanted, budget)
            budget -= count
            shares.append(self._add_slice(step, sequence, count))
        self._outbox.commands.append(step)
        return True

    def _add_slice(self, step: Step, sequence: Sequence, count: int) -> _Share:
        tenancy = sequence.held
        start, end = tenancy.planned, tenancy.planned + count
        samples = end >= len(sequence.tokens)
        chunk = None
        if sequence.kind is Kind.EXPORT:
            chunk = exports.next_chunk(
                sequence, end, self._memory.block_size, self._policy.fingerprint
            )
        if not tenancy.told:
            step.admitted[tenancy.number] = sequence.resubmission()
        tokens, new_blocks = sequence.tokens[start:end], tenancy.blocks[tenancy.told :]
        digest = chunk.blocks if chunk and self._policy.checksums else []
        step.slices.append(Slice(tenancy.number, start, tokens, new_blocks, samples, digest))
        tenancy.planned, tenancy.told = end, len(tenancy.blocks)
        tenancy.steps_out += 1
        self.prompt_tokens += max(0, min(end, len(sequence.submission.prompt)) - start)
        return _Share(sequence, end, samples, chunk)
