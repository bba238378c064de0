"""One end of one session, on the asyncio loop: its timer, its encoding, and its handler's calls.

Listeners and dialers own the sockets. They give a channel the frames that arrive, and a function
that sends one.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

from pd_engine.link import framing
from pd_engine.link.framing import MAX_MESSAGE_BYTES, PIECE_BYTES
from pd_engine.link.interface import Handler
from pd_engine.link.session import Frame, FrameKind, Session, heartbeat_seconds

M = TypeVar("M")

_MOST_PIECES_ON_THE_LOOP = 32
_ids = itertools.count(1)
_encode = msgspec.msgpack.Encoder().encode


class _Unparsed(msgspec.Struct):
    payload: bytes
    error: Exception


class Channel(Generic[M]):
    """Implements `Peer`."""

    def __init__(
        self,
        handler: Handler[M],
        decoder: msgspec.msgpack.Decoder[M],
        peer_seconds: float,
        transmit: Callable[[bytes], bool],
        on_end: Callable[[], None],
    ) -> None:
        """`transmit` returns False if its queue is full. It is not called after `on_end`."""
        self.id = next(_ids)
        self._handler = handler
        self._decoder = decoder
        self._transmit = transmit
        self._on_end: Callable[[], None] | None = on_end
        self._loop = asyncio.get_running_loop()
        self._session = Session[bytes](peer_seconds, time.monotonic())
        self._pieces: list[bytes] = []
        self._piece_bytes = 0
        self._inbox: deque[list[bytes] | str] = deque()
        """Each message as a list of its pieces. A final string says why the session ended."""
        self._parsing: asyncio.Future[M | _Unparsed] | None = None
        self._interval = heartbeat_seconds(peer_seconds)
        self._timer = self._loop.call_later(self._interval, self._tick)

    def send(self, message: msgspec.Struct) -> None:
        if self._session.ended is not None:
            return
        try:
            payload = _encode(message)
        except (TypeError, ValueError, OverflowError) as error:
            self.close(f"could not encode {type(message).__name__}: {error}")
            return
        if len(payload) > MAX_MESSAGE_BYTES:
            self.close(f"{type(message).__name__} is over {MAX_MESSAGE_BYTES} bytes")
            return
        for start in range(0, len(payload), PIECE_BYTES):
            end = start + PIECE_BYTES
            kind = FrameKind.PIECE if end < len(payload) else FrameKind.MESSAGE
            if not self._send_frame(self._session.send(payload[start:end], kind)):
                return

    def close(self, reason: str) -> None:
        """Ends the session, and drops the messages that have arrived but have not been handled."""
        self._parsing = None
        self._inbox = deque(entry for entry in self._inbox if isinstance(entry, str))
        self.end(reason)

    def ignore_silence(self, ignore: bool) -> None:
        self._session.ignores_silence = ignore

    def end(self, reason: str) -> None:
        """Ends the session. Unlike with `close`, the handler first gets the messages that arrived."""
        self._session.end(reason)
        if self._on_end is not None:
            on_end, self._on_end = self._on_end, None
            self._timer.cancel()
            self._pieces = []
            self._transmit(framing.pack(self._session.close_frame()))
            on_end()
            self._inbox.append(self._session.ended or reason)
        self._loop.call_soon(self._deliver)

    def probe(self) -> None:
        """Sends a heartbeat now, because only a send reveals that a ROUTER's connection is gone."""
        self._send_frame(self._session.heartbeat())

    def receive(self, data: bytes) -> None:
        frame = framing.unpack(data)
        if frame is None:
            self.end("the peer sent bytes that are not a frame")
            return
        piece = self._session.receive(frame, time.monotonic())
        if self._session.ended is not None:
            self.end(self._session.ended)
        elif piece is not None:
            self._pieces.append(piece)
            self._piece_bytes += len(piece)
            if self._piece_bytes > MAX_MESSAGE_BYTES:
                self.end(f"the peer sent a message of over {MAX_MESSAGE_BYTES} bytes")
            elif frame.kind is FrameKind.MESSAGE:
                self._inbox.append(self._pieces)
                self._pieces, self._piece_bytes = [], 0
                self._deliver()

    def _send_frame(self, frame: Frame[bytes]) -> bool:
        sent = self._transmit(framing.pack(frame))
        if not sent:
            self.close("the peer has stopped reading")
        return sent

    def _tick(self) -> None:
        self._timer = self._loop.call_later(self._interval, self._tick)
        heartbeat = self._session.tick(time.monotonic())
        if heartbeat is not None:
            self._send_frame(heartbeat)
        elif self._session.ended is not None:
            self.end(self._session.ended)

    def _deliver(self, _: Any = None) -> None:
        """Empties the inbox in order, so that a small message waits for a large one before it."""
        try:
            while self._deliver_next():
                pass
        except BaseException:
            self._loop.call_soon(self._deliver)
            raise

    def _deliver_next(self) -> bool:
        if self._parsing is not None:
            if not self._parsing.done():
                return False
            parsing, self._parsing = self._parsing, None
            self._dispatch(parsing.result())
            return True
        if not self._inbox:
            return False
        entry = self._inbox.popleft()
        if isinstance(entry, str):
            self._handler.closed(self, entry)
        elif len(entry) <= _MOST_PIECES_ON_THE_LOOP:
            self._dispatch(self._parse(entry))
        else:
            self._parsing = self._loop.run_in_executor(None, self._parse, entry)
            self._parsing.add_done_callback(self._deliver)
        return True

    def _parse(self, pieces: list[bytes]) -> M | _Unparsed:
        payload = b"".join(pieces)
        try:
            return self._decoder.decode(payload)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            return _Unparsed(payload, error)

    def _dispatch(self, parsed: M | _Unparsed) -> None:
        if not isinstance(parsed, _Unparsed):
            self._handler.received(self, parsed)
        elif isinstance(parsed.error, msgspec.ValidationError):
            self._handler.malformed(self, parsed.payload, str(parsed.error))
        else:
            self.close(f"the peer sent bytes that are not MessagePack: {parsed.error}")
