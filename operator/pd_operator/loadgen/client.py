"""Sends one streamed request and records when each part of its answer came, and how it ended.

The client often shares its cores with the server, so it does little for each event: one clock
reading for each read from the socket, and one JSON parse.
"""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from pd_operator.loadgen.errors import BadRequestError, RunError
from pd_operator.loadgen.workload import Body

OK = "ok"
HANG = "hang"
"""The server sent nothing for longer than `patience_seconds`."""
DISCONNECTED = "disconnected"
"""The connection failed, or closed before the answer had an ending."""
SECOND_ENDING = "second_ending"
"""Tokens, a finish reason or an error came after the answer had ended."""
MALFORMED = "malformed"


@dataclass(slots=True)
class Answer:
    """What came back for one request. Its times are those of `time.monotonic`."""

    body: Body
    sent_at: float
    ended_at: float = 0
    code: str = ""
    """`OK`, one of the other endings above, or the server's own error code."""
    message: str = ""
    request_id: str = ""
    arrivals: list[float] = field(default_factory=list)
    """When each event that carried text or tokens came. One event may carry several tokens."""
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    """The token ids, which the server sends only if the request set `return_token_ids`."""
    usage: Mapping[str, Any] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return self.code == OK

    @property
    def output_tokens(self) -> int:
        return int(self.usage.get("completion_tokens") or len(self.tokens) or len(self.arrivals))

    @property
    def first_token_seconds(self) -> float:
        return (self.arrivals[0] if self.arrivals else self.ended_at) - self.sent_at

    @property
    def token_seconds(self) -> float:
        """The mean time for each token after the first."""
        later = self.output_tokens - 1
        return (self.arrivals[-1] - self.arrivals[0]) / later if later > 0 and self.arrivals else 0

    @property
    def longest_gap_seconds(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals)), default=0)

    def _end(self, code: str, message: str = "") -> None:
        self.code, self.message = (SECOND_ENDING, message) if self.code else (code, message)

    def _take(self, event: Mapping[str, Any], now: float) -> None:
        for choice in event.get("choices") or ():
            text = choice.get("text") or (choice.get("delta") or {}).get("content") or ""
            tokens = choice.get("token_ids") or ()
            if text or tokens:
                self.arrivals.append(now)
                self.text += text
                self.tokens += tokens
                if self.code:
                    self._end(SECOND_ENDING)
            if choice.get("finish_reason"):
                self._end(OK)
        if event.get("error"):
            self._end(*_error(event, "error"))
        self.usage = event.get("usage") or self.usage


class Client:
    """Use it as an async context manager. `url` may end in `/v1` or not."""

    def __init__(self, url: str, *, api_key: str = "", patience_seconds: float = 300) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.model = ""
        # No certificate names the loopback address of a tunnel, whose far end Kubernetes vouches for.
        verify = urlsplit(url).hostname not in ("127.0.0.1", "::1")
        self._session = aiohttp.ClientSession(
            # Servers close an idle connection after a few seconds. Dropping it sooner keeps a
            # request from being sent on one just as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1, ssl=verify),
            timeout=aiohttp.ClientTimeout(connect=patience_seconds, sock_read=patience_seconds),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def choose_model(self, name: str | None = None) -> None:
        """Without a name, requests go to the first model that the server lists."""
        if not name:
            match await self.call("/v1/models"):
                case {"data": [{"id": str(name)}, *_]}:
                    pass
                case _:
                    raise RunError(f"{self.url} lists no model; is a worker ready?")
        self.model = name

    async def call(self, path: str, body: Body | None = None) -> Any:
        """Sends a POST if there is a body and a GET otherwise, and returns the answer's JSON."""
        url = self.url + path
        try:
            async with self._session.request("POST" if body else "GET", url, json=body) as reply:
                if reply.status != 200:
                    _, message = await _error_of_reply(reply)
                    if reply.status == 401:
                        message = "give a valid key with --api-key or in PDCLUSTER_API_KEY"
                    kind = BadRequestError if reply.status == 400 else RunError
                    raise kind(f"{url} answered {reply.status}: {message}")
                return await reply.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RunError(f"no answer from {url}: {error}") from None
        except ValueError:
            raise RunError(f"{url} did not answer in JSON") from None

    async def stream(self, body: Body) -> Answer:
        """Sends a streamed request. It never raises, since any failure becomes the answer's code."""
        url = self.url + ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        extras = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        answer = Answer(body, sent_at=time.monotonic())
        try:
            async with self._session.post(url, json={**extras, **body}) as reply:
                answer.request_id = reply.headers.get("x-request-id", "")
                if reply.status == 200:
                    await _read_events(reply.content, answer)
                else:
                    answer._end(*await _error_of_reply(reply))
        except TimeoutError:
            answer.code, answer.message = HANG, "the server went silent"
        except aiohttp.ClientError as error:
            answer.code, answer.message = answer.code or DISCONNECTED, answer.message or str(error)
        except (ValueError, TypeError, AttributeError) as error:
            answer.code, answer.message = MALFORMED, f"an event is not OpenAI's: {error}"
        if not answer.code:
            answer._end(DISCONNECTED, "the stream closed with no finish reason and no error")
        answer.ended_at = time.monotonic()
        return answer


async def _read_events(content: aiohttp.StreamReader, answer: Answer) -> None:
    rest = b""
    while data := await content.readany():
        now = time.monotonic()
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                answer._take(json.loads(payload.decode()), now)


async def _error_of_reply(reply: aiohttp.ClientResponse) -> tuple[str, str]:
    fallback = f"http_{reply.status}"
    try:
        return _error(await reply.json(content_type=None), fallback)
    except (ValueError, TypeError, KeyError):
        return fallback, reply.reason or ""


def _error(document: Mapping[str, Any], fallback: str) -> tuple[str, str]:
    error = document["error"]
    if not isinstance(error, dict):
        return fallback, str(error)
    code = error.get("code")
    return code if isinstance(code, str) and code else fallback, str(error.get("message", ""))
