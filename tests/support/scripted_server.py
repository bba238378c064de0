"""An HTTP server on a thread of its own, whose answers a test writes, for testing our clients."""

import asyncio
import json
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def serving(handler):
    """Yields the server's URL. `handler` is a coroutine function that gets every request."""
    loop = asyncio.new_event_loop()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def event(document) -> bytes:
    return f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def piece(text, finish_reason=None, **fields) -> bytes:
    return event({"choices": [{"text": text, "finish_reason": finish_reason, **fields}]})


DONE = b"data: [DONE]\n\n"
