"""How a loaded worker takes sequences in and gives them back, whichever engine computes them."""

from abc import ABC, abstractmethod

from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind
from pd_engine.leader.sequence_table import SequenceTable
from pd_engine.leader.startup import LoadedWorker
from pd_engine.leader.status import StatusReporter
from pd_engine.leader.validation import Validator
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import (
    Abort,
    Chunk,
    Commit,
    Forget,
    Generate,
    Introduce,
    Prefill,
    Release,
    ReplyOutcome,
    Reserve,
)
from pd_engine.protocol.topology import Role
from pd_engine.settings import WorkerSettings

Submission = Reserve | Prefill | Generate
FollowUp = Chunk | Release | Commit | Abort

_KINDS = {Reserve: SequenceKind.IMPORT, Prefill: SequenceKind.EXPORT, Generate: SequenceKind.LOCAL}


class Intake(ABC):
    reporter: StatusReporter

    def __init__(self, outbox: Outbox, settings: WorkerSettings, loaded: LoadedWorker) -> None:
        self.offer = offer = loaded.offer
        self.assets = loaded.assets
        self.role = settings.role
        blocks = offer.source.blocks
        self.block_manager = BlockManager(
            outbox, offer.block_size, blocks, loaded.host_blocks, offer.prefix_caching
        )
        self.sequences = SequenceTable(
            outbox, self.block_manager, offer.max_sequences, self._admitted
        )
        self._validator = Validator(
            self.assets.vocab_size, offer.context_tokens, offer.block_size, blocks
        )
        self._queue_seconds = settings.queue_seconds

    def submit(self, session: int, message: Submission, now: float) -> Failure | None:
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
        if refusal := self._take(sequence, message):
            return refusal
        if self.offer.shares_prompts:
            self.block_manager.share(sequence)
        self.sequences.add(sequence)
        return None

    def is_for_other_role(self, message: Submission) -> bool:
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
            for sequence in self._awaiting_first_chunk():
                self.sequences.end(sequence, ReplyOutcome.DRAINING)

    def closed(self, session: int) -> None:
        for sequence in [s for s in self.sequences.live.values() if s.session == session]:
            self.sequences.end(sequence, ReplyOutcome.ABORTED)
        self.block_manager.unshare(session)

    def hand_back(self, admitted_too: bool) -> None:
        """Returns sequences to their coordinators, which will run them on another worker."""
        for sequence in list(self.sequences.live.values()):
            if admitted_too or sequence.deadline is not None:
                self.sequences.end(sequence, ReplyOutcome.DRAINING)

    @abstractmethod
    def follow_up(self, session: int, message: FollowUp, now: float) -> None:
        """Handles a message about an attempt that was submitted earlier."""

    @abstractmethod
    def source_changed(self, session: int, message: Introduce | Forget) -> None: ...

    @abstractmethod
    def advance(self, now: float) -> None: ...

    @abstractmethod
    def _take(self, sequence: Sequence, message: Submission) -> Failure | None:
        """Prepares for a valid sequence, or changes nothing and says why this engine refuses it."""

    @abstractmethod
    def _admitted(self, sequence: Sequence) -> None:
        """The sequence has just been given its blocks."""

    @abstractmethod
    def _awaiting_first_chunk(self) -> list[Sequence]: ...
