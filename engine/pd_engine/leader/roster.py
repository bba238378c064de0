"""The sequences that a worker owes a `Reply`, from their arrival to that reply.

They are admitted first come, first served. `end` is the only way out, so each gets one reply.
"""

from collections import deque

from pd_engine.leader.memory import Memory
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.sequence import Kind, Sequence, Stage
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.messages import Outcome, Reply, Reserved, Started


class Roster:
    def __init__(self, outbox: Outbox, memory: Memory, seats: int) -> None:
        self.seats = seats
        self.live: dict[tuple[int, int], Sequence] = {}
        """By session and attempt."""
        self.waiting: deque[Sequence] = deque()
        self.seated: dict[Sequence, None] = {}
        """Those that have blocks, longest seated first."""
        self.retired: list[int] = []
        """Tenancies that the ranks have yet to be told to forget."""
        self.preemptions = 0
        self._outbox = outbox
        self._memory = memory

    def add(self, sequence: Sequence) -> None:
        self.live[sequence.session, sequence.attempt] = sequence
        self.waiting.append(sequence)

    def admit(self) -> None:
        while self.waiting and len(self.seated) < self.seats:
            if not self._memory.admit(self.waiting[0]):
                return
            sequence = self.waiting.popleft()
            self.seated[sequence] = None
            if self._memory.is_copying(sequence):
                sequence.move(Stage.COPYING)
            else:
                self._begin(sequence)

    def copy_ended(self, number: int, ok: bool) -> None:
        waiter = self._memory.copy_ended(number, ok)
        if waiter and waiter.stage is Stage.COPYING:
            self._begin(waiter)

    def expire(self, now: float) -> None:
        for sequence in [s for s in self.waiting if s.deadline is not None and s.deadline <= now]:
            self.fail(sequence, Code.NO_CAPACITY, "the worker found no room within queueSeconds")

    def preempt(self, sequence: Sequence) -> None:
        assert sequence.kind is Kind.LOCAL and not sequence.held.steps_out
        sequence.move(Stage.WAITING)
        del self.seated[sequence]
        self._retire(sequence)
        self._memory.set_aside(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def fail(self, sequence: Sequence, code: Code, message: str) -> None:
        self.end(sequence, Outcome.FAILED, Failure(code, message))

    def end(self, sequence: Sequence, outcome: Outcome, failure: Failure | None = None) -> None:
        if sequence.stage is Stage.WAITING:
            self.waiting.remove(sequence)
        else:
            del self.seated[sequence]
        sequence.move(Stage.ENDED)
        del self.live[sequence.session, sequence.attempt]
        self._outbox.send(sequence.session, Reply(sequence.attempt, outcome, failure))
        self._memory.forget(sequence)
        self.vacate(sequence)

    def vacate(self, sequence: Sequence) -> None:
        """Releases an ended sequence's blocks, unless a queued step can still touch them."""
        if sequence.tenancy and not sequence.tenancy.steps_out:
            self._retire(sequence)
            self._memory.release(sequence)

    def _retire(self, sequence: Sequence) -> None:
        if sequence.held.told:
            self.retired.append(sequence.held.number)

    def _begin(self, sequence: Sequence) -> None:
        tenancy = sequence.held
        tenancy.planned = tenancy.computed
        self._memory.publish(sequence)
        importing = sequence.kind is Kind.IMPORT
        sequence.move(Stage.READING if importing else Stage.RUNNING)
        if sequence.deadline is not None:
            sequence.deadline = None
            news = Reserved if importing else Started
            self._outbox.send(sequence.session, news(sequence.attempt, tenancy.computed))
