"""A rank's process: `python -m pd_engine.rank.main RANK HOST:PORT FD`, started by its pod.

The main thread holds the one session with the leader and computes nothing, so no step delays a
heartbeat, a read or the exit. The process always ends by `os._exit`: the computing thread may be
stuck in a collective, and a transport must not be destroyed with a read in flight.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
import threading
from queue import SimpleQueue

import msgspec

from pd_engine import lifetime, logs
from pd_engine.link.address import Address
from pd_engine.link.dialer import Dialer
from pd_engine.link.interface import Peer
from pd_engine.protocol.commands import (
    AddSource,
    Allocated,
    Command,
    DrainAsked,
    Exit,
    Failed,
    ForgetSource,
    Joined,
    Read,
    Report,
)
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.rank.work import work
from pd_engine.settings import WorkerSettings, from_environment
from pd_engine.transport.interface import Transport

log = logging.getLogger("pd_engine.rank")

_EXCUSED_SILENCE_SECONDS = 5
"""How long after start-up the leader's silence is still excused, unless a command comes first."""
_FAILURE_REPORT_SECONDS = 1
"""How long a failing rank waits for its report to reach the leader."""


class Rank:
    """Handles the session with the leader. Only `_work` and `_report` run off the event loop."""

    def __init__(self, settings: WorkerSettings, rank: int, leader: str, lifeline_fd: int) -> None:
        self._settings, self._rank, self._lifeline_fd = settings, rank, lifeline_fd
        self._loop = asyncio.get_running_loop()
        self._commands: SimpleQueue[Command] = SimpleQueue()
        self._peer: Peer | None = None
        self._transport: Transport | None = None
        self._failed = False
        self._store = _listen(settings.host) if rank == 0 and settings.shape.ranks > 1 else None
        self._dialer: Dialer[Command] = Dialer(
            leader, self, Command, secret=settings.secret, peer_seconds=settings.peer_seconds
        )
        self._loop.add_signal_handler(signal.SIGTERM, self._ask_for_drain)

    def opened(self, peer: Peer) -> None:
        self._dialer.retire()
        self._peer = peer
        peer.ignore_silence(True)  # loading holds the interpreter for seconds at a time
        settings = self._settings
        store = str(Address(settings.host, self._store.getsockname()[1])) if self._store else ""
        place = (settings.pod_name, settings.node_name)
        peer.send(Joined(settings.incarnation, self._rank, os.getpid(), *place, store))
        threading.Thread(target=self._work, name="steps", daemon=True).start()

    def received(self, peer: Peer, message: Command) -> None:
        transport = self._transport
        if transport:
            peer.ignore_silence(False)
        match message:
            case Exit():
                os._exit(0)
            case Read():
                assert transport
                transport.read(message, self._report)
            case AddSource():
                assert transport
                transport.add_source(message.source)
            case ForgetSource():
                assert transport
                transport.forget_source(message.incarnation)
            case _:
                self._commands.put(message)

    def malformed(self, peer: Peer, payload: bytes, error: str) -> None:
        # Skipping a command would leave this rank out of step with the others.
        self._fail(Cause.RANK_LOST, f"rank {self._rank} got an unreadable command: {error}")

    def closed(self, peer: Peer, reason: str) -> None:
        if not self._failed:
            log.error("%s: %s", Cause.LEADER_LOST, reason)
            os._exit(1)

    def _work(self) -> None:
        def allocated(transport: Transport, kernels: str) -> None:
            self._loop.call_soon_threadsafe(self._allocated, transport, kernels)

        try:
            work(self._settings, self._rank, self._store, self._commands, self._report, allocated)
        except FatalError as error:
            self._loop.call_soon_threadsafe(self._fail, error.cause, error.message)
        except BaseException as error:  # a panic in a Rust library is no `Exception`
            log.exception("The rank crashed")
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            message = f"rank {self._rank} crashed: {reason}"
            self._loop.call_soon_threadsafe(self._fail, Cause.RANK_LOST, message)

    def _report(self, report: Report) -> None:
        assert self._peer
        self._loop.call_soon_threadsafe(self._peer.send, report)

    def _allocated(self, transport: Transport, kernels: str) -> None:
        assert self._peer
        self._transport = transport
        self._peer.send(Allocated(transport.name, transport.endpoint, kernels))
        os.write(self._lifeline_fd, b"\0")
        self._loop.call_later(_EXCUSED_SILENCE_SECONDS, self._peer.ignore_silence, False)

    def _ask_for_drain(self) -> None:
        if self._peer is None:  # it has joined nothing, so there is nothing to drain
            os._exit(0)
        self._peer.send(DrainAsked())

    def _fail(self, cause: Cause, message: str) -> None:
        assert self._peer
        self._failed = True
        self._peer.send(Failed(cause, message))
        self._dialer.close()
        lifetime.spawn(self._exit_once_heard(FatalError(cause, message)))

    async def _exit_once_heard(self, error: FatalError) -> None:
        await asyncio.wait(
            [lifetime.spawn(self._dialer.wait_closed())], timeout=_FAILURE_REPORT_SECONDS
        )
        if self._settings.pod_index:  # the leader logs it too, but in another pod
            log.error("%s", error)
        os._exit(1)


def _listen(host: str) -> socket.socket:
    """For `torch.distributed`'s store, which left to itself would listen on every address."""
    family, _, _, _, address = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to the whole process group
    rank, leader, lifeline_fd = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    settings = from_environment(WorkerSettings, os.environ)
    logs.configure(f"{settings.name}/{rank}", settings.log_format)

    async def serve() -> None:
        Rank(settings, rank, leader, lifeline_fd)
        await asyncio.Event().wait()

    lifetime.run(serve(), msgspec.structs.replace(settings, lifeline_fd=lifeline_fd))


if __name__ == "__main__":
    main()
