"""What is wrong with a worker that still serves. Its status carries these to every coordinator."""

from pd_engine.protocol.errors import WarningReason
from pd_engine.protocol.messages import WorkerWarning

MAX_MESSAGE_CHARACTERS = 500


class Warnings:
    """Keeps the first warning of each reason, since every rank tends to report the same one."""

    def __init__(self) -> None:
        self.current: tuple[WorkerWarning, ...] = ()
        self._unlogged: list[WorkerWarning] = []

    def add(self, reason: WarningReason, message: str) -> None:
        if all(warning.reason != reason for warning in self.current):
            if len(message) > MAX_MESSAGE_CHARACTERS:
                message = message[: MAX_MESSAGE_CHARACTERS - 1] + "…"
            warning = WorkerWarning(reason.value, message)
            self.current += (warning,)
            self._unlogged.append(warning)

    def take_unlogged(self) -> list[WorkerWarning]:
        unlogged, self._unlogged = self._unlogged, []
        return unlogged
