"""Reads many streams of any generation route, and does little enough that the server is the limit."""

import asyncio
import re
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp

from benchmarks.server import BenchmarkError

_USER = [{"role": "user", "content": "Tell me a long story."}]
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
_GENERATED = re.compile(rb'"(?:completion|output)_tokens":(\d+)')


@dataclass(frozen=True)
class Route:
    title: str
    path: str
    body: dict[str, Any]
    length_field: str
    token_mark: bytes
    """It stands once in each event that carries a token's text."""


class Stream(NamedTuple):
    second_token_at: float
    ended_at: float


_CHAT = {"messages": _USER, "stream_options": {"include_usage": True}}
# Agents always send tools, so every token also passes through the parser of calls.
ROUTES = [
    Route("Chat", "/v1/chat/completions", _CHAT, "max_tokens", b'"content":'),
    Route(
        "Chat with tools",
        "/v1/chat/completions",
        _CHAT | {"tools": [{"function": {"name": "weather", "parameters": _CITY}}]},
        "max_tokens",
        b'"content":',
    ),
    Route(
        "Responses with tools",
        "/v1/responses",
        {"input": _USER, "tools": [{"name": "weather", "parameters": _CITY}]},
        "max_output_tokens",
        b"event: response.output_text.delta",
    ),
    Route(
        "Messages with tools",
        "/v1/messages",
        {"messages": _USER, "tools": [{"name": "weather", "input_schema": _CITY}]},
        "max_tokens",
        b'"text_delta"',
    ),
]


async def read_streams(url: str, route: Route, streams: int, tokens_each: int) -> list[Stream]:
    """Fails unless every stream has all its tokens, because skipped work would look like speed."""
    body = route.body | {"stream": True, route.length_field: tokens_each}

    async def read(session: aiohttp.ClientSession) -> Stream:
        parts: list[bytes] = []
        seen, second_token_at = 0, 0.0
        async with session.post(url + route.path, json=body) as reply:
            while part := await reply.content.readany():
                parts.append(part)
                if seen < 2:
                    seen, second_token_at = seen + part.count(route.token_mark), time.monotonic()
        ended_at, received = time.monotonic(), b"".join(parts)
        counts = _GENERATED.findall(received)
        # A token that could begin a call is held back, and shares its event with the next one.
        if (
            counts[-1:] != [b"%d" % tokens_each]
            or received.count(route.token_mark) < tokens_each / 2
        ):
            raise BenchmarkError(
                f"{route.path} did not send {tokens_each} tokens: {received[-300:]!r}"
            )
        return Stream(second_token_at, ended_at)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*(read(session) for _ in range(streams)))
