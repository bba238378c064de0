"""ZeroMQ sockets on an asyncio loop, without a future for each message."""

import asyncio
import itertools
from collections.abc import Callable
from typing import TypeAlias

import zmq
from zmq.utils.monitor import parse_monitor_message

from pd_engine.link.framing import PIECE_BYTES

Context: TypeAlias = "zmq.Context[zmq.Socket[bytes]]"

FLUSH_MILLISECONDS = 500
"""How long a closed socket goes on trying to deliver what it was given."""

_QUEUE_FRAMES = 32 * 1024
"""Several of the largest messages fit. A session that overflows its queue is ended."""
_FRAMES_A_TURN = 256
_monitors = itertools.count()

# pyzmq's flags are enums, whose operators cost more than a send.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_DONTWAIT, _DONTWAIT_MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


def link_socket(context: Context, kind: int, ip: str) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.linger = 0
    socket.ipv6 = ":" in ip
    socket.sndhwm = socket.rcvhwm = _QUEUE_FRAMES
    socket.maxmsgsize = 2 * PIECE_BYTES
    # A ROUTER cannot close one connection, so the kernel must close that of a host that vanished.
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = 30
    return socket


class SocketReader:
    """Reads a socket whenever it has messages.

    ZeroMQ's file descriptor is edge-triggered, and a send can consume the edge. So the socket is
    checked after every send, and again whenever reading stopped early to let the event loop run.
    """

    def __init__(
        self, socket: zmq.Socket[bytes], on_message: Callable[[list[bytes]], None]
    ) -> None:
        self._socket = socket
        self._on_message = on_message
        self._when_empty: list[Callable[[], None]] = []
        self._scheduled = False
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._loop.add_reader(self._descriptor, self._read)
        self._schedule()

    def send(self, data: bytes, to: bytes | None = None) -> None:
        self._schedule()
        if to is not None:
            self._socket.send(to, _DONTWAIT_MORE)
        self._socket.send(data, _DONTWAIT)

    def when_empty(self, callback: Callable[[], None]) -> None:
        """Calls back once all that has arrived is read, so that a disconnect overtakes no message."""
        self._when_empty.append(callback)
        self._schedule()

    def close(self, linger: int = 0) -> None:
        self._closed = True
        self._loop.remove_reader(self._descriptor)
        self._socket.close(linger)

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._scheduled = True  # A handler's sends need no extra check, since reading goes on.
        finished = False
        try:
            finished = self._read_some()
        finally:
            self._scheduled = False
            if not finished:
                self._schedule()

    def _read_some(self) -> bool:
        for _ in range(_FRAMES_A_TURN):
            if self._closed:
                return True
            if int(self._socket.get(_EVENTS)) & _POLLIN:
                self._on_message(self._socket.recv_multipart(_DONTWAIT))
            elif self._when_empty:
                self._when_empty.pop(0)()
            else:
                return True
        return False


def watch(socket: zmq.Socket[bytes], events: int, on_event: Callable[[int], None]) -> SocketReader:
    """Reports a socket's connection events. Call `disable_monitor` before closing the result."""
    monitor = socket.get_monitor_socket(events, f"inproc://monitor-{next(_monitors)}")
    return SocketReader(monitor, lambda parts: on_event(parse_monitor_message(parts)["event"]))


def terminate(context: Context) -> asyncio.Future[None]:
    """Completes when the context's closed sockets have flushed, or given up."""
    return asyncio.get_running_loop().run_in_executor(None, context.term)
