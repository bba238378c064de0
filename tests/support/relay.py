"""A TCP relay on loopback that a test puts between two processes, to spoil the link from outside.

*Up* is from the side that connects to the side that listens, and *down* is the way back.
"""

import contextlib
import socket
import struct
import threading
import time


class Lane:
    """One direction, over all of a relay's connections."""

    def __init__(self):
        self._changed = threading.Condition()
        self._allowance = None
        self._cut = False
        self._bytes_per_second = None
        self._flip_in = None
        self.forwarded = 0
        self.dropped = 0
        self.flipped = 0
        self._held = set()

    @property
    def waiting(self):
        """Whether `hold` is keeping back bytes of a connection that is still open."""
        with self._changed:
            return self._allowance == 0 and any(not broken.is_set() for broken in self._held)

    def hold(self, after=0):
        """Lets `after` more bytes through, and keeps back the rest until `heal`."""
        with self._changed:
            self._allowance = after
            self._changed.notify_all()

    def cut(self):
        """Drops everything, even the news of a close, as a dead network does."""
        self._cut = True

    def slow(self, bytes_per_second):
        self._bytes_per_second = bytes_per_second

    def flip(self, after):
        """Inverts the one byte that follows `after` more."""
        self._flip_in = after

    def heal(self):
        with self._changed:
            self._allowance = self._bytes_per_second = self._flip_in = None
            self._cut = False
            self._changed.notify_all()

    def wake(self):
        with self._changed:
            self._changed.notify_all()

    def carry(self, source, destination, broken):
        """Returns at the end of the stream, with whether any of it was lost."""
        lost = False
        while data := receive(source, 4096 if self._bytes_per_second else 1 << 16):
            # TCP never delivers what follows a hole, so a cut connection stays cut.
            lost = lost or self._cut
            if lost:
                self.dropped += len(data)
            while data and not lost and (part := self._admit(data, broken)):
                send(destination, part)
                data = data[len(part) :]
                if rate := self._bytes_per_second:
                    time.sleep(len(part) / rate)
        return lost or self._cut

    def _admit(self, data, broken):
        with self._changed:
            self._held.add(broken)
            self._changed.wait_for(lambda: self._allowance != 0 or broken.is_set())
            self._held.remove(broken)
            if broken.is_set():
                return b""
            part = bytearray(data[: self._allowance])
            if self._allowance is not None:
                self._allowance -= len(part)
            if self._flip_in is not None and self._flip_in < len(part):
                part[self._flip_in] ^= 0xFF
                self._flip_in, self.flipped = None, self.flipped + 1
            elif self._flip_in is not None:
                self._flip_in -= len(part)
            self.forwarded += len(part)
            return part


class Relay:
    def __init__(self, target_port, spare_target=False):
        """With `spare_target`, a connection's end is hidden from the listening side.

        UCX can crash in a source whose TCP connection breaks while it is sending.
        """
        self.up, self.down = self._lanes()
        self.accepted = 0
        self.target_port, self._spare_target = target_port, spare_target
        self._refusing = False
        self._connections = {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def hold(self):
        self.up.hold()
        self.down.hold()

    def cut(self):
        self.up.cut()
        self.down.cut()

    def refuse(self):
        """Resets each new connection, until `heal`."""
        self._refusing = True

    def reset(self):
        """Breaks every open connection at once. New ones work."""
        for broken, (near, far) in list(self._connections.items()):
            broken.set()
            _reset(near)
            if not self._spare_target:
                _reset(far)
        self.up.wake()
        self.down.wake()

    def heal(self):
        self._refusing = False
        self.up.heal()
        self.down.heal()

    def close(self):
        self._spare_target = False
        _reset(self._listener)
        self.reset()

    def _lanes(self):
        return Lane(), Lane()

    def _accept(self):
        with self._listener, contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, contextlib.suppress(OSError):
            if self._refusing:
                _reset(near)
                return
            with socket.create_connection(("127.0.0.1", self.target_port)) as far:
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                broken = threading.Event()
                self._connections[broken] = near, far
                back = threading.Thread(
                    target=self._carry_down, args=(far, near, broken), daemon=True
                )
                back.start()
                if not self.up.carry(near, far, broken) and not self._spare_target:
                    _hang_up(far)
                back.join()
                del self._connections[broken]

    def _carry_down(self, far, near, broken):
        if not self.down.carry(far, near, broken):
            _hang_up(near)


def receive(connection, size):
    try:
        return connection.recv(size)
    except OSError:
        return b""


def send(connection, data):
    with contextlib.suppress(OSError):
        connection.sendall(data)


def _hang_up(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _reset(connection):
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    _hang_up(connection)
