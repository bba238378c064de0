"""A loaded worker of our own engine: builds its parts, and gives each message and report to its own."""

from typing import cast

from pd_engine.leader import exports
from pd_engine.leader.grammars import GrammarCache
from pd_engine.leader.imports import Imports, slow_rate
from pd_engine.leader.intake import FollowUp, Intake, Submission
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.pending import CommandEnded
from pd_engine.leader.scheduler import Scheduler, SchedulerConfig
from pd_engine.leader.sequence import Sequence
from pd_engine.leader.sources import Sources
from pd_engine.leader.speculation import Speculation
from pd_engine.leader.startup import LoadedWorker
from pd_engine.leader.status import StatusReporter
from pd_engine.protocol.commands import CompileEnded, CopyEnded, ReadEnded, StepEnded
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import (
    Abort,
    Chunk,
    Commit,
    Forget,
    Introduce,
    Release,
    ReplyOutcome,
    Reserve,
)
from pd_engine.settings import WorkerSettings


class Serving(Intake):
    def __init__(
        self, outbox: Outbox, settings: WorkerSettings, loaded: LoadedWorker, now: float
    ) -> None:
        super().__init__(outbox, settings, loaded)
        offer, fingerprint = self.offer, self.offer.source.fingerprint
        self.grammars = GrammarCache(outbox)
        config = SchedulerConfig(
            settings.shape, offer.batch_tokens, fingerprint, settings.verify_checksums
        )
        method = settings.speculation
        speculation = Speculation(method, settings.speculation_tokens) if method else None
        self.scheduler = Scheduler(
            outbox, self.block_manager, self.sequences, self.grammars, config, speculation
        )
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

    def source_changed(self, session: int, message: Introduce | Forget) -> None:
        if isinstance(message, Introduce):
            self.sources.introduce(session, message.source)
        else:
            self.sources.forget(session, message.incarnation)

    def follow_up(self, session: int, message: FollowUp, now: float) -> None:
        sequence = self.sequences.live.get((session, message.attempt))
        if sequence is None:
            return  # The attempt has had its reply, and a late message must not revive it.
        match message:
            case Chunk():
                self.imports.chunk(sequence, message)
            case Release():
                exports.release(self.sequences, sequence)
            case Commit(token=token) if self._validator.are_tokens(token):
                self.imports.commit(sequence, token)
            case Commit(token=other):
                self.sequences.fail(sequence, Code.KV_HANDOFF_MISMATCH, f"{other} is not a token")
            case Abort():
                self.sequences.end(sequence, ReplyOutcome.ABORTED)

    def ended(self, reports: list[CommandEnded], now: float) -> None:
        """A command has ended on every rank."""
        match reports[0]:
            case StepEnded(number=number):
                steps = cast(list[StepEnded], reports)
                if self.scheduler.steps_in_flight[number]:
                    self._count_step(steps)
                self.scheduler.step_ended(number, steps, now)
            case CopyEnded(number=number):
                ok = all(copy.ok for copy in cast(list[CopyEnded], reports))
                self.sequences.copy_ended(number, ok)
            case CompileEnded():
                self.grammars.compile_ended()
            case ReadEnded(number=number):
                self.imports.read_ended(number, now)

    def closed(self, session: int) -> None:
        super().closed(session)
        self.sources.closed(session)

    def advance(self, now: float) -> None:
        self.sequences.expire(now)
        self.imports.advance(now)
        self.scheduler.advance(now)
        self.grammars.advance(self.sequences.admitted)
        self.sources.forget_unused(self.imports.sources_in_use())

    def _take(self, sequence: Sequence, message: Submission) -> Failure | None:
        if isinstance(message, Reserve):
            if message.source not in self.sources:
                text = f"{message.source} is no prefill worker with this worker's fingerprint"
                return Failure(Code.KV_HANDOFF_MISMATCH, text)
            self.imports.open(sequence, message.source)
        return None

    def _admitted(self, sequence: Sequence) -> None:
        self.grammars.require(sequence)

    def _awaiting_first_chunk(self) -> list[Sequence]:
        return self.imports.awaiting_first_chunk()

    def _count_step(self, reports: list[StepEnded]) -> None:
        """Counts a step that has ended, before the scheduler forgets it."""
        shares = self.scheduler.steps_in_flight[reports[0].number]
        tokens = sum(share.end - share.start for share in shares)
        attended = sum(share.end**2 - share.start**2 for share in shares) / 2
        accepted = sum(len(samples) for report in reports for samples in report.accepted.values())
        seconds = max(report.seconds for report in reports)
        self.reporter.count_step(
            tokens > len(shares), tokens, attended, seconds, 1 + accepted / tokens
        )
        prompt_tokens = sum(share.end - share.start for share in shares if not share.decodes)
        if prompt_tokens and tokens >= self.offer.batch_tokens:
            self.reporter.step_times.count_full(prompt_tokens, seconds)
