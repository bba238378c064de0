"""One listening port and its connections."""

import asyncio
import logging
import math
import os
import socket
import ssl
from functools import partial

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pd_engine.api.errors import ErrorEncoders
from pd_engine.api.http import limits
from pd_engine.api.http.acceptor import Acceptor, Place
from pd_engine.api.http.connection import Connection, Reader
from pd_engine.protocol.errors import Cause, Code, FatalError, RequestError

_FINISH_SECONDS = 1
"""How long an interrupted request gets to send its error and end."""
_POLL_SECONDS = 0.02


class Port:
    """Serves an ASGI app with uvicorn's HTTP protocol.

    It listens by itself, because `uvicorn.Server.serve` takes over the process's signals, and at
    shutdown closes idle connections at once, which resets a client that is about to reuse one.
    """

    def __init__(
        self,
        name: str,
        app: ASGIApp,
        error_encoder: ErrorEncoders,
        keep_alive_seconds: float,
        most_connections: int,
    ) -> None:
        self._name = name
        self._most_connections = most_connections
        self._app = app
        self._error_encoder = error_encoder
        self._keep_alive_seconds = keep_alive_seconds
        self._config = uvicorn.Config(
            self._serve_request,
            interface="asgi3",
            http="httptools",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            # uvicorn sees a request only once its head is complete, so it must allow time for that.
            timeout_keep_alive=math.ceil(keep_alive_seconds) + limits.HEAD_SECONDS,
        )
        self._config.load()
        self._uvicorn_state = uvicorn.Server(self._config).server_state
        self._acceptor: Acceptor | None = None
        self._reader = Reader()
        self._connections: set[Connection] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(
        self, host: str, port: int, inherited_fd: int | None, tls: ssl.SSLContext | None = None
    ) -> None:
        listening = (
            self._listen(host, port) if inherited_fd is None else socket.socket(fileno=inherited_fd)
        )

        async def connect(accepted: socket.socket, place: Place) -> None:
            await asyncio.get_running_loop().connect_accepted_socket(
                partial(self._new_connection, place),
                accepted,
                ssl=tls,
                ssl_handshake_timeout=limits.HEAD_SECONDS if tls else None,
            )

        self._acceptor = Acceptor(listening, self._most_connections, connect)

    def stop_accepting(self) -> None:
        if self._acceptor:
            self._acceptor.stop()
        for connection in list(self._connections):
            connection.drain()

    async def wait_until_empty(self, seconds: float) -> bool:
        """Returns whether every connection closed within `seconds`."""
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            # Sleeping first lets a connection that was just accepted show up.
            await asyncio.sleep(_POLL_SECONDS)
            if not self._connections:
                return True
            if asyncio.get_running_loop().time() >= deadline:
                return False

    async def fail_requests(self, code: Code, message: str) -> None:
        for connection in list(self._connections):
            connection.interrupt(lambda: RequestError(code, message))
        await self.wait_until_empty(_FINISH_SECONDS)

    async def close(self) -> None:
        self.stop_accepting()
        if self._acceptor:
            self._acceptor.abort_handshakes()
        for connection in list(self._connections):
            connection.abort()
        await asyncio.sleep(0)  # A request that has only just arrived starts its task now.
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_FINISH_SECONDS)

    def _listen(self, host: str, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
            message = f"cannot open the {self._name} port, {host}:{port}: {reason}"
            raise FatalError(Cause.PORT_TAKEN, message) from None

    def _new_connection(self, place: Place) -> Connection:
        return Connection(
            self._new_protocol,
            self._connections,
            self._error_encoder,
            self._keep_alive_seconds,
            self._reader,
            place,
        )

    def _new_protocol(self, state: dict[str, object]) -> asyncio.Protocol:
        # uvicorn documents no way to serve a connection that it did not accept itself. This is the
        # call that its `Server` makes, and the reason why pyproject.toml pins its minor version.
        return self._config.http_protocol_class(  # type: ignore[call-arg]
            config=self._config, server_state=self._uvicorn_state, app_state=state
        )

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the app, and tells the connection when the response starts and ends."""
        connection, task = Connection.of(scope), asyncio.current_task()
        assert task

        async def send_and_tell(message: Message) -> None:
            connection.response_started()
            await send(message)

        self._tasks.add(task)
        try:
            await self._app(scope, receive, send_and_tell)
        finally:
            self._tasks.discard(task)
            connection.response_ended()
