"""Reads over plain TCP, for machines without NIXL, with a connection and a thread for each peer.

Only that thread writes the bytes into the cache, so nothing can arrive once it has closed its socket.
Unlike NIXL, this connector can therefore give up on a silent source.
"""

import queue
import socket
import threading

from pd_engine.protocol.errors import Code
from pd_engine.settings import WorkerSettings
from pd_engine.transport.buffer import ByteRange, KvBuffer
from pd_engine.transport.connector import RankId, TcpEndpoint, Transfer
from pd_engine.transport.resharding import DESTINATION, LENGTH, SOURCE
from pd_engine.transport.tcp_server import TcpServer
from pd_engine.transport.tcp_stream import COUNT, Stream, batches


class TcpConnector:
    def __init__(self, settings: WorkerSettings, own_id: RankId, buffer: KvBuffer) -> None:
        self._settings = settings
        self._buffer = buffer
        self._readers: dict[RankId, _PeerReader] = {}
        self._lock = threading.Lock()
        server = TcpServer(settings.host, settings.secret, own_id, buffer)
        self.endpoint = TcpEndpoint(settings.host, server.port)

    def start(self, transfer: Transfer) -> None:
        with self._lock:
            if transfer.source not in self._readers:
                self._readers[transfer.source] = _PeerReader(self._settings, self._buffer)
            self._readers[transfer.source].transfers.put(transfer)

    def forget(self, source: RankId) -> None:
        with self._lock:
            if reader := self._readers.pop(source, None):
                reader.transfers.put(None)


class _PeerReader:
    """Runs the transfers from one source rank, one after another."""

    def __init__(self, settings: WorkerSettings, buffer: KvBuffer) -> None:
        self.transfers: queue.SimpleQueue[Transfer | None] = queue.SimpleQueue()
        self._secret = settings.secret
        self._seconds = settings.transfer_seconds
        self._buffer = buffer
        self._stream: Stream | None = None
        threading.Thread(target=self._run, name="kv-read", daemon=True).start()

    def _run(self) -> None:
        left_to_fail = 0
        while transfer := self.transfers.get():
            if left_to_fail:
                left_to_fail -= 1
                self._time_out(transfer)
                continue
            try:
                self._read(transfer)
            except TimeoutError:
                self._hang_up()
                # Those queued behind it fail too. Otherwise each would wait for a timeout of its own.
                left_to_fail = self.transfers.qsize()
                self._time_out(transfer)
            except Exception as error:
                # An error of the network or of the device fails only this transfer.
                self._hang_up()
                transfer.fail(error)
            else:
                transfer.on_end(None)
        self._hang_up()

    def _time_out(self, transfer: Transfer) -> None:
        transfer.fail(f"it was silent for {self._seconds:g} s", Code.KV_TRANSFER_TIMEOUT)

    def _read(self, transfer: Transfer) -> None:
        stream = self._connect(transfer)
        wanted = transfer.extents[:, [SOURCE, LENGTH]].astype(">u8")
        stream.send(COUNT.pack(len(wanted)) + wanted.tobytes())
        ranges = (ByteRange(*each) for each in transfer.extents[:, [DESTINATION, LENGTH]].tolist())
        for batch in batches(ranges):
            self._buffer.fill(batch, stream.receive_into)

    def _connect(self, transfer: Transfer) -> Stream:
        assert isinstance(transfer.endpoint, TcpEndpoint)
        if self._stream is not None and self._stream.is_hung_up():
            self._hang_up()
        if self._stream is None:
            address = transfer.endpoint.host, transfer.endpoint.port
            self._stream = Stream(socket.create_connection(address, self._seconds))
            self._stream.set_timeout(self._seconds)
            self._stream.prove_as_reader(self._secret, transfer.source)
        return self._stream

    def _hang_up(self) -> None:
        if self._stream is not None:
            self._stream.close()
            self._stream = None
