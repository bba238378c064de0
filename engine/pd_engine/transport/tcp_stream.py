"""What the two ends of the TCP transport say to each other.

    source  GREETING, its nonce
    reader  its nonce, its proof
    source  its proof                       or hangs up
    reader  a count, that many ranges        again and again
    source  the ranges' bytes                or hangs up

A proof covers the secret, both nonces and the source's `RankId`. It therefore refuses a peer without
the secret, a replay, and a reader that wants an earlier owner of the port. The bytes are not encrypted.
"""

import hmac
import os
import socket
import struct
from collections.abc import Callable, Iterable, Iterator

from pd_engine.transport.buffer import ByteRange
from pd_engine.transport.connector import RankId

GREETING = b"pdcluster kv 1\n"
COUNT = struct.Struct("!I")
RANGE = struct.Struct("!QQ")
MAX_RANGES = 1 << 20

_NONCE_BYTES = _PROOF_BYTES = 32
_BATCH_RANGES, _BATCH_BYTES = 512, 8 << 20
"""One system call moves a batch, because after each call the thread must wait for the GIL again."""


class Stream:
    """A connection that moves whole buffers. It raises `TimeoutError` or another `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        connection.setblocking(True)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def set_timeout(self, seconds: float) -> None:
        """Limits how long a call may go without moving a byte, where 0 means no limit.

        This uses socket options, because Python's own timeout does not work with MSG_WAITALL.
        """
        timeval = struct.pack("ll", *divmod(round(seconds * 1e6), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def is_hung_up(self) -> bool:
        """Only for an idle connection, where anything that arrives means that it is unusable."""
        try:
            self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        return True

    def close(self) -> None:
        self._socket.close()

    def send(self, data: bytes) -> None:
        self.send_from([memoryview(data)])

    def receive(self, size: int) -> bytes:
        data = bytearray(size)
        self.receive_into([memoryview(data)])
        return bytes(data)

    def send_from(self, buffers: list[memoryview]) -> None:
        _move(buffers, self._socket.sendmsg)

    def receive_into(self, buffers: list[memoryview]) -> None:
        _move(buffers, lambda rest: self._socket.recvmsg_into(rest, 0, socket.MSG_WAITALL)[0])

    def prove_as_reader(self, secret: str, source_id: RankId) -> None:
        if self.receive(len(GREETING)) != GREETING:
            raise ConnectionError("something else listens at its address")
        nonces = self.receive(_NONCE_BYTES) + os.urandom(_NONCE_BYTES)
        self.send(nonces[_NONCE_BYTES:] + _proof(secret, "reader", source_id, nonces))
        try:
            proof = self.receive(_PROOF_BYTES)
        except ConnectionError:
            proof = b""
        if not hmac.compare_digest(proof, _proof(secret, "source", source_id, nonces)):
            raise PermissionError("its address is held by another worker, or the secrets differ")

    def prove_as_source(self, secret: str, source_id: RankId) -> None:
        nonce = os.urandom(_NONCE_BYTES)
        self.send(GREETING + nonce)
        answer = self.receive(_NONCE_BYTES + _PROOF_BYTES)
        nonces, proof = nonce + answer[:_NONCE_BYTES], answer[_NONCE_BYTES:]
        if not hmac.compare_digest(proof, _proof(secret, "reader", source_id, nonces)):
            raise PermissionError("it has another secret, or means another worker")
        self.send(_proof(secret, "source", source_id, nonces))


def batches(ranges: Iterable[ByteRange]) -> Iterator[list[ByteRange]]:
    """The same bytes in the same order, cut to what one system call and one staging buffer take."""
    batch: list[ByteRange] = []
    room = _BATCH_BYTES
    for offset, length in ranges:
        while length:
            taken = min(length, room)
            batch.append(ByteRange(offset, taken))
            offset, length, room = offset + taken, length - taken, room - taken
            if not room or len(batch) == _BATCH_RANGES:
                yield batch
                batch, room = [], _BATCH_BYTES
    if batch:
        yield batch


def _proof(secret: str, side: str, source_id: RankId, nonces: bytes) -> bytes:
    return hmac.digest(
        secret.encode(), GREETING + nonces + f"{side} {source_id}".encode(), "sha256"
    )


def _move(buffers: list[memoryview], call: Callable[[list[memoryview]], int]) -> None:
    while buffers:
        try:
            moved = call(buffers)
        except BlockingIOError:
            raise TimeoutError from None
        if not moved:
            raise ConnectionError("the connection closed")
        whole = 0
        while whole < len(buffers) and moved >= len(buffers[whole]):
            moved -= len(buffers[whole])
            whole += 1
        buffers = buffers[whole:]
        if buffers:
            buffers[0] = buffers[0][moved:]
