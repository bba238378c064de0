"""Reads over plain TCP, for machines without NIXL, with a connection and a thread for each origin.

Only that thread writes what it reads, so its word is the evidence that a fetch has ended. Unlike
NIXL it can therefore give up on a silent source.
"""

import queue
import socket
import threading

from pd_engine.protocol.errors import Code
from pd_engine.settings import WorkerSettings
from pd_engine.transport.carrier import Fetch, Origin, TcpEndpoint
from pd_engine.transport.memory import Memory, Span
from pd_engine.transport.resharding import DESTINATION, LENGTH, SOURCE
from pd_engine.transport.tcp_server import TcpServer
from pd_engine.transport.tcp_stream import COUNT, Stream, batches


class TcpCarrier:
    def __init__(self, settings: WorkerSettings, origin: Origin, memory: Memory) -> None:
        self._settings = settings
        self._memory = memory
        self._lines: dict[Origin, _Line] = {}
        self._lock = threading.Lock()
        server = TcpServer(settings.host, settings.secret, origin, memory)
        self.endpoint = TcpEndpoint(settings.host, server.port)

    def fetch(self, fetch: Fetch) -> None:
        with self._lock:
            if fetch.origin not in self._lines:
                self._lines[fetch.origin] = _Line(self._settings, self._memory)
            self._lines[fetch.origin].fetches.put(fetch)

    def forget(self, origin: Origin) -> None:
        with self._lock:
            if line := self._lines.pop(origin, None):
                line.fetches.put(None)


class _Line:
    """Fetches from one origin, one after another."""

    def __init__(self, settings: WorkerSettings, memory: Memory) -> None:
        self.fetches: queue.SimpleQueue[Fetch | None] = queue.SimpleQueue()
        self._secret = settings.secret
        self._seconds = settings.transfer_seconds
        self._memory = memory
        self._stream: Stream | None = None
        threading.Thread(target=self._run, name="kv-read", daemon=True).start()

    def _run(self) -> None:
        doomed = 0
        while fetch := self.fetches.get():
            if doomed:
                doomed -= 1
                self._time_out(fetch)
                continue
            try:
                self._read(fetch)
            except TimeoutError:
                self._hang_up()
                doomed = self.fetches.qsize()  # Or each would wait out the same silence in turn.
                self._time_out(fetch)
            except Exception as error:
                # From the network or from the device: either fails only this read.
                self._hang_up()
                fetch.fail(error)
            else:
                fetch.on_end(None)
        self._hang_up()

    def _time_out(self, fetch: Fetch) -> None:
        fetch.fail(f"it was silent for {self._seconds:g} s", Code.KV_TRANSFER_TIMEOUT)

    def _read(self, fetch: Fetch) -> None:
        stream = self._connect(fetch)
        wanted = fetch.extents[:, [SOURCE, LENGTH]].astype(">u8")
        stream.send(COUNT.pack(len(wanted)) + wanted.tobytes())
        spans = (Span(*span) for span in fetch.extents[:, [DESTINATION, LENGTH]].tolist())
        for batch in batches(spans):
            self._memory.fill(batch, stream.receive_into)

    def _connect(self, fetch: Fetch) -> Stream:
        assert isinstance(fetch.endpoint, TcpEndpoint)
        if self._stream is not None and self._stream.is_hung_up():
            self._hang_up()
        if self._stream is None:
            address = fetch.endpoint.host, fetch.endpoint.port
            self._stream = Stream(socket.create_connection(address, self._seconds))
            self._stream.set_timeout(self._seconds)
            self._stream.prove_as_reader(self._secret, fetch.origin)
        return self._stream

    def _hang_up(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
