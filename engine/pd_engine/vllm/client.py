"""HTTP to vLLM, on loopback."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.sampling import Sample
from pd_engine.vllm import wire
from pd_engine.vllm.jobs import Notify, Post

UNREACHABLE = aiohttp.ClientError, TimeoutError
_MAX_MESSAGE_CHARACTERS = 500
_HEADERS = {"Content-Type": "application/json"}


class Client:
    """It sets no timeouts, since the core and the watch on vLLM's processes bound every wait."""

    def __init__(self, port: int) -> None:
        self._session = aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            # vLLM closes a connection that has been idle for 5 s, so none may be reused that late.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1),
            timeout=aiohttp.ClientTimeout(),
            read_bufsize=2**20,  # A line holds every token that a slow reader has fallen behind by.
        )

    async def is_healthy(self) -> bool:
        try:
            async with self._session.get("/health") as reply:
                return reply.status == 200
        except UNREACHABLE:
            return False

    async def json(self, path: str) -> Any:
        async with self._session.get(path, raise_for_status=True) as reply:
            return await reply.json()

    async def metrics(self) -> wire.Metrics:
        async with self._session.get("/metrics", raise_for_status=True) as reply:
            return wire.Metrics(await reply.text())

    async def notify(self, call: Notify) -> None:
        with contextlib.suppress(*UNREACHABLE):
            async with self._post(call.path, call.body) as reply:
                await reply.read()

    async def generate(
        self, call: Post, produced: Callable[[list[Sample]], None]
    ) -> tuple[bytes | None, Failure | None]:
        """Returns an export's ticket, or why the answer failed. Cancelling it hangs up."""
        try:
            async with self._post(wire.GENERATE, call.body) as reply:
                if reply.content_type != "text/event-stream":
                    answer = wire.decode_answer(await reply.read())
                    error = answer.error or (None if reply.ok else wire.Error(code=reply.status))
                    return answer.ticket, await self._failure(error) if error else None
                async for line in reply.content:
                    if not line.startswith(b"data: {"):
                        continue
                    answer = wire.decode_answer(line[6:])
                    if answer.error:
                        return None, await self._failure(answer.error)
                    if samples := answer.samples(call.top_logprobs):
                        produced(samples)
                return None, None
        except UNREACHABLE as error:
            return None, Failure(Code.WORKER_LOST, f"vLLM hung up: {type(error).__name__}")
        except (msgspec.DecodeError, ValueError, HttpProcessingError) as error:
            return None, await self._failure(wire.Error(f"its answer cannot be read: {error}"))

    def _post(self, path: str, body: wire.Body) -> Any:
        return self._session.post(path, data=msgspec.json.encode(body), headers=_HEADERS)

    async def _failure(self, error: wire.Error) -> Failure:
        message = f"vLLM answered {error.code}: {error.message}"[:_MAX_MESSAGE_CHARACTERS]
        if error.code == 400:
            return Failure(Code.INVALID_REQUEST, message, error.param)
        healthy = await asyncio.shield(self.is_healthy())
        return Failure(Code.INTERNAL_ERROR if healthy else Code.WORKER_LOST, message)
