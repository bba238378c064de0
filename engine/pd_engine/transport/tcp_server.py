"""Serves this rank's cache over TCP, with a thread for each reader.

It serves any part of the cache without asking who holds it. That is safe, because decode uses nothing
that it has read until prefill confirms that it held the blocks throughout.
"""

import contextlib
import logging
import socket
import threading
import time

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.transport.buffer import ByteRange, KvBuffer
from pd_engine.transport.connector import RankId
from pd_engine.transport.tcp_stream import COUNT, MAX_RANGES, RANGE, Stream, batches

log = logging.getLogger(__name__)

_MAX_UNAUTHENTICATED = 256
"""The most connections that may be in their handshake. Beyond it, the oldest is closed."""
_HANDSHAKE_SECONDS = 10


class TcpServer:
    def __init__(self, host: str, secret: str, source_id: RankId, buffer: KvBuffer) -> None:
        self._secret = secret
        self._source_id = source_id
        self._buffer = buffer
        self._unauthenticated: list[socket.socket] = []
        self._lock = threading.Lock()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, 0), family=family, backlog=1024)
        except OSError as error:
            message = f"the TCP transport cannot listen on {host}: {error}"
            raise FatalError(Cause.TRANSPORT_UNAVAILABLE, message) from None
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="kv-accept", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection, (host, *_) = self._listener.accept()
                self._start_serving(connection, host)
            except (OSError, RuntimeError) as error:  # No descriptor or thread is free for now.
                log.warning("the TCP transport cannot accept a reader: %s", error)
                time.sleep(0.1)

    def _start_serving(self, connection: socket.socket, host: str) -> None:
        with self._lock:
            self._unauthenticated.append(connection)
            if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
                with contextlib.suppress(OSError):
                    self._unauthenticated.pop(0).shutdown(socket.SHUT_RDWR)
        arguments = connection, host
        thread = threading.Thread(target=self._serve, args=arguments, name="kv-serve", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._end_handshake(connection)
            connection.close()
            raise

    def _serve(self, connection: socket.socket, host: str) -> None:
        with connection:
            try:
                stream = self._admit(connection)
                while True:
                    for batch in batches(self._next_request(stream)):
                        stream.send_from(self._buffer.view(batch))
            except PermissionError as error:
                log.warning("refused a KV reader at %s: %s", host, error)
            except OSError as error:
                log.debug("the KV reader at %s has gone: %s", host, error)

    def _admit(self, connection: socket.socket) -> Stream:
        try:
            stream = Stream(connection)
            stream.set_timeout(_HANDSHAKE_SECONDS)
            stream.prove_as_source(self._secret, self._source_id)
            stream.set_timeout(0)
            return stream
        finally:
            self._end_handshake(connection)

    def _end_handshake(self, connection: socket.socket) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._unauthenticated.remove(connection)

    def _next_request(self, stream: Stream) -> list[ByteRange]:
        [count] = COUNT.unpack(stream.receive(COUNT.size))
        if not 0 < count <= MAX_RANGES:
            raise PermissionError(f"it asked for {count} ranges")
        ranges = [
            ByteRange(*each) for each in RANGE.iter_unpack(stream.receive(count * RANGE.size))
        ]
        if any(offset + length > self._buffer.size for offset, length in ranges):
            raise PermissionError("it asked for bytes outside the cache")
        return ranges
