"""The pod's ready port. It also holds vLLM's container open while the worker drains."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from aiohttp import web

from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import WorkerSettings


@contextlib.asynccontextmanager
async def ready_port(settings: WorkerSettings) -> AsyncIterator[None]:
    """`/drained` answers only as the block ends. It is the `preStop` hook of vLLM's container."""
    ended = asyncio.Event()

    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path == "/drained":
            await ended.wait()
        return web.Response()

    runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=0.5)
    await runner.setup()
    try:
        if settings.ready_port is not None:
            await web.TCPSite(runner, settings.host, settings.ready_port).start()
    except OSError as error:
        message = f"cannot listen on {settings.host}:{settings.ready_port}: {error.strerror}"
        raise FatalError(Cause.PORT_TAKEN, message) from None
    try:
        yield
    finally:
        ended.set()
        await runner.cleanup()
