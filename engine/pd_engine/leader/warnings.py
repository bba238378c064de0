"""What is wrong with a worker that still serves. Its status carries these to every coordinator."""

import math

from pd_engine.protocol.errors import WarningReason
from pd_engine.protocol.messages import WorkerWarning

MAX_MESSAGE_CHARACTERS = 500


class Warnings:
    """Keeps the first warning of each reason, since every rank tends to report the same one."""

    def __init__(self) -> None:
        self.current: tuple[WorkerWarning, ...] = ()
        self._expiries: dict[str, float] = {}
        self._unlogged: list[WorkerWarning] = []

    def add(self, reason: WarningReason, message: str, until: float = math.inf) -> None:
        """Adding a reason again only makes its warning last longer."""
        if reason not in self._expiries:
            if len(message) > MAX_MESSAGE_CHARACTERS:
                message = message[: MAX_MESSAGE_CHARACTERS - 1] + "…"
            warning = WorkerWarning(reason.value, message)
            self.current += (warning,)
            self._unlogged.append(warning)
        self._expiries[reason] = max(until, self._expiries.get(reason, until))

    def expire(self, now: float) -> None:
        if any(until <= now for until in self._expiries.values()):
            self._expiries = {key: until for key, until in self._expiries.items() if until > now}
            self.current = tuple(each for each in self.current if each.reason in self._expiries)

    def take_unlogged(self) -> list[WorkerWarning]:
        unlogged, self._unlogged = self._unlogged, []
        return unlogged
