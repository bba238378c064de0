"""What the leader's core wants sent. The shell, or the simulator, sends it."""

from dataclasses import dataclass, field

from pd_engine.protocol.commands import Command
from pd_engine.protocol.messages import ToCoordinator


@dataclass(slots=True)
class Outbox:
    messages: list[tuple[int, ToCoordinator]] = field(default_factory=list)
    """Each with its session. Those for a session that has ended are dropped."""
    commands: list[Command] = field(default_factory=list)
    """Every rank is sent all of these."""
    _numbers: int = 0

    def send(self, session: int, message: ToCoordinator) -> None:
        self.messages.append((session, message))

    def number(self) -> int:
        """Steps, reads, copies and sequences share one series, so a number identifies a holder."""
        self._numbers += 1
        return self._numbers
