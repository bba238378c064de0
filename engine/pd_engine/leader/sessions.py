"""What a leader does whichever engine computes: its sessions, its role, and its drain.

The shell calls a method for each event, and then `advance` to collect what to send. It also calls
`advance` a few times a second, for the timeouts. `FatalError` means that the worker must exit now.
"""

from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from pd_engine.leader.intake import Intake
from pd_engine.leader.outbox import Outbox
from pd_engine.leader.warnings import Warnings
from pd_engine.protocol import messages
from pd_engine.protocol.commands import Command, Report
from pd_engine.protocol.errors import Code, Failure, FatalError
from pd_engine.protocol.messages import ReplyOutcome, ToCoordinator, ToLeader, WorkerWarning
from pd_engine.settings import WorkerSettings

GOODBYE_SECONDS = 2
"""After `drainSeconds`, how much longer to wait for each coordinator's `Goodbye`."""

S = TypeVar("S", bound=Intake)


class Effects(NamedTuple):
    messages: list[tuple[int, ToCoordinator]]
    commands: list[Command]
    drained: bool
    """The worker has nothing left to do, and should exit."""
    warnings: list[WorkerWarning]
    """New ones, for the log."""
    wake_at: float | None = None
    """When to call `advance` again, if the next tick would be too late."""


class BaseLeader(ABC, Generic[S]):
    def __init__(self, settings: WorkerSettings, pid: int, now: float) -> None:
        self.serving: S | None = None
        self.drain_deadline: float | None = None
        self._settings = settings
        self._hello = messages.Hello(
            name=settings.name,
            incarnation=settings.incarnation,
            role=settings.role,
            shape=settings.shape,
            revision=settings.revision,
            pid=pid,
            can_switch=True,
        )
        self._outbox = Outbox()
        self._warnings = Warnings()
        self._startup_deadline = now + settings.startup_seconds
        self._sessions: set[int] = set()
        self._said_goodbye: set[int] = set()
        self._greetings: list[tuple[int, ToCoordinator]] = []
        """A new session's first messages, which must go out ahead of any update."""
        self._told_status: messages.Status | None = None
        """While the worker starts, what every session has last heard of that."""
        self._exit_error: FatalError | None = None
        """Set when the worker has chosen to drain because of a fault. It exits with this error."""

    def opened(self, session: int) -> None:
        self._sessions.add(session)
        self._greetings.append((session, self._hello))
        self._told_status = None
        if self.serving:
            self._offer(session, self.serving)

    def closed(self, session: int) -> None:
        self._sessions.discard(session)
        self._said_goodbye.discard(session)
        if self.serving:
            self.serving.closed(session)

    def received(self, session: int, message: ToLeader, now: float) -> None:
        if session not in self._sessions:
            return
        if isinstance(message, messages.Reserve | messages.Prefill | messages.Generate):
            self._submit(session, message, now)
        elif isinstance(message, messages.Goodbye):
            self._said_goodbye.add(session)
        elif self.serving is None:
            return
        elif isinstance(message, messages.Assign):
            self._assign(message, self.serving)
        elif isinstance(message, messages.AssetsWanted):
            self._outbox.send(session, messages.AssetsGiven(self.serving.assets))
        elif isinstance(message, messages.Introduce | messages.Forget):
            self.serving.source_changed(session, message)
        elif isinstance(message, messages.Unshare):
            self.serving.block_manager.unshare(session, message.shared_prompt)
        else:
            self.serving.follow_up(session, message, now)

    def malformed(self, session: int, kind: str, attempt: int, error: str) -> None:
        """Fails an attempt when a message names it but cannot otherwise be decoded."""
        failure = Failure(Code.INVALID_REQUEST, f"the worker could not read a {kind}: {error}")
        if self.serving and (sequence := self.serving.sequences.live.get((session, attempt))):
            self.serving.sequences.end(sequence, ReplyOutcome.FAILED, failure)
        elif kind in ("Reserve", "Prefill", "Generate"):
            self._refuse(session, attempt, kind == "Reserve", ReplyOutcome.FAILED, failure)

    @abstractmethod
    def reported(self, rank: int, report: Report, now: float) -> None:
        """A message from another process of this worker."""

    def drain(self, now: float) -> None:
        """From now on the worker takes no new work. It finishes what has started, and then exits."""
        if self.drain_deadline is None:
            self.drain_deadline = now + self._settings.drain_seconds
            if self.serving:
                self.serving.hand_back(admitted_too=False)

    def advance(self, now: float) -> Effects:
        self._check_timeouts(now)
        outgoing, self._greetings = self._greetings, []
        if self.serving:
            if self.drain_deadline is not None and now >= self.drain_deadline:
                self.serving.hand_back(admitted_too=True)
            self._advance_serving(self.serving, now)
            draining = self.drain_deadline is not None
            updates = self.serving.reporter.updates(now, draining, self._warnings.current)
            outgoing += [(session, item) for session in sorted(self._sessions) for item in updates]
        elif (status := self._starting_status()) != self._told_status:
            self._told_status = status
            outgoing += [(session, status) for session in sorted(self._sessions)]
        outgoing += self._outbox.messages
        for_ranks = self._outbox.commands
        self._outbox.messages, self._outbox.commands = [], []
        drained = self._is_drained(now)
        if drained and self._exit_error:
            raise self._exit_error
        outgoing = [item for item in outgoing if item[0] in self._sessions]
        return Effects(outgoing, for_ranks, drained, self._warnings.take_unlogged())

    @abstractmethod
    def _check_timeouts(self, now: float) -> None:
        """Raises `FatalError` if the worker has not started in time, or has stalled."""

    @abstractmethod
    def _starting_status(self) -> messages.Status: ...

    def _advance_serving(self, serving: S, now: float) -> None:
        serving.advance(now)

    def _begin_serving(self, serving: S) -> None:
        self.serving = serving
        for session in sorted(self._sessions):
            self._offer(session, serving)

    def _offer(self, session: int, serving: S) -> None:
        self._greetings += [
            (session, item) for item in (*serving.reporter.snapshot(), serving.offer)
        ]

    def _assign(self, assign: messages.Assign, serving: S) -> None:
        if assign.number <= self._hello.assignment:
            return  # It came through another coordinator first, or a later one has overtaken it.
        self._hello = replace(
            self._hello, role=assign.role, revision=assign.revision, assignment=assign.number
        )
        self._greetings += [(session, self._hello) for session in sorted(self._sessions)]
        serving.switch_to(assign.role)

    def _submit(
        self,
        session: int,
        message: messages.Reserve | messages.Prefill | messages.Generate,
        now: float,
    ) -> None:
        reserves = isinstance(message, messages.Reserve)
        if self.serving is None or self.drain_deadline is not None:
            self._refuse(session, message.attempt, reserves, ReplyOutcome.DRAINING, None)
        elif self._hello.assignment and self.serving.is_for_other_role(message):
            # The coordinator sent it before it heard of the switch.
            self._refuse(session, message.attempt, reserves, ReplyOutcome.DRAINING, None)
        elif refusal := self.serving.submit(session, message, now):
            self._refuse(session, message.attempt, reserves, ReplyOutcome.FAILED, refusal)

    def _refuse(
        self,
        session: int,
        attempt: int,
        reserves: bool,
        outcome: ReplyOutcome,
        failure: Failure | None,
    ) -> None:
        self._outbox.send(session, messages.Reply(attempt, outcome, failure))
        if reserves:
            self._outbox.send(session, messages.TransferEnded(attempt, complete=False))

    def _is_drained(self, now: float) -> bool:
        if self.drain_deadline is None:
            return False
        # A coordinator says goodbye only when it has all its replies, so no sequence is left by then.
        all_said_goodbye = self.serving is None or self._sessions <= self._said_goodbye
        return all_said_goodbye or now >= self.drain_deadline + GOODBYE_SECONDS
