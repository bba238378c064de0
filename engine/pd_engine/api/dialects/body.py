"""From a request's bytes to a validated body. Each check is cheaper than the work it guards."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from pydantic import ValidationError
from starlette.requests import Request

from pd_engine.api.dialects.openai import Body
from pd_engine.api.errors import excerpt, invalid, too_large
from pd_engine.api.http import limits
from pd_engine.protocol.errors import Code, RequestError

B = TypeVar("B", bound=Body)

_ALWAYS_READ_BYTES = 64 * limits.KIB
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_CHANGE = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


class Uploads:
    """Reads bodies, and bounds the memory that those not yet parsed take together."""

    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        _check_size(int(request.headers.get("content-length", 0)))
        if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
            raise invalid(None, f"Content-Encoding {excerpt(encoding)!r} is not supported")
        parts: list[bytes] = []
        try:
            await self._gather(request, parts)
            parts = [b"".join(parts)]
            yield parts[0]
        finally:
            self._held -= sum(map(len, parts))

    async def _gather(self, request: Request, parts: list[bytes]) -> None:
        size = 0
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for part in request.stream():
                    parts.append(part)
                    size += len(part)
                    self._held += len(part)
                    _check_size(size)
                    if size > _ALWAYS_READ_BYTES and self._held > limits.ARRIVING_BYTES:
                        raise RequestError(Code.OVERLOADED, "too many large bodies are arriving")
        except TimeoutError:
            raise invalid(None, f"the body did not arrive within {limits.BODY_SECONDS} s") from None


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise too_large(None, f"the body is larger than {limits.BODY_BYTES} bytes")


def decode(raw: bytes) -> dict[str, Any]:
    """The body is JSON whatever its Content-Type says, as `curl -d` sends it."""
    check_structure(raw)
    try:
        given = msgspec.json.decode(raw.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise invalid(None, "the body should be a JSON object")
    return given


def check_structure(raw: bytes) -> None:
    """Measures JSON without parsing it: parsed, a body can take fifty times its size."""
    marks = raw.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    crowded = f"the body has more than {limits.JSON_NODES} strings, arrays and objects"
    strings = marks.count(b'"') // 2
    if strings > limits.JSON_NODES:
        raise too_large(None, crowded)
    outside_strings = b"".join(marks.split(b'"')[::2])
    if outside_strings.count(b",") >= limits.JSON_VALUES:
        raise too_large(None, f"the body has more than {limits.JSON_VALUES} values")
    brackets = outside_strings.replace(b",", b"")
    if strings + len(brackets) // 2 > limits.JSON_NODES:
        raise too_large(None, crowded)
    if max(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets)), default=0) > limits.NESTING:
        raise invalid(None, f"the body is nested more than {limits.NESTING} levels deep")


def validate(kind: type[B], given: dict[str, Any]) -> B:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_context=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{excerpt(step)}" for step in fault["loc"])
    param = "".join(steps).removeprefix(".").removesuffix(".[key]")
    if fault["type"] == "missing":
        raise invalid(param, "is required")
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if fault["type"] == "model_type":
        message = "should be an object"
    if isinstance(fault["input"], str | int | float):
        message += f" (got {excerpt(msgspec.json.encode(fault['input']).decode())})"
    raise invalid(param, message[0].lower() + message[1:])


def parse(kind: type[B], raw: bytes) -> B:
    return validate(kind, decode(raw))
