"""The prefill workers that this worker's ranks know how to read from."""

from pd_engine.leader.outbox import Outbox
from pd_engine.protocol.commands import AddSource, ForgetSource
from pd_engine.protocol.topology import Source


class Sources:
    """A source is kept until every coordinator has forgotten it and no import is reading from it."""

    def __init__(self, outbox: Outbox, fingerprint: str) -> None:
        self._outbox = outbox
        self._fingerprint = fingerprint
        self._sessions: dict[str, set[int]] = {}

    def __contains__(self, incarnation: str) -> bool:
        return incarnation in self._sessions

    def introduce(self, session: int, source: Source) -> None:
        if source.fingerprint != self._fingerprint:
            return
        if source.incarnation not in self._sessions:
            self._outbox.commands.append(AddSource(source))
        self._sessions.setdefault(source.incarnation, set()).add(session)

    def forget(self, session: int, incarnation: str) -> None:
        self._sessions.get(incarnation, set()).discard(session)

    def closed(self, session: int) -> None:
        for sessions in self._sessions.values():
            sessions.discard(session)

    def forget_unused(self, in_use: set[str]) -> None:
        for incarnation, sessions in list(self._sessions.items()):
            if not sessions and incarnation not in in_use:
                del self._sessions[incarnation]
                self._outbox.commands.append(ForgetSource(incarnation))
