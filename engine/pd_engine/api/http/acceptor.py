"""Accepts a port's connections, and keeps their number below what the process may open.

At the limit, the connection that has been idle longest makes way for a new one. Requests never get
all of the places, so that a client can always connect and be told that the port is full.
"""

import asyncio
import logging
import resource
import socket
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from pd_engine.api.http import limits

log = logging.getLogger(__name__)

_BACKLOG = 65535
"""The kernel lowers this to its own limit."""
_ACCEPTS_A_TURN = 64
_RETRY_SECONDS = 0.02
_LEAST_IDLE_SECONDS = 1
"""A connection that is newer than this is probably about to send its request."""


def connection_limits() -> tuple[int, int]:
    """For the API port and the admin port. The other descriptors are for sessions, pipes and files."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptors == resource.RLIM_INFINITY:
        descriptors = 2 * limits.CONNECTIONS
    return min(limits.CONNECTIONS, descriptors * 5 // 8), min(256, descriptors // 16)


class Place:
    """What one socket takes of its port's limit, from when it is accepted until it is closed."""

    evict: Callable[[], object]
    """Closes the socket."""

    def __init__(self, acceptor: "Acceptor") -> None:
        self._acceptor = acceptor

    @property
    def is_crowded(self) -> bool:
        """Whether so many connections have a request that this one's should be refused."""
        return len(self._acceptor.busy) > self._acceptor.most_busy

    def idle(self) -> None:
        self._acceptor.busy.discard(self)
        self._acceptor.idle.setdefault(self, asyncio.get_running_loop().time())

    def busy(self) -> None:
        self._acceptor.idle.pop(self, None)
        self._acceptor.busy.add(self)

    def free(self) -> None:
        self._acceptor.busy.discard(self)
        self._acceptor.idle.pop(self, None)


class Acceptor:
    """asyncio's own server cannot pause, and hides a socket during its TLS handshake."""

    def __init__(
        self,
        listening: socket.socket,
        most: int,
        connect: Callable[[socket.socket, Place], Coroutine[Any, Any, object]],
    ) -> None:
        self.most_busy = most - max(1, most // 16)
        self.busy: set[Place] = set()
        self.idle: OrderedDict[Place, float] = OrderedDict()
        """With the time since which each has been idle, oldest first."""
        self._most = most
        self._listening = listening
        self._connect = connect
        self._connecting: set[asyncio.Task[object]] = set()
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        listening.setblocking(False)
        listening.listen(_BACKLOG)
        self._resume()

    def stop(self) -> None:
        if self._listening.fileno() >= 0:
            if self._retry:
                self._retry.cancel()
            self._loop.remove_reader(self._listening.fileno())
            self._listening.close()

    def abort_handshakes(self) -> None:
        for task in self._connecting:
            task.cancel()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_A_TURN):
            is_full = len(self.busy) + len(self.idle) >= self._most
            if is_full and not self._has_long_idle():
                self._pause()
                return
            try:
                accepted, _ = self._listening.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("cannot accept a connection: %s", error.strerror)
                self._pause()
                return
            place = Place(self)
            task = self._loop.create_task(self._connect(accepted, place))
            task.add_done_callback(partial(self._connected, accepted, place))
            self._connecting.add(task)
            place.evict = task.cancel
            place.idle()
            if is_full:
                self.idle.popitem(last=False)[0].evict()
                return  # That socket is closed only in the next turn.

    def _connected(self, accepted: socket.socket, place: Place, task: asyncio.Task[object]) -> None:
        self._connecting.discard(task)
        # A handshake that fails is the client's business, and is not worth a line in the log.
        if task.cancelled() or isinstance(task.exception(), OSError):
            place.free()
            accepted.close()
        else:
            task.result()

    def _has_long_idle(self) -> bool:
        now = self._loop.time()
        return now - next(iter(self.idle.values()), now) >= _LEAST_IDLE_SECONDS

    def _pause(self) -> None:
        """New connections wait in the kernel meanwhile."""
        self._loop.remove_reader(self._listening.fileno())
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._resume)

    def _resume(self) -> None:
        self._loop.add_reader(self._listening.fileno(), self._accept)
