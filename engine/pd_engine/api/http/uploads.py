"""Reads request bodies within limits on their size and on the time that they take."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, RequestError

_ALWAYS_READ_BYTES = 64 * limits.KIB
"""A body of this size is read even while large ones have used up `ARRIVING_BYTES`."""


class Uploads:
    """Bounds the memory that all bodies together take until they are parsed."""

    def __init__(self) -> None:
        self._held_bytes = 0

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytes]:
        _check_size(int(http.headers.get("content-length", 0)))
        if (encoding := http.headers.get("content-encoding", "identity")) != "identity":
            raise invalid(None, f"Content-Encoding {excerpt(encoding)!r} is not supported")
        parts: list[bytes] = []
        try:
            await self._gather(http, parts)
            parts = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held_bytes -= sum(map(len, parts))

    async def _gather(self, http: Request, parts: list[bytes]) -> None:
        size = 0
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for part in http.stream():
                    parts.append(part)
                    size += len(part)
                    self._held_bytes += len(part)
                    _check_size(size)
                    if size > _ALWAYS_READ_BYTES and self._held_bytes > limits.ARRIVING_BYTES:
                        raise RequestError(Code.OVERLOADED, "too many large bodies are arriving")
        except TimeoutError:
            raise invalid(None, f"the body did not arrive within {limits.BODY_SECONDS} s") from None


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise too_large(None, f"the body is larger than {limits.BODY_BYTES} bytes")
