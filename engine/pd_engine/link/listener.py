"""The side of a link that listens, with one ROUTER socket and a session for each connection."""

import asyncio
import errno
from functools import partial
from socket import SOCK_STREAM, getaddrinfo
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from pd_engine.link import curve, framing, sockets
from pd_engine.link.address import Address
from pd_engine.link.channel import Channel
from pd_engine.link.interface import Handler
from pd_engine.link.session import Frame, FrameKind
from pd_engine.protocol.errors import Cause, FatalError

M = TypeVar("M")

_PROBE_DELAYS = (0.001, 0.004, 0.02, 0.1)
_NO_SESSION = framing.pack(Frame(FrameKind.CLOSE, 0, reason="it had already ended"))


class Listener(Generic[M]):
    def __init__(
        self,
        host: str,
        port: int,
        handler: Handler[M],
        message_type: Any,
        *,
        secret: str,
        peer_seconds: float,
    ) -> None:
        """Port 0 takes a free one. Without a secret, anyone who reaches the port may join."""
        self._handler = handler
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(message_type)
        self._peer_seconds = peer_seconds
        self._loop = asyncio.get_running_loop()
        self._channels: dict[bytes, Channel[M]] = {}
        self._probes: list[asyncio.TimerHandle] = []
        self._terminated: asyncio.Future[None] | None = None

        address = _local_address(host, port)
        self._context: sockets.Context = zmq.Context()
        self._socket = sockets.link_socket(self._context, zmq.ROUTER, address.host)
        self._socket.router_mandatory = True
        self._socket.backlog = 1024
        self._side_readers = [
            sockets.watch(self._socket, zmq.EVENT_DISCONNECTED, self._on_disconnect)
        ]
        if secret:
            self._side_readers.append(curve.secure_listener(self._context, self._socket, secret))
        self._reader = sockets.SocketReader(self._socket, self._receive)
        try:
            self._socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            cause = Cause.PORT_TAKEN if error.errno == errno.EADDRINUSE else Cause.INVALID_SETTINGS
            reason = zmq.strerror(error.errno or 0)
            raise FatalError(cause, f"cannot listen on {address}: {reason}") from None
        self.port = Address.parse(self._socket.getsockopt_string(zmq.LAST_ENDPOINT)).port

    def close(self) -> None:
        """Ends every session, and goes on for a moment delivering what was sent."""
        if self._terminated is not None:
            return
        for channel in list(self._channels.values()):
            channel.close("shutting down")
        for probe in self._probes:
            probe.cancel()
        self._socket.disable_monitor()
        self._reader.close(sockets.FLUSH_MILLISECONDS)
        for reader in self._side_readers:
            reader.close()
        self._terminated = sockets.terminate(self._context)

    async def wait_closed(self) -> None:
        assert self._terminated is not None, "call close first"
        await asyncio.shield(self._terminated)

    def _receive(self, parts: list[bytes]) -> None:
        connection, data = parts[0], parts[1] if len(parts) == 2 else b""
        if channel := self._channels.get(connection):
            channel.receive(data)
        elif data == framing.OPENING:
            self._open(connection)
        else:
            self._transmit(connection, _NO_SESSION)

    def _open(self, connection: bytes) -> None:
        def forget() -> None:
            del self._channels[connection]

        transmit = partial(self._transmit, connection)
        channel = Channel(self._handler, self._decoder, self._peer_seconds, transmit, forget)
        self._channels[connection] = channel
        transmit(framing.OPENING)
        self._handler.opened(channel)

    def _transmit(self, connection: bytes, data: bytes) -> bool:
        try:
            self._reader.send(data, to=connection)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != errno.EHOSTUNREACH:
                raise
            if channel := self._channels.get(connection):
                self._reader.when_empty(partial(channel.end, "disconnected"))
        return True

    def _on_disconnect(self, _event: int) -> None:
        """ZeroMQ does not say which connection closed, so probe them all: a send to that one fails."""
        for probe in self._probes:
            probe.cancel()
        self._probes = [self._loop.call_later(delay, self._probe) for delay in _PROBE_DELAYS]

    def _probe(self) -> None:
        for channel in list(self._channels.values()):
            channel.probe()


def _local_address(host: str, port: int) -> Address:
    try:
        found = getaddrinfo(host, None, type=SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise FatalError(Cause.INVALID_SETTINGS, f"cannot listen on {host!r}: {error}") from None
    return Address(min(str(where[0]) for *_, where in found), port)
