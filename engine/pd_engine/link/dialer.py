"""The side of a link that connects. It opens one session after another, each on a new connection."""

import asyncio
import itertools
import logging
from typing import Any, Generic, TypeVar

import msgspec
import zmq

from pd_engine.lifetime import spawn
from pd_engine.link import curve, framing, sockets
from pd_engine.link.address import Address, Resolver
from pd_engine.link.channel import Channel
from pd_engine.link.interface import Handler

log = logging.getLogger(__name__)

M = TypeVar("M")

_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.02, 0.5
_REFUSALS_BEFORE_WARNING = 3
_NEVER_MILLISECONDS = 10**9


class _OutgoingConnection(Generic[M]):
    """One connection, and the session on it if the listener answers."""

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        address: Address,
        handler: Handler[M],
        decoder: msgspec.msgpack.Decoder[M],
        peer_seconds: float,
    ) -> None:
        self._socket = socket
        self._handler = handler
        self._decoder = decoder
        self._peer_seconds = peer_seconds
        self.channel: Channel[M] | None = None
        self.refused = False
        """Something accepted the connection, and hung up before a session opened."""
        self.closed = asyncio.Event()

        # ZeroMQ must not reconnect by itself, which would hide a break. But with reconnection turned
        # off it drops a closing peer's last messages, so the interval is made very long instead.
        socket.reconnect_ivl = _NEVER_MILLISECONDS
        events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        self._monitor = sockets.watch(socket, events, self._connection_lost)
        self._reader = sockets.SocketReader(socket, self._receive)
        self._deadline = asyncio.get_running_loop().call_later(
            peer_seconds, self._reader.when_empty, self._give_up
        )
        socket.connect(f"tcp://{address}")
        self._transmit(framing.OPENING)

    def close(self) -> None:
        if self.channel is not None:
            self.channel.close("shutting down")
        elif not self.closed.is_set():
            self._disconnect()

    def _receive(self, parts: list[bytes]) -> None:
        if self.channel is not None:
            self.channel.receive(parts[0] if len(parts) == 1 else b"")
        elif parts == [framing.OPENING]:
            self.channel = Channel(
                self._handler, self._decoder, self._peer_seconds, self._transmit, self._disconnect
            )
            self._handler.opened(self.channel)
        else:
            self._disconnect()

    def _transmit(self, data: bytes) -> bool:
        try:
            self._reader.send(data)
        except zmq.Again:
            return False
        return True

    def _connection_lost(self, event: int) -> None:
        self.refused |= event == zmq.EVENT_DISCONNECTED and self.channel is None
        self._reader.when_empty(self._end)

    def _end(self) -> None:
        if self.channel is not None:
            self.channel.end("disconnected")
        else:
            self._disconnect()

    def _give_up(self) -> None:
        if self.channel is None:
            self._disconnect()

    def _disconnect(self) -> None:
        self._deadline.cancel()
        self._socket.disable_monitor()
        self._monitor.close()
        self._reader.close(sockets.FLUSH_MILLISECONDS if self.channel is not None else 0)
        self.closed.set()


class Dialer(Generic[M]):
    def __init__(
        self,
        address: str,
        handler: Handler[M],
        message_type: Any,
        *,
        secret: str,
        peer_seconds: float,
    ) -> None:
        """`address` is `host:port`. The host is looked up for each connection, and need not exist."""
        self._address = Address.parse(address)
        self._handler = handler
        self._decoder: msgspec.msgpack.Decoder[M] = msgspec.msgpack.Decoder(message_type)
        self._secret = secret
        self._peer_seconds = peer_seconds
        self._context: sockets.Context = zmq.Context()
        self._connection: _OutgoingConnection[M] | None = None
        self._terminated: asyncio.Future[None] | None = None
        self._dialing = spawn(self._dial())

    @property
    def connected(self) -> bool:
        connection = self._connection
        return (
            connection is not None
            and connection.channel is not None
            and not connection.closed.is_set()
        )

    def retire(self) -> None:
        """Keeps the present session, if there is one, and opens no other."""
        self._dialing.cancel()
        if self._connection is not None and not self.connected:
            self._connection.close()

    def close(self) -> None:
        """Ends the session, and goes on for a moment delivering what was sent."""
        if self._terminated is not None:
            return
        self._dialing.cancel()
        if self._connection is not None:
            self._connection.close()
        self._terminated = sockets.terminate(self._context)

    async def wait_closed(self) -> None:
        assert self._terminated is not None, "call close first"
        await asyncio.shield(self._terminated)

    async def _dial(self) -> None:
        delay, refusals = _FIRST_RETRY_SECONDS, 0
        resolver = Resolver(self._address)
        for turn in itertools.count():
            if found := await resolver.resolve():
                self._connection = connection = self._connect(found[turn % len(found)])
                await connection.closed.wait()
                if connection.channel is not None:
                    delay, refusals = _FIRST_RETRY_SECONDS, 0
                elif connection.refused and (refusals := refusals + 1) == _REFUSALS_BEFORE_WARNING:
                    log.warning("%s keeps hanging up: does it have the same secret?", self._address)
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    def _connect(self, address: Address) -> _OutgoingConnection[M]:
        socket = sockets.link_socket(self._context, zmq.DEALER, address.host)
        if self._secret:
            curve.secure_dialer(socket, self._secret)
        return _OutgoingConnection(
            socket, address, self._handler, self._decoder, self._peer_seconds
        )
