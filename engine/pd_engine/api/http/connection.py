"""One client's connection: uvicorn's HTTP protocol, with what ASGI cannot express.

That is deadlines and bounds on a client that sends or reads slowly, word of its leaving without a
task to listen for it, and a way to stream a token without waking one.
"""

import asyncio
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httptools
from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from pd_engine.api.errors import STATUS, error_body
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, Failure

_SEND_BUFFER_BYTES = 256 * limits.KIB
"""Left to itself, the kernel keeps megabytes for each client that has stopped reading."""


def new_request_id() -> str:
    return secrets.token_hex(12)


class Connection(HttpToolsProtocol):
    _quiet_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None
    _unread_bytes = 0
    _header_bytes = 0
    """Given to the parser since it last passed anything on."""
    _in_head = False
    _open_requests = 0
    _parting = False
    _task: asyncio.Task[Any] | None = None
    _interruption: Exception | None = None

    @staticmethod
    def of(scope: Scope) -> "Connection":
        connection: Connection = scope["state"]["connection"]
        return connection

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Whatever the block awaits raises `ClientDisconnect` when the client leaves."""
        if self._interruption:
            raise self._interruption
        task = self._task = asyncio.current_task()
        assert task
        try:
            yield
        except asyncio.CancelledError:
            if self._interruption and task.uncancel() == 0:
                raise self._interruption from None
            raise
        finally:
            self._task = None

    def interrupt(self, error: Exception) -> None:
        if not self._interruption:
            self._interruption = error
            if self._task:
                self._task.cancel()

    def write_chunk(self, data: bytes) -> None:
        """Adds to a chunked response that has begun. The loop joins the writes of one turn."""
        if self.transport.is_closing():
            return
        self.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
        if self._unread_timer:
            self._unread_bytes += len(data)
            if self._unread_bytes > limits.UNREAD_BYTES:
                self.transport.abort()

    def part(self) -> None:
        """Closes once quiet, and not at once: the client may be about to send another request, and
        only an answer can tell it safely to go elsewhere."""
        self._parting = True
        if not self._open_requests and not self._in_head:
            self._close_if_quiet_for(limits.PARTING_SECONDS)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        with suppress(OSError):  # The client may have gone already.
            connected = transport.get_extra_info("socket")
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        self._close_if_quiet_for(limits.HEAD_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._close_if_quiet_for(None)
        self.resume_writing()
        self.interrupt(ClientDisconnect())

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        # The parser would buffer headers or trailers of any length, so it is fed up to their limit.
        while data and not self.transport.is_closing():
            room = limits.HEAD_BYTES - self._header_bytes
            part, data = data[:room], data[room:]
            self._header_bytes += len(part)
            self._parse(part)
            if self._header_bytes == limits.HEAD_BYTES:
                message = f"the headers are larger than {limits.HEAD_BYTES} bytes"
                self._refuse(Failure(Code.REQUEST_TOO_LARGE, message))

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self
        self._in_head = True
        if not self._open_requests:
            self._close_if_quiet_for(limits.HEAD_SECONDS)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_headers_complete()
        self._in_head, self._header_bytes = False, 0
        self._open_requests += 1
        self._close_if_quiet_for(None)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._open_requests -= 1
        if not self._open_requests:
            self._close_if_quiet_for(
                limits.PARTING_SECONDS if self._parting else limits.IDLE_SECONDS
            )
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_bytes = 0
        self._unread_timer = self.loop.call_later(limits.UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._unread_timer:
            self._unread_timer.cancel()
            self._unread_timer = None

    def _parse(self, data: bytes) -> None:
        try:
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                self._parse_again_without_upgrade(data[upgrade.args[0] :])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._refuse(Failure(Code.INVALID_REQUEST, "the request is not valid HTTP/1.1"))

    def _parse_again_without_upgrade(self, rest: bytes) -> None:
        """The parser drops the body of a request that offers HTTP/2, as all from Java's client do."""
        lines = [b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.feed_data(b"\r\n".join([*lines, b"", rest]))

    def _refuse(self, failure: Failure) -> None:
        if self.transport.is_closing():
            return
        if not (self._open_requests and self.cycle.response_started):
            body = error_body(failure)
            self.transport.write(
                STATUS_LINE[STATUS[failure.code]]
                + b"content-type: application/json\r\nconnection: close\r\n"
                + b"x-request-id: %b\r\n" % new_request_id().encode()
                + b"content-length: %d\r\n\r\n%b" % (len(body), body)
            )
        self._close()

    def _close_if_quiet_for(self, seconds: float | None) -> None:
        if self._quiet_timer:
            self._quiet_timer.cancel()
        self._quiet_timer = None if seconds is None else self.loop.call_later(seconds, self._close)

    def _close(self) -> None:
        """Closing waits for what is buffered to be sent, which a client can put off for ever."""
        self._close_if_quiet_for(None)
        self._quiet_timer = self.loop.call_later(limits.UNREAD_SECONDS, self.transport.abort)
        self.transport.close()
