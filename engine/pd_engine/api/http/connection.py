"""One client's connection, with the things that ASGI has no way to express.

Those are deadlines and bounds for a client that sends or reads slowly, noticing that a client has
left without a task that waits for it, and streaming a token without waking a task.
"""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus
from typing import Any, cast

from starlette.requests import ClientDisconnect
from starlette.types import Scope

from pd_engine.api.errors import STATUS, ErrorEncoders
from pd_engine.api.http import limits
from pd_engine.api.http.acceptor import Place
from pd_engine.api.http.pacer import Pacer
from pd_engine.api.http.request_filter import RequestFilter
from pd_engine.api.http.responses import new_request_id
from pd_engine.protocol.errors import Failure, RequestError

_SEND_BUFFER_BYTES = 256 * limits.KIB
"""Without this bound, the kernel keeps megabytes for each client that has stopped reading."""
_READ_BYTES = 64 * limits.KIB
_DEFERRED_READ_BYTES = 4 * limits.KIB
"""What is taken from a socket that must then wait for its turn. The rest stays in the kernel."""
_READS_A_TURN = 64
"""More than a turn can serve, so that a burst fills the queue and its rest is refused without delay."""
_BYTES_A_READ = 2 * limits.KIB
"""A larger read counts as several."""


class Reader:
    """What a port's connections share for reading."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self.pacer = Pacer(_READS_A_TURN)


class Connection(asyncio.BufferedProtocol):
    """Stands between the socket and uvicorn's protocol, which it treats as any `asyncio.Protocol`."""

    _transport: asyncio.Transport

    def __init__(
        self,
        new_protocol: Callable[[dict[str, object]], asyncio.Protocol],
        open_connections: set["Connection"],
        error_encoder: ErrorEncoders,
        keep_alive_seconds: float,
        reader: Reader,
        place: Place,
    ) -> None:
        """`new_protocol` is given what each request's scope should have as its `state`."""
        self.place = place
        self._reader = reader
        self._unfed = b""
        self._uvicorn = new_protocol({"connection": self})
        self._filter = RequestFilter(self._head_ended, self._uvicorn.data_received)
        self._open_connections = open_connections
        self._error_encoder = error_encoder
        self._keep_alive_seconds = keep_alive_seconds
        self._loop = asyncio.get_running_loop()
        self._close_timer: asyncio.TimerHandle | None = None
        self._unread_timer: asyncio.TimerHandle | None = None
        self._unread_bytes = 0
        self._open_requests = 0
        self._responding = False
        self._draining = False
        self._task: asyncio.Task[Any] | None = None
        self._interruption: Callable[[], Exception] | None = None

    # What a request's handler calls.

    @staticmethod
    def of(scope: Scope) -> "Connection":
        connection: Connection = scope["state"]["connection"]
        return connection

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Whatever the block awaits raises `ClientDisconnect` when the client leaves."""
        if self._interruption:
            raise self._interruption()
        task = self._task = asyncio.current_task()
        assert task
        try:
            yield
        except asyncio.CancelledError:
            if self._interruption and task.uncancel() == 0:
                raise self._interruption() from None
            raise
        finally:
            self._task = None

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked response that has started. The loop joins the writes of one turn."""
        if not data or self._transport.is_closing():  # An empty chunk would end the response.
            return
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        if self._unread_timer:
            self._unread_bytes += len(data)
            if self._unread_bytes > limits.UNREAD_BYTES:
                self.abort()

    # What the port calls.

    def response_started(self) -> None:
        self._responding = True

    def response_ended(self) -> None:
        self._responding = False
        self._open_requests -= 1
        if not self._open_requests and self in self._open_connections:
            self._update_place()
            self._close_after(
                limits.DRAINING_IDLE_SECONDS if self._draining else self._keep_alive_seconds
            )

    def drain(self) -> None:
        """Closes the connection once it has been idle for a moment.

        Closing it at once could reset a client that is just sending its next request. Such a client
        gets an answer instead, whose `Connection: close` tells it to go elsewhere.
        """
        self._draining = True
        if not self._open_requests and not self._filter.in_head and not self._unfed:
            self._close_after(limits.DRAINING_IDLE_SECONDS)

    def interrupt(self, new_error: Callable[[], Exception]) -> None:
        """Raises an error in the `interruptible` block that is running, and in any later one.

        No error is kept here, because its traceback would refer back to this object.
        """
        if not self._interruption:
            self._interruption = new_error
            if self._task:
                self._task.cancel()

    def abort(self) -> None:
        self._transport.abort()

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._open_connections.add(self)
        self.place.evict = self.abort
        self._uvicorn.connection_made(transport)
        with suppress(OSError):  # The client may have gone already.
            connected = transport.get_extra_info("socket")
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._close_after(limits.HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_connections.discard(self)
        self.place.free()
        # Told of an error, uvicorn would leave its keep-alive timer to hold all this for minutes.
        self._uvicorn.connection_lost(None)
        self._cancel_close()
        self._cancel_unread_timer()
        self.interrupt(ClientDisconnect)
        # These refer back to this object, and would otherwise wait for the garbage collector.
        self._filter.close()
        del self._uvicorn, self._filter, self.place.evict

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = self._reader.buffer
        return buffer if self._reader.pacer.has_room else buffer[:_DEFERRED_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        data, pacer = bytes(self._reader.buffer[:nbytes]), self._reader.pacer
        cost = 1 + nbytes // _BYTES_A_READ
        if pacer.has_room:
            pacer.call(cost, partial(self._feed, data))
            return
        if not self._unfed:
            pacer.call(cost, self._resume_and_feed)
        self._unfed += data
        self._transport.pause_reading()
        self._update_place()

    def eof_received(self) -> bool:
        """Thousands of clients may leave at once, so closing waits for its turn. With TLS it cannot."""
        self._reader.pacer.call(1, self._transport.close)
        return self._transport.can_write_eof()

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()
        self._unread_bytes = 0
        self._unread_timer = self._loop.call_later(limits.UNREAD_SECONDS, self.abort)

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()
        self._cancel_unread_timer()
        self._update_place()

    def _resume_and_feed(self) -> None:
        data, self._unfed = self._unfed, b""
        if not self._transport.is_closing():
            # Reading resumes first, because uvicorn may want to pause it for reasons of its own.
            self._transport.resume_reading()
            self._feed(data)

    def _feed(self, data: bytes) -> None:
        was_in_head = self._filter.in_head
        try:
            self._filter.feed(data)
        except RequestError as error:
            self._refuse(error.failure)
            return
        self._update_place()
        # Most heads arrive in one piece, and need no timer. More bytes never extend the deadline.
        if self._filter.in_head and not was_in_head and not self._open_requests:
            self._close_after(limits.HEAD_SECONDS)

    def _update_place(self) -> None:
        if self._open_requests or self._unfed or self._unread_timer:
            self.place.busy()
        else:
            self.place.idle()

    def _head_ended(self) -> None:
        self._open_requests += 1
        self._cancel_close()

    def _refuse(self, failure: Failure) -> None:
        """Answers bytes that cannot be passed on to the app, and closes the connection."""
        if self._transport.is_closing():
            return
        if not self._responding:
            status = HTTPStatus(STATUS[failure.code])
            body = self._error_encoder(self._filter.path)(failure)
            self._transport.write(
                b"HTTP/1.1 %d %b\r\n" % (status, status.phrase.encode())
                + b"content-type: application/json\r\nconnection: close\r\n"
                + b"x-request-id: %b\r\nrequest-id: %b\r\n" % ((new_request_id().encode(),) * 2)
                + b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self._close()

    def _close_after(self, seconds: float) -> None:
        self._cancel_close()
        self._close_timer = self._loop.call_later(seconds, self._expire)

    def _expire(self) -> None:
        """A client is not late if what it sent is only waiting for its turn here."""
        if self._unfed:
            self._close_after(1)
        else:
            self._close()

    def _close(self) -> None:
        """A transport closes only once its buffer is sent, so a deadline for that follows."""
        self._cancel_close()
        self._close_timer = self._loop.call_later(limits.UNREAD_SECONDS, self.abort)
        self._transport.close()

    def _cancel_close(self) -> None:
        if self._close_timer:
            self._close_timer.cancel()
            self._close_timer = None

    def _cancel_unread_timer(self) -> None:
        if self._unread_timer:
            self._unread_timer.cancel()
            self._unread_timer = None
