"""An app with no routes yet, which gives every request an id and answers every error in JSON."""

import asyncio
from collections.abc import Callable

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pd_engine.api.errors import ErrorEncoders, excerpt, failure_of
from pd_engine.api.http.connection import Connection
from pd_engine.api.http.intake import Intake
from pd_engine.api.http.responses import error_response, new_request_id
from pd_engine.protocol.errors import Code, Failure, RequestError
from pd_engine.protocol.tenant import ANYONE, Tenant

Identify = Callable[[Scope], Tenant]
"""Sees each request before it is routed, and refuses it by raising `RequestError`."""
Refused = Callable[[Scope, Tenant | None, Code], None]
"""Is told of a request that was refused before it was routed."""


def new_app(
    stop: asyncio.Event,
    error_encoder: ErrorEncoders,
    identify: Identify = lambda _: ANYONE,
    refused: Refused = lambda *_: None,
) -> FastAPI:
    async def no_route(http: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        message = f"{error.detail}: {http.method} {excerpt(http.scope['path'])}"
        failure = Failure(Code.INVALID_REQUEST, message)
        response = error_response(failure, error_encoder(http.scope["path"]), error.status_code)
        response.headers.update(error.headers or {})
        return response

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(
        _Middleware, stop=stop, error_encoder=error_encoder, identify=identify, refused=refused
    )
    app.add_exception_handler(HTTPException, no_route)
    return app


class _Middleware:
    def __init__(
        self,
        app: ASGIApp,
        stop: asyncio.Event,
        error_encoder: ErrorEncoders,
        identify: Identify,
        refused: Refused,
    ) -> None:
        self._app = app
        self._stop = stop
        self._error_encoder = error_encoder
        self._identify = identify
        self._refused = refused
        self._intake = Intake()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["state"]["request_id"] = new_request_id()
        # Anthropic's clients read the second name, and OpenAI's the first.
        ids = (b"x-request-id", request_id.encode()), (b"request-id", request_id.encode())

        is_crowded = Connection.of(scope).place.is_crowded

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *ids]
                if is_crowded or self._stop.is_set():
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        tenant, is_routed = None, False
        try:
            tenant = self._identify(scope)
            if is_crowded and self._intake.open.has_its_share(tenant):
                raise RequestError(Code.OVERLOADED, "too many requests are open; try again later")
            with self._intake.ticket(tenant):
                is_routed = True
                await self._app(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = failure_of(error, request_id)
            if not is_routed:
                self._refused(scope, tenant, failure.code)
            response = error_response(failure, self._error_encoder(scope["path"]))
            await response(scope, receive, send_with_headers)
