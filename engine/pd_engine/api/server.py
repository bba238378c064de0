"""Opens the two HTTP ports, and drains them without failing a request."""

import asyncio
import logging
import os
import socket
from typing import cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.server import ServerState

from pd_engine.api.admin import admin_app
from pd_engine.api.backend import Backend
from pd_engine.api.http import limits
from pd_engine.api.http.connection import Connection
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.api.routes import api_app
from pd_engine.protocol.errors import Cause, Code, FatalError, RequestError
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)

_BACKLOG = 4096
_LAST_WORDS_SECONDS = 1
_POLL_SECONDS = 0.02


async def serve(
    coordinator: CoordinatorInterface, settings: CoordinatorSettings, stop: asyncio.Event
) -> None:
    """Serves until `stop` is set, and returns once the requests in flight have ended."""
    # Requests are already tokenized side by side, so a thread for every core would only idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    backend = Backend(coordinator)
    api = _Port(api_app(backend, settings.api_key, stop))
    admin = _Port(admin_app(coordinator, stop))
    try:
        await api.open("API", settings.listen_host, settings.port, settings.port_fd)
        await admin.open("admin", settings.listen_host, settings.admin_port, settings.admin_port_fd)
        await stop.wait()
        await asyncio.sleep(settings.linger_seconds)
        api.stop_accepting()
        if settings.admin_port_fd is not None:
            admin.stop_accepting()  # A successor shares the socket, and speaks for the fleet now.
        if not await api.emptied(settings.drain_seconds):
            log.warning("draining took over %g s; failing what is left", settings.drain_seconds)
            for connection in api.connections:
                connection.interrupt(RequestError(Code.NO_CAPACITY, "the server is shutting down"))
            await api.emptied(_LAST_WORDS_SECONDS)
    finally:
        await api.close()
        await admin.close()
        backend.close()


class _Port:
    """uvicorn's protocol without its `Server`, which would take the signals and cut idle clients."""

    def __init__(self, app: ASGIApp) -> None:
        self._config = uvicorn.Config(
            app,
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        self._config.load()
        self._state = ServerState()
        self._listener: asyncio.Server | None = None

    @property
    def connections(self) -> list[Connection]:
        return cast(list[Connection], list(self._state.connections))

    async def open(self, name: str, host: str, port: int, inherited: int | None) -> None:
        listening = (
            _listen(name, host, port) if inherited is None else socket.socket(fileno=inherited)
        )
        self._listener = await asyncio.get_running_loop().create_server(
            lambda: Connection(self._config, self._state, {}), sock=listening, backlog=_BACKLOG
        )

    def stop_accepting(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        for connection in self.connections:
            connection.part()

    async def emptied(self, seconds: float) -> bool:
        """Whether every connection has closed within `seconds`."""
        deadline = asyncio.get_running_loop().time() + seconds
        while True:
            # Sleeping first lets a connection that was just accepted show up.
            await asyncio.sleep(_POLL_SECONDS)
            if not self._state.connections:
                return True
            if asyncio.get_running_loop().time() >= deadline:
                return False

    async def close(self) -> None:
        self.stop_accepting()
        for connection in self.connections:
            connection.transport.abort()
        if self._state.tasks:
            await asyncio.wait(self._state.tasks, timeout=_LAST_WORDS_SECONDS)


def _listen(name: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        message = f"cannot open the {name} port, {host}:{port}: {reason}"
        raise FatalError(Cause.PORT_TAKEN, message) from None
