"""The leader's shell: joins the core to its coordinators' sessions and its ranks' links."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from pd_engine.leader.sessions import BaseLeader
from pd_engine.link.discovery import Discovery
from pd_engine.link.interface import Peer
from pd_engine.link.listener import Listener
from pd_engine.protocol.commands import Exit, Failed, Joined, Report
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.messages import ToLeader
from pd_engine.settings import WorkerSettings

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1

L = TypeVar("L", bound=BaseLeader[Any])


class AwakeClock:
    """A clock that skips the time for which this process was paused.

    Otherwise, after a pause, every step and read in flight would seem to have timed out.
    """

    def __init__(self, now: float) -> None:
        self._looked_at = now
        self._awake = 0.0

    def read(self, now: float) -> float:
        self._awake += min(now - self._looked_at, 5 * TICK_SECONDS)
        self._looked_at = now
        return self._awake


class LeaderShell(Generic[L]):
    def __init__(
        self, settings: WorkerSettings, core: Callable[[WorkerSettings, int, float], L]
    ) -> None:
        self.settings = settings
        self._clock = AwakeClock(time.monotonic())
        self.core = core(settings, os.getpid(), self.now())
        self.sessions: dict[int, Peer] = {}
        self.ranks: dict[int, Peer] = {}
        self.loaded = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[FatalError | None] = self._loop.create_future()
        """Resolves when the worker should exit: to None if it drained, and otherwise to the error."""
        self._advancing = False
        self._timer: asyncio.TimerHandle | None = None

    def now(self) -> float:
        return self._clock.read(time.monotonic())

    async def tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self._advance()

    def drain(self) -> None:
        if self.core.drain_deadline is None:
            log.info("draining")
        self.tell(lambda: self.core.drain(self.now()))

    def tell(self, event: Callable[[], None]) -> None:
        """Applies an event now and advances the core later, so a burst of events shares one step."""
        if self.outcome.done():
            return
        try:
            event()
        except FatalError as error:
            self.end(error)
        if not self._advancing:
            self._advancing = True
            self._loop.call_soon(self._advance)

    def end(self, outcome: FatalError | None) -> None:
        if self.outcome.done():
            return
        self.outcome.set_result(outcome)
        for peer in self.sessions.values():
            peer.close(str(outcome or "drained"))
        if outcome is None:
            for peer in self.ranks.values():
                peer.send(Exit())

    def _advance(self) -> None:
        self._advancing = False
        if self.outcome.done():
            return
        try:
            effects = self.core.advance(self.now())
        except FatalError as error:
            self.end(error)
            return
        for warning in effects.warnings:
            log.warning("%s: %s", warning.reason, warning.message)
        for command in effects.commands:
            for peer in self.ranks.values():
                peer.send(command)
        for session, message in effects.messages:
            self.sessions[session].send(message)
        if self.core.serving and not self.loaded.is_set():
            self.loaded.set()
            for peer in self.ranks.values():
                peer.ignore_silence(False)
        if self._timer:
            self._timer.cancel()
        if effects.wake_at is not None:
            self._timer = self._loop.call_later(effects.wake_at - self.now(), self._advance)
        if effects.drained:
            self.end(None)


class _MessageHeader(msgspec.Struct):
    """The fields that are enough to fail the attempt of a message that cannot be decoded."""

    type: str
    attempt: int


class CoordinatorHandler:
    """Passes what happens on the coordinators' sessions to the core."""

    def __init__(self, shell: LeaderShell[Any]) -> None:
        self._shell = shell
        self._core = shell.core

    def opened(self, peer: Peer) -> None:
        self._shell.sessions[peer.id] = peer
        self._shell.tell(lambda: self._core.opened(peer.id))

    def received(self, peer: Peer, message: ToLeader) -> None:
        self._shell.tell(lambda: self._core.received(peer.id, message, self._shell.now()))

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        try:
            header = msgspec.msgpack.decode(payload, type=_MessageHeader)
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            log.warning("ignoring a message that is about no attempt: %s", error)
            return
        self._shell.tell(lambda: self._core.malformed(peer.id, header.type, header.attempt, error))

    def closed(self, peer: Peer, reason: str) -> None:
        if not self._shell.outcome.done() and not reason.endswith("shutting down"):
            log.info("a session with a coordinator ended: %s", reason)
        del self._shell.sessions[peer.id]
        self._shell.tell(lambda: self._core.closed(peer.id))


class RankHandler:
    """Passes the ranks' reports to the core. Losing a rank's link ends the worker."""

    def __init__(self, shell: LeaderShell[Any], lost: Callable[[int, str], object]) -> None:
        self._shell = shell
        self._lost = lost
        self._rank_of: dict[int, int] = {}

    def opened(self, peer: Peer) -> None:
        # A loading rank may hold the GIL too long to send heartbeats. `startupSeconds` limits that.
        peer.ignore_silence(True)

    def received(self, peer: Peer, message: Report) -> None:
        if isinstance(message, Joined) and peer.id not in self._rank_of:
            self._join(peer, message)
        if (rank := self._rank_of.get(peer.id)) is not None:
            self._shell.tell(lambda: self._shell.core.reported(rank, message, self._shell.now()))

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        self.received(peer, Failed(Cause.RANK_LOST, f"a rank sent an unreadable report: {error}"))

    def closed(self, peer: Peer, reason: str) -> None:
        if (rank := self._rank_of.get(peer.id)) is not None:
            self._lost(rank, reason)

    def _join(self, peer: Peer, joined: Joined) -> None:
        settings, ranks = self._shell.settings, self._shell.ranks
        if joined.incarnation != settings.incarnation:
            peer.close(f"this is incarnation {settings.incarnation}, not {joined.incarnation}")
        elif joined.rank in ranks or not 0 <= joined.rank < settings.shape.ranks:
            peer.close(f"this worker has no place for another rank {joined.rank}")
        else:
            ranks[joined.rank] = peer
            self._rank_of[peer.id] = joined.rank


class Links:
    """The leader's sessions with every coordinator, and the port at which its ranks join."""

    def __init__(self, shell: LeaderShell[Any], rank_lost: Callable[[int, str], object]) -> None:
        settings = shell.settings
        secret, seconds = settings.secret, settings.peer_seconds
        ranks, coordinators = RankHandler(shell, rank_lost), CoordinatorHandler(shell)
        self._listener = Listener(
            settings.host, settings.rank_port, ranks, Report, secret=secret, peer_seconds=seconds
        )
        self._discovery = Discovery(
            settings.coordinators, coordinators, ToLeader, secret=secret, peer_seconds=seconds
        )
        self.port = self._listener.port

    async def close(self) -> None:
        self._discovery.close()
        self._listener.close()
        await asyncio.gather(self._discovery.wait_closed(), self._listener.wait_closed())
