"""A loopback port whose connections are carried to a pod, as `kubectl port-forward` does."""

import contextlib
import socket
import socketserver
import threading
from collections.abc import Callable

_BUFFER_BYTES = 64 * 1024


class Tunnel:
    """Forwards each connection in a thread of its own.

    `dial` opens the far end of one connection, or raises `OSError`.
    """

    def __init__(self, dial: Callable[[], socket.socket]) -> None:
        self.last_error: str | None = None
        """Why the last `dial` failed. The tunnel's client sees only a closed connection."""
        tunnel = self

        class Connection(socketserver.BaseRequestHandler):
            def handle(self) -> None:
                tunnel._carry(self.request, dial)

        self._server = _Server(("127.0.0.1", 0), Connection)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _carry(self, near: socket.socket, dial: Callable[[], socket.socket]) -> None:
        try:
            far = dial()
        except OSError as error:
            self.last_error = str(error)
            return
        self.last_error = None
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.closing(far):
            answers = threading.Thread(target=_copy, args=(far, near), daemon=True)
            answers.start()
            _copy(near, far)
            answers.join()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024


def _copy(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_BUFFER_BYTES):
            destination.sendall(data)
    # The API server's protocol has no half-close, so either end's close ends the connection.
    with contextlib.suppress(OSError):
        destination.shutdown(socket.SHUT_RDWR)
