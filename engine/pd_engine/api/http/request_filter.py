"""Parses a client's bytes before uvicorn does, and passes on only requests that it can serve.

uvicorn has no setting or hook for three things that we need. It buffers headers and trailers of any
length. It answers bad HTTP in plain text, not in the API's JSON. And it drops the body of a request
that offers an upgrade to HTTP/2, as every request from Java's client does.
"""

from collections.abc import Callable

import httptools

from pd_engine.api.errors import invalid, too_large
from pd_engine.api.http import limits


class RequestFilter:
    """Writes each request out again for `forward`, without its upgrade offer and its trailers."""

    def __init__(self, head_ended: Callable[[], None], forward: Callable[[bytes], None]) -> None:
        self.in_head = False
        """Whether a request has begun whose head, its first line and headers, is not complete."""
        self._head_ended = head_ended
        self._forward = forward
        self._parser = self._new_parser()
        self._accepted: list[bytes] = []
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunked = False
        self._buffered_bytes = 0
        """How much the parser was given since it last produced a head or part of a body."""

    @property
    def path(self) -> str:
        """The latest request's path, as far as it has arrived."""
        return self._url.partition(b"?")[0].decode("latin-1")

    def feed(self, data: bytes) -> None:
        """Raises `RequestError` if the connection cannot go on."""
        while data:
            room = limits.HEAD_BYTES - self._buffered_bytes
            part, data = data[:room], data[room:]
            self._buffered_bytes += len(part)
            self._parse(part)
            if self._accepted:
                self._forward(b"".join(self._accepted))
                self._accepted.clear()
            if self._buffered_bytes == limits.HEAD_BYTES:
                raise too_large(None, f"the headers are larger than {limits.HEAD_BYTES} bytes")

    def close(self) -> None:
        del self._parser  # It refers back to this object.

    # What the parser calls.

    def on_message_begin(self) -> None:
        self._url, self._headers, self._chunked = b"", [], False
        self.in_head = True

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._chunked:  # After a chunk, this is a trailer.
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        # This raises for a URL that uvicorn would refuse, and the parser then reports an error.
        httptools.parse_url(self._url).path.decode("ascii")
        self.in_head, self._buffered_bytes = False, 0
        self._head_ended()
        self._accepted.append(self._head())

    def on_chunk_header(self) -> None:
        self._chunked = True

    def on_body(self, part: bytes) -> None:
        self._buffered_bytes = 0
        self._accepted.append(b"%x\r\n%b\r\n" % (len(part), part) if self._chunked else part)

    def on_message_complete(self) -> None:
        if self._chunked:
            self._accepted.append(b"0\r\n\r\n")

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        # A request with `Connection: close` should be answered even if more bytes follow it.
        parser.set_dangerous_leniencies(lenient_data_after_close=True)
        return parser

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                headers = [header for header in self._headers if header[0].lower() != b"upgrade"]
                if headers == self._headers:  # It is a CONNECT, which would stop every parser.
                    break
                # The parser stops at the end of a head that offers an upgrade, so a new one takes over.
                self._headers = headers
                data = self._head() + data[upgrade.args[0] :]
                self._parser = self._new_parser()
            except httptools.HttpParserError:
                break
        raise invalid(None, "the request is not valid HTTP/1.1")

    def _head(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        headers = b"".join([b"%b: %b\r\n" % header for header in self._headers])
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, headers)
