"""What every request passes on its way in and out: its id, the API key, and errors as JSON."""

import asyncio
import hashlib
import hmac
from collections.abc import Callable

from fastapi import FastAPI
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pd_engine.api.errors import error_response, excerpt, failure_of
from pd_engine.api.http.connection import new_request_id
from pd_engine.protocol.errors import Code, Failure

Guard = Callable[[Scope], None]
"""Raises `RequestError` to refuse a request before it is routed."""


def has_key(scope: Scope, key: str) -> bool:
    scheme, _, offered = Headers(scope=scope).get("authorization", "").partition(" ")
    # Digests, so that not even the key's length shows in the time taken. A key that was stored
    # with its file's last newline could never be sent in a header.
    same = hmac.compare_digest(
        hashlib.sha256(offered.strip().encode("latin-1")).digest(),
        hashlib.sha256(key.strip().encode()).digest(),
    )
    return same and scheme.lower() == "bearer"


class _Edge:
    def __init__(self, app: ASGIApp, stop: asyncio.Event, guard: Guard | None) -> None:
        self._app = app
        self._stop = stop
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["state"]["request_id"] = new_request_id()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._stop.is_set():
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            if self._guard:
                self._guard(scope)
            await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(failure_of(error, request_id))(scope, receive, send_with_headers)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {excerpt(request.scope['path'])}"
    response = error_response(Failure(Code.INVALID_REQUEST, message), error.status_code)
    response.headers.update(error.headers or {})
    return response


def new_app(stop: asyncio.Event, guard: Guard | None = None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(_Edge, stop=stop, guard=guard)
    app.add_exception_handler(HTTPException, _no_route)
    return app
