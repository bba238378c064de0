"""A further pod of a worker. It has only vLLM's ranks, and lives exactly as long as the first pod."""

import asyncio
import os
import time

from pd_engine.leader.shell import TICK_SECONDS, AwakeClock
from pd_engine.link.address import Address
from pd_engine.link.dialer import Dialer
from pd_engine.link.interface import Peer
from pd_engine.protocol.commands import Command, DrainAsked, Exit, Joined
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings
from pd_engine.vllm.processes import Processes

_SEARCH_SECONDS = 2


class Follower:
    def __init__(self, settings: WorkerSettings, processes: Processes) -> None:
        self.outcome: asyncio.Future[FatalError | None] = asyncio.Future()
        self._settings, self._processes = settings, processes
        self._peer: Peer | None = None
        self._joined = asyncio.Event()
        self._dialer: Dialer[Command] = Dialer(
            str(Address(settings.leader_host, settings.rank_port)),
            self,
            Command,
            secret=settings.secret,
            peer_seconds=settings.peer_seconds,
        )

    async def start(self) -> None:
        await self._joined.wait()

    async def watch(self) -> None:
        clock, seen_running, searched = AwakeClock(time.monotonic()), 0.0, 0.0
        try:
            while True:
                await asyncio.sleep(TICK_SECONDS)
                now = clock.read(time.monotonic())
                found_all = len(self._processes.pids) > len(self._settings.local_ranks)
                if not found_all and now - searched >= _SEARCH_SECONDS:
                    searched = now
                    self._processes.find()
                if not (frozen := self._processes.stopped()):
                    seen_running = now
                elif now - seen_running >= self._settings.peer_seconds:
                    raise FatalError(Cause.RANK_LOST, f"vLLM's process {frozen} was frozen")
        except FatalError as error:
            self.end(error)

    def drain(self) -> None:
        if self._peer:
            self._peer.send(DrainAsked())
        else:
            self.end(None)

    def end(self, outcome: FatalError | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)

    def opened(self, peer: Peer) -> None:
        settings, self._peer = self._settings, peer
        self._dialer.retire()
        place = settings.pod_name, settings.node_name
        peer.send(Joined(settings.incarnation, settings.pod_index, os.getpid(), *place))
        self._joined.set()

    def received(self, peer: Peer, message: Command) -> None:
        if isinstance(message, Exit):
            self.end(None)

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        self.closed(peer, f"it sent an unreadable command: {error}")

    def closed(self, peer: Peer, reason: str) -> None:
        self.end(FatalError(Cause.LEADER_LOST, reason))
