"""Runs sequences on vLLM, which owns the blocks. The ledger here only mirrors what it should hold.

vLLM frees an export when its lease runs out, and a decode worker that reads it later gets another
prompt's KV with no error. So decode holds its tokens back until prefill confirms, by its own clock,
that the lease was still running after the read had ended. vLLM has by then put what it read in its
prefix cache, so a read shares its cache salt only for as long as decode's own clock proves the lease.
"""

import math
from collections import defaultdict, deque

from pd_engine.leader.intake import FollowUp, Intake, Submission
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.leader.startup import LoadedWorker
from pd_engine.leader.status import StatusReporter
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.hashing import token_hash
from pd_engine.protocol.messages import (
    Abort,
    Chunk,
    Commit,
    ExportSummary,
    Forget,
    Introduce,
    Release,
    ReplyOutcome,
    Ticket,
    Tokens,
    TransferEnded,
)
from pd_engine.protocol.sampling import Sample
from pd_engine.settings import WorkerSettings
from pd_engine.vllm import wire
from pd_engine.vllm.jobs import Call, HangUp, Job, Notify, Post
from pd_engine.vllm.step_times import StepEstimates

ANSWER_SECONDS = 1
"""A vLLM that answers probes is taken to report a finished prompt within this long."""
READ_SHARE = 2 / 3
"""Of a lease, for decode to read in. In the rest, an abort must take effect."""
POSTED_STEPS = 2
"""How many steps' worth of prompts wait in vLLM, behind the one that it is computing."""


class VllmServing(Intake):
    proposed = 0, 0

    def __init__(
        self, outbox: Outbox, settings: WorkerSettings, loaded: LoadedWorker, now: float
    ) -> None:
        super().__init__(outbox, settings, loaded)
        self.calls: list[Call] = []
        self.jobs: dict[Sequence, Job] = {}
        self.prompt_tokens = 0
        self.alive_at = self.progressed_at = self._now = now
        """When the last probe that vLLM answered was sent, and when it was last seen to work."""
        caching = self.offer.prefix_caching
        self.reporter = StatusReporter(self.block_manager, self.sequences, self, caching, now)
        self._steps = StepEstimates(self.reporter, self.offer.batch_tokens)
        self._outbox, self._lease_seconds = outbox, settings.vllm_lease_seconds
        self._posted: dict[int, Job] = {}
        self._reading: dict[Job, None] = {}
        """The imports that vLLM has been given, until their first token."""
        self._unposted: deque[Job] = deque()
        self._exporting: dict[Job, None] = {}
        """The exports that wait to be given to vLLM, and those that it is computing."""
        self._tokens: defaultdict[int, list[tuple[int, Sample]]] = defaultdict(list)
        self._epoch = 0
        """Part of every cache salt. No value is used again, or is the number of a job."""
        self._canary: int | None = None
        self._worked_at = self._lacked_room_at = -math.inf

    @property
    def is_busy(self) -> bool:
        """An import does not count, since it may be waiting for its source."""
        return len(self._posted) > len(self._reading) or self._canary is not None

    def source_changed(self, session: int, message: Introduce | Forget) -> None:
        """A ticket says where its export is."""

    def follow_up(self, session: int, message: FollowUp, now: float) -> None:
        self._expire_reads(now)
        sequence = self.sequences.live.get((session, message.attempt))
        if sequence is None:
            if isinstance(message, Chunk) and message.ticket:
                self.calls.append(Notify(wire.COMPLETIONS, wire.release(message.ticket.content)))
            return
        job = self.jobs[sequence]
        match message, sequence.state:
            case Chunk(), SequenceState.READING if job.posted_at is None:
                self._read(job, message, now)
            case Release(), SequenceState.EXPORTED if now < job.deadline:
                self.sequences.end(sequence, ReplyOutcome.DONE)
            case Release(), SequenceState.EXPORTED:
                text = "the export's lease may have run out before decode had read it"
                self.sequences.fail(sequence, Code.KV_TRANSFER_TIMEOUT, text)
            case Commit(), SequenceState.TRANSFERRED:
                self._commit(job)
            case Abort(), SequenceState.RUNNING if job in self._exporting:
                job.is_aborted = True  # The reply waits for the ticket, by which decode frees it.
            case Abort(), _:
                self.sequences.end(sequence, ReplyOutcome.ABORTED)
            case _:
                text = f"a {type(message).__name__} came while {sequence.state.name.lower()}"
                self.sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, text)

    def produced(self, number: int, samples: list[Sample], now: float) -> None:
        self._expire_reads(now)
        if not (job := self._posted.get(number)):
            return
        sequence = job.sequence
        self._worked_at = self.progressed_at = now
        if sequence.state is SequenceState.RUNNING and job.heard_at is None:
            self._computed(job)
        elif sequence.state is SequenceState.RUNNING:
            self._steps.decoded(job, len(samples), self._posted.values(), now)
        job.heard_at = now
        job.held += samples
        if job in self._reading:
            self._end_transfer(job, complete=sequence.state is SequenceState.READING)
        elif sequence.state is SequenceState.RUNNING:
            self._deliver(job)

    def ended(self, number: int, ticket: bytes | None, failure: Failure | None, now: float) -> None:
        """vLLM's answer is complete. Only an export's has a ticket."""
        self._expire_reads(now)
        if ticket or number == self._canary:
            self._worked_at = self.progressed_at = now
            self._canary = None
        if not (job := self._posted.pop(number, None)):
            return
        sequence, job.has_ended = job.sequence, True
        self._exporting.pop(job, None)
        if job in self._reading:
            if failure and failure.code is Code.INVALID_REQUEST:
                self.calls.append(Notify(wire.COMPLETIONS, wire.release(job.ticket)))
            del self._reading[job]  # `TransferEnded` follows the reply.
            if failure and failure.code is Code.INTERNAL_ERROR:
                failure = Failure(
                    Code.KV_TRANSFER_FAILED, f"the KV was not read: {failure.message}"
                )
        if sequence.state is SequenceState.ENDED:
            return
        if ticket:
            self._export(job, ticket, now)
        if job.is_aborted:
            self.sequences.end(sequence, ReplyOutcome.ABORTED)
        elif failure:
            self.sequences.end(sequence, ReplyOutcome.FAILED, failure)
        elif sequence.state not in (SequenceState.EXPORTED, SequenceState.TRANSFERRED):
            self.sequences.fail(sequence, Code.INTERNAL_ERROR, "vLLM ended the answer early")

    def advance(self, now: float) -> None:
        self._expire_reads(now)
        self._send_tokens()
        self._steps.advance(now)
        self.sequences.expire(now)
        for job in [job for job in self.jobs.values() if job.sequence.state is SequenceState.ENDED]:
            self._drop(job)
        if not self.is_busy:
            self.progressed_at = now
        self.sequences.admit()
        self._post_exports()

    def _take(self, sequence: Sequence, message: Submission) -> Failure | None:
        if refusal := wire.refusal(sequence.sampling):
            return refusal
        job = self.jobs[sequence] = Job(sequence, self._outbox.number(), self._now)
        job.owes_transfer_ended = sequence.kind is SequenceKind.IMPORT
        job.replay = list(wire.replayed(sequence.data))
        return None

    def _admitted(self, sequence: Sequence) -> None:
        if sequence.kind is SequenceKind.EXPORT:
            self._unposted.append(self.jobs[sequence])
        elif sequence.kind is SequenceKind.LOCAL:
            self._post(self.jobs[sequence], None)

    def _post_exports(self) -> None:
        """vLLM gets only enough prompts to stay busy, since one that it has is never aborted.

        An abort that crosses the prompt's last step loses the ticket, and the export with it.
        """
        behind = [job.sequence for job in self._exporting][1:]
        tokens = sum(len(each.tokens) - each.computed_tokens for each in behind)
        while self._unposted and tokens < POSTED_STEPS * self.offer.batch_tokens:
            job = self._unposted.popleft()
            if (sequence := job.sequence).state is not SequenceState.ENDED:
                tokens += bool(self._exporting) * (len(sequence.tokens) - sequence.computed_tokens)
                self._exporting[job] = None
                self._post(job, None)

    def _awaiting_first_chunk(self) -> list[Sequence]:
        waiting = (job.sequence for job in self.jobs.values() if job.posted_at is None)
        return [sequence for sequence in waiting if sequence.state is SequenceState.READING]

    def _post(self, job: Job, ticket: bytes | None) -> None:
        sequence, job.posted_at = job.sequence, self._now
        epoch = job.number if job.is_private else self._epoch
        if sequence.kind is SequenceKind.EXPORT:
            body = wire.prefill(job.number, sequence.data, epoch)
        else:
            body = wire.generation(job.number, sequence.data, epoch, ticket)
        self._posted[job.number] = job
        self.calls.append(Post(job.number, body, sequence.sampling.logprobs))

    def _computed(self, job: Job) -> None:
        sequence = job.sequence
        self._steps.prompt_ended(job)
        self.prompt_tokens += max(0, len(sequence.data.prompt) - sequence.computed_tokens)
        self._mirror(sequence, len(sequence.tokens))

    def _mirror(self, sequence: Sequence, computed: int) -> None:
        """If the ledger has no block to give, vLLM is preempting."""
        room = self.block_manager.lend_room(sequence, computed, kept_blocks=0)
        if room < computed:
            self._lacked_room_at = self._now
        sequence.computed_tokens = min(computed, room)
        if not self.jobs[sequence].is_private:
            self.block_manager.publish(sequence)

    def _summary(self, sequence: Sequence) -> ExportSummary:
        return ExportSummary(self.offer.source.fingerprint, token_hash(sequence.tokens))

    def _export(self, job: Job, content: bytes, now: float) -> None:
        sequence = job.sequence
        self._computed(job)
        began = max(job.posted_at or 0, self.alive_at - ANSWER_SECONDS)
        job.deadline = began + self._lease_seconds
        lease = self._lease_seconds
        ticket = Ticket(content, began + READ_SHARE * lease - now, lease)
        summary, end = self._summary(sequence), len(sequence.tokens)
        chunk = Chunk(sequence.attempt, 0, end, [], summary=summary, ticket=ticket)
        self._outbox.send(sequence.session, chunk)
        sequence.move(SequenceState.EXPORTED)

    def _read(self, job: Job, chunk: Chunk, now: float) -> None:
        if chunk.ticket is None or chunk.summary != self._summary(job.sequence):
            text = "prefill computed other tokens, or with another model"
            self.sequences.fail(job.sequence, Code.KV_HANDOFF_MISMATCH, text)
            return
        job.deadline = now + chunk.ticket.seconds
        # The ticket may have been held up on its way, and then has less time than it says.
        job.held_until = job.submitted_at + chunk.ticket.lease_seconds
        job.is_private = job.deadline > job.held_until
        job.ticket, self._reading[job] = chunk.ticket.content, None
        self._post(job, job.ticket)

    def _end_transfer(self, job: Job, complete: bool) -> None:
        self._reading.pop(job, None)
        job.owes_transfer_ended = False
        self._outbox.send(job.sequence.session, TransferEnded(job.sequence.attempt, complete))
        if complete:
            job.sequence.move(SequenceState.TRANSFERRED)

    def _commit(self, job: Job) -> None:
        sequence = job.sequence
        sequence.kind = SequenceKind.LOCAL
        sequence.move(SequenceState.RUNNING)
        self._deliver(job)
        if job.has_ended and sequence.state is SequenceState.RUNNING:
            self.sequences.fail(sequence, Code.INTERNAL_ERROR, "vLLM ended the answer early")

    def _deliver(self, job: Job) -> None:
        sequence, samples, job.held = job.sequence, job.held, []
        for sample in samples:
            if job.replay:
                if job.replay.pop(0) != sample.token:
                    text = "vLLM could not resume the answer, since it now generates other tokens"
                    self.sequences.fail(sequence, Code.INTERNAL_ERROR, text)
                    return
                continue
            sequence.tokens.append(sample.token)
            self._tokens[sequence.session].append((sequence.attempt, sample))
            if sequence.sampling.finish_reason(sample.token, sequence.generated):
                self._mirror(sequence, len(sequence.tokens) - 1)
                self._send_tokens()
                self.sequences.end(sequence, ReplyOutcome.DONE)
                return
        self._mirror(sequence, len(sequence.tokens) - 1)

    def _send_tokens(self) -> None:
        while self._tokens:
            session, tokens = self._tokens.popitem()
            self._outbox.send(session, Tokens(tokens))

    def _drop(self, job: Job) -> None:
        """An aborted import runs on until it has read its export, which is what frees that."""
        if job in self._reading:
            return
        del self.jobs[job.sequence]
        self._exporting.pop(job, None)
        if job.owes_transfer_ended:
            self._end_transfer(job, complete=False)
        is_unanswered = job.posted_at is not None and self._worked_at < job.posted_at
        if self._posted.pop(job.number, None):
            self.calls.append(HangUp(job.number))
            is_unanswered |= self._now - self._worked_at >= ANSWER_SECONDS
        if is_unanswered and self._canary is None:
            # If every request were given up in time, a hung engine would never count as stalled.
            self._canary = self._outbox.number()
            self.calls.append(Post(self._canary, wire.canary(self._canary)))

    def _expire_reads(self, now: float) -> None:
        """It runs before each event, so that after a pause no token passes ahead of it."""
        self._now = now
        overdue = [job for job in self._reading if now >= job.deadline]
        for job in overdue:
            if job.sequence.state is not SequenceState.ENDED:
                self._give_up(job)
            self._end_transfer(job, complete=False)
        if shared := [job.held_until for job in overdue if not job.is_private]:
            self._distrust_cache(too_late_to_abort=now + ANSWER_SECONDS >= min(shared))

    def _give_up(self, job: Job) -> None:
        """vLLM reserves nothing, so if running streams took the import's blocks, nothing failed."""
        if self._lacked_room_at >= job.submitted_at:
            self.sequences.end(job.sequence, ReplyOutcome.DRAINING)
        else:
            text = "vLLM had not read the KV when the export's lease neared its end"
            self.sequences.fail(job.sequence, Code.KV_TRANSFER_TIMEOUT, text)

    def _distrust_cache(self, too_late_to_abort: bool) -> None:
        """Hands back each sequence that may yet find the doubtful blocks under the old salt.

        A running one looks them up again if vLLM preempts it. That is a danger only if the read
        can no longer be aborted within its lease.
        """
        self._epoch = self._outbox.number()
        self.block_manager.device.withdraw_all()
        for job in self._posted.values():
            at_risk = not job.is_private and (job.heard_at is None or too_late_to_abort)
            if at_risk and job.sequence.state is not SequenceState.ENDED:
                self.sequences.end(job.sequence, ReplyOutcome.DRAINING)
