"""The sequences on a worker, from their arrival until their `Reply`.

They are admitted in order of arrival. `end` is the only way to leave the table, and it sends the
reply, so every sequence gets exactly one.
"""

from collections import deque
from collections.abc import Callable

from pd_engine.leader.block_manager import BlockManager
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Sequence, SequenceKind, SequenceState
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import Reply, ReplyOutcome, Reserved, Started


class SequenceTable:
    def __init__(
        self,
        outbox: Outbox,
        block_manager: BlockManager,
        max_sequences: int,
        on_admission: Callable[[Sequence], None],
    ) -> None:
        self.max_sequences = max_sequences
        self.live: dict[tuple[int, int], Sequence] = {}
        """By session and attempt."""
        self.waiting: deque[Sequence] = deque()
        self.admitted: dict[Sequence, None] = {}
        """Those that have blocks, in order of admission. The dict serves as an ordered set."""
        self.retired: list[int] = []
        """The numbers of sequences that the next step will tell the ranks to forget."""
        self.preemptions = 0
        self._on_admission = on_admission
        self._outbox = outbox
        self._block_manager = block_manager

    def add(self, sequence: Sequence) -> None:
        self.live[sequence.session, sequence.attempt] = sequence
        self.waiting.append(sequence)

    def admit(self) -> None:
        while self.waiting and len(self.admitted) < self.max_sequences:
            first = self.waiting[0]
            if self._sibling_computes_prompt(first) or not self._block_manager.admit(first):
                return
            sequence = self.waiting.popleft()
            self.admitted[sequence] = None
            self._on_admission(sequence)
            if self._block_manager.is_copying(sequence):
                sequence.move(SequenceState.COPYING)
            else:
                self._begin(sequence)

    def copy_ended(self, number: int, ok: bool) -> None:
        waiter = self._block_manager.copy_ended(number, ok)
        if waiter and waiter.state is SequenceState.COPYING:
            self._begin(waiter)

    def expire(self, now: float) -> None:
        for sequence in [s for s in self.waiting if s.deadline is not None and s.deadline <= now]:
            self.fail(sequence, Code.NO_CAPACITY, "the worker found no room within queueSeconds")

    def preempt(self, sequence: Sequence) -> None:
        assert sequence.kind is SequenceKind.LOCAL and not sequence.steps_in_flight
        sequence.move(SequenceState.WAITING)
        del self.admitted[sequence]
        self._retire(sequence)
        self._block_manager.release_preempted(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def fail(self, sequence: Sequence, code: Code, message: str) -> None:
        self.end(sequence, ReplyOutcome.FAILED, Failure(code, message))

    def end(
        self, sequence: Sequence, outcome: ReplyOutcome, failure: Failure | None = None
    ) -> None:
        if sequence.state is SequenceState.WAITING:
            self.waiting.remove(sequence)
        else:
            del self.admitted[sequence]
        sequence.move(SequenceState.ENDED)
        del self.live[sequence.session, sequence.attempt]
        self._outbox.send(sequence.session, Reply(sequence.attempt, outcome, failure))
        self._block_manager.discard_saved(sequence)
        self.free_blocks(sequence)

    def free_blocks(self, sequence: Sequence) -> None:
        """Releases an ended sequence's blocks, unless a step in flight may still write to them."""
        if sequence.block_table and not sequence.steps_in_flight:
            self._retire(sequence)
            self._block_manager.release(sequence)

    def _sibling_computes_prompt(self, sequence: Sequence) -> bool:
        """If a shared prompt was evicted, one choice computes it again and the others then find it.

        Such a sibling has all its blocks and needs no other worker, so the wait cannot deadlock.
        """
        if sequence.shared is None:
            return False
        shared_tokens = len(sequence.shared.hashes) * self._block_manager.block_size
        return any(
            other.shared is sequence.shared
            and other.kind is not SequenceKind.IMPORT
            and other.computed_tokens < shared_tokens
            for other in self.admitted
        )

    def _retire(self, sequence: Sequence) -> None:
        if sequence.sent_blocks:
            self.retired.append(sequence.number)

    def _begin(self, sequence: Sequence) -> None:
        sequence.scheduled_tokens = sequence.computed_tokens
        self._block_manager.publish(sequence)
        importing = sequence.kind is SequenceKind.IMPORT
        sequence.move(SequenceState.READING if importing else SequenceState.RUNNING)
        if sequence.deadline is not None:  # This is its first admission.
            sequence.deadline = None
            message_type = Reserved if importing else Started
            self._outbox.send(
                sequence.session, message_type(sequence.attempt, sequence.computed_tokens)
            )
