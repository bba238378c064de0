"""Opens the API port and the admin port, and drains them without failing a request."""

import asyncio
import logging
import os
from collections.abc import Callable

from pd_engine.api.admin import admin_app
from pd_engine.api.backend import Backend
from pd_engine.api.dialects import error_encoder
from pd_engine.api.http.acceptor import connection_limits
from pd_engine.api.http.cors import allow_origins
from pd_engine.api.http.keys import Keys
from pd_engine.api.http.port import Port
from pd_engine.api.http.tls import Certificate
from pd_engine.api.interface import CoordinatorInterface
from pd_engine.api.routes import api_app
from pd_engine.api.text.template import ChatSettings
from pd_engine.lifetime import spawn
from pd_engine.protocol.errors import Code
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)


async def serve(
    coordinator: CoordinatorInterface,
    settings: CoordinatorSettings,
    stop: asyncio.Event,
    is_last: Callable[[], bool] = lambda: False,
) -> None:
    """Serves until `stop` is set, and returns once the requests in flight have ended."""
    # Requests are already tokenized side by side, so a thread for every core would only idle.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    tls, following = None, None
    if settings.tls_cert_file:
        certificate = Certificate(settings.tls_cert_file, settings.tls_key_file)
        tls, following = certificate.context, asyncio.create_task(certificate.follow())
    chat = ChatSettings(settings.chat_template, settings.tool_format, settings.reasoning_format)
    chat.check()
    backend = Backend(coordinator, chat)
    keys = Keys(settings.api_key, settings.tenants_file, coordinator.tenants_changed)
    following_keys = spawn(keys.follow())
    app = allow_origins(api_app(backend, keys, stop), settings.allowed_origins)
    keep_alive = settings.keep_alive_seconds
    for_api, for_admin = connection_limits()
    api = Port("API", app, error_encoder, keep_alive, for_api)
    admin = Port("admin", admin_app(coordinator, stop), error_encoder, keep_alive, for_admin)
    try:
        await api.open(settings.listen_host, settings.port, settings.port_fd, tls)
        await admin.open(settings.listen_host, settings.admin_port, settings.admin_port_fd)
        await stop.wait()
        await asyncio.sleep(settings.linger_seconds)
        api.stop_accepting()
        if settings.admin_port_fd is not None and not is_last():
            # The next coordinator has inherited the same socket, and should answer on it alone.
            admin.stop_accepting()
        if not await api.wait_until_empty(settings.drain_seconds):
            log.warning("draining took over %g s; failing what is left", settings.drain_seconds)
            await api.fail_requests(Code.NO_CAPACITY, "the server is shutting down")
    finally:
        following_keys.cancel()
        if following:
            following.cancel()
        await api.close()
        await admin.close()
        backend.close()
