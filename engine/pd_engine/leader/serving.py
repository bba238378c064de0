"""A loaded worker: builds its parts, and passes each message and report to the part that needs it."""

from typing import cast

from pd_engine.leader import exports
from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.imports import Imports, slow_rate
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.pending import CommandEnded
from pd_engine.leader.scheduler import Scheduler, SchedulerConfig
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.leader.sources import Sources
from pd_engine.leader.speculation import Speculation
from pd_engine.leader.startup import LoadedWorker
from pd_engine.leader.status import StatusReporter
from pd_engine.leader.validation import Validator
from pd_engine.protocol.commands import CompileEnded, CopyEnded, ReadEnded, StepEnded
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import (
    Abort,
    Chunk,
    Commit,
    Generate,
    Prefill,
    Release,
    ReplyOutcome,
    Reserve,
)
from pd_engine.protocol.topology import Role
from pd_engine.settings import WorkerSettings

_KINDS = {Reserve: SequenceKind.IMPORT, Prefill: SequenceKind.EXPORT, Generate: SequenceKind.LOCAL}


class Serving:
    def __init__(
        self, outbox: Outbox, settings: WorkerSettings, loaded: LoadedWorker, now: float
    ) -> None:
        self.offer = offer = loaded.offer
        self.assets = loaded.assets
        self.role = settings.role
        fingerprint, blocks = offer.source.fingerprint, offer.source.blocks
        self.block_manager = BlockManager(
            outbox, offer.block_size, blocks, loaded.host_blocks, offer.prefix_caching
        )
        self.sequences = SequenceTable(outbox, self.block_manager, offer.max_sequences)
        config = SchedulerConfig(
            settings.shape, offer.batch_tokens, fingerprint, settings.verify_checksums
        )
        method = settings.speculation
        speculation = Speculation(method, settings.speculation_tokens) if method else None
        self.scheduler = Scheduler(outbox, self.block_manager, self.sequences, config, speculation)
        self.imports = Imports(
            outbox,
            self.block_manager,
            self.sequences,
            fingerprint=fingerprint,
            block_bytes=offer.block_bytes,
            transfer_seconds=settings.transfer_seconds,
            slow_bytes_per_second=slow_rate(settings, offer),
        )
        self.sources = Sources(outbox, fingerprint)
        self.reporter = StatusReporter(
            self.block_manager, self.sequences, self.scheduler, offer.prefix_caching, now
        )
        self._validator = Validator(
            self.assets.vocab_size, offer.context_tokens, offer.block_size, blocks
        )
        self._queue_seconds = settings.queue_seconds

    def submit(
        self, session: int, message: Reserve | Prefill | Generate, now: float
    ) -> Failure | None:
        """Queues a new sequence, or changes nothing and returns why it is refused."""
        if (session, message.attempt) in self.sequences.live:
            return Failure(Code.INTERNAL_ERROR, f"attempt {message.attempt} was submitted twice")
        if self.is_for_other_role(message):
            text = f"a {self.role} worker was sent a submission for the other role"
            return Failure(Code.INTERNAL_ERROR, text)
        deadline = now + self._queue_seconds
        sequence = Sequence(session, message.attempt, _KINDS[type(message)], message.data, deadline)
        if isinstance(message, Prefill):
            sequence.exported_tokens = message.export_from
        if refusal := self._validator.refusal(sequence, self.role):
            return refusal
        if isinstance(message, Reserve):
            if message.source not in self.sources:
                text = f"{message.source} is no prefill worker with this worker's fingerprint"
                return Failure(Code.KV_HANDOFF_MISMATCH, text)
            self.imports.open(sequence, message.source)
        self.block_manager.share(sequence)
        self.sequences.add(sequence)
        return None

    def is_for_other_role(self, message: Reserve | Prefill | Generate) -> bool:
        if isinstance(message, Generate):
            tokens_left = message.data.sampling.max_tokens - len(message.data.generated)
            return self.role == "prefill" and tokens_left > 1
        return self.role != ("decode" if isinstance(message, Reserve) else "prefill")

    def switch_to(self, role: Role) -> None:
        """Takes new work in this role. Old work goes on, unless it may still wait for memory.

        Memory is taken on decode and then on prefill. If a worker held reservations while exports
        waited for its blocks, two such workers could wait for each other for ever. So the waiting
        sequences are handed back, and so are the reservations whose prefill has not begun.
        """
        if role != self.role:
            self.role = role
            self.hand_back(admitted_too=False)
            for sequence in self.imports.awaiting_first_chunk():
                self.sequences.end(sequence, ReplyOutcome.DRAINING)

    def follow_up(self, session: int, message: Chunk | Release | Commit | Abort) -> None:
        """Handles a message about an attempt that was submitted earlier."""
        sequence = self.sequences.live.get((session, message.attempt))
        if sequence is None:
            return  # The attempt has had its reply, and a late message must not revive it.
        match message:
            case Chunk():
                self.imports.chunk(sequence, message)
            case Release():
                exports.release(self.sequences, sequence)
            case Commit(token=token) if not self._validator.are_tokens(token):
                self.sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, f"{token} is not a token")
            case Commit(token=token):
                self.imports.commit(sequence, token)
            case Abort():
                self.sequences.end(sequence, ReplyOutcome.ABORTED)

    def ended(self, reports: list[CommandEnded], now: float) -> None:
        """A command has ended on every rank."""
        match reports[0]:
            case StepEnded(number=number):
                steps = cast(list[StepEnded], reports)
                if self.scheduler.steps_in_flight[number]:
                    self.reporter.count_step(steps)
                self.scheduler.step_ended(number, steps)
            case CopyEnded(number=number):
                ok = all(copy.ok for copy in cast(list[CopyEnded], reports))
                self.sequences.copy_ended(number, ok)
            case CompileEnded():
                self.sequences.grammars.compile_ended()
            case ReadEnded(number=number):
                self.imports.read_ended(number, now)

    def closed(self, session: int) -> None:
        for sequence in [s for s in self.sequences.live.values() if s.session == session]:
            self.sequences.end(sequence, ReplyOutcome.ABORTED)
        self.block_manager.unshare(session)
        self.sources.closed(session)

    def hand_back(self, admitted_too: bool) -> None:
        """Returns sequences to their coordinators, which will run them on another worker."""
        for sequence in list(self.sequences.live.values()):
            if admitted_too or sequence.deadline is not None:
                self.sequences.end(sequence, ReplyOutcome.DRAINING)

    def advance(self, now: float) -> None:
        self.sequences.expire(now)
        self.imports.advance(now)
        self.scheduler.advance()
        self.sequences.grammars.advance(self.sequences.admitted)
        self.sources.forget_unused(self.imports.sources_in_use())
