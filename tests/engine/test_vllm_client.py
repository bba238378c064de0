"""The adapter's HTTP client, against a server on loopback."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import RawTestServer

from pd_engine.protocol.errors import Code
from pd_engine.vllm.client import Client
from pd_engine.vllm.jobs import Post


def test_an_event_that_is_too_long_fails_only_its_request():
    async def answer(request):
        event = b'data: {"choices": [' + b" " * 2**23 + b"]}\n\n"
        return web.Response(body=event, content_type="text/event-stream")

    async def run():
        async with RawTestServer(answer) as server:
            client = Client(server.port)
            async with client._session:
                return await client.generate(Post(1, {}), print)

    _, failure = asyncio.run(run())
    assert failure.code is Code.INTERNAL_ERROR and "cannot be read" in failure.message
