"""The API port's routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.types import Scope

from pd_engine.api import openapi
from pd_engine.api.backend import Backend
from pd_engine.api.dialects import DIALECTS, error_encoder, messages, models, tokenize
from pd_engine.api.dialects.body import parse
from pd_engine.api.dialects.interface import Dialect
from pd_engine.api.dialects.messages_body import CountTokensBody
from pd_engine.api.errors import excerpt
from pd_engine.api.handler import GenerationHandler
from pd_engine.api.http.app import new_app
from pd_engine.api.http.keys import WRONG_KEY, Keys
from pd_engine.api.http.responses import Health, json_response, metrics_response
from pd_engine.api.origin import origin_of
from pd_engine.protocol.errors import Code, RequestError
from pd_engine.protocol.tenant import ANYONE, Tenant

_KEYLESS = ("/health", "/metrics")
"""Load balancers and gateways read these, and have no key."""


def api_app(backend: Backend, keys: Keys, stop: asyncio.Event) -> FastAPI:
    coordinator = backend.coordinator
    started = int(time.time())

    def identify(scope: Scope) -> Tenant:
        if tenant := ANYONE if scope["path"] in _KEYLESS else keys.tenant_of(scope):
            return tenant
        raise RequestError(Code.INVALID_API_KEY, WRONG_KEY)

    def refused(scope: Scope, tenant: Tenant | None, code: Code) -> None:
        if scope["path"] in DIALECTS:
            request_id = scope["state"]["request_id"]
            coordinator.arrived(request_id, origin_of(scope, tenant.name if tenant else None))
            coordinator.answered(request_id, code)

    app = new_app(stop, error_encoder, identify, refused)

    # Plain routes skip FastAPI's dependency injection, whose cost adds up under overload.
    for path, dialect in DIALECTS.items():
        app.add_route(path, _generation_endpoint(backend, dialect), ["POST"])

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response(models.model_list(coordinator.model_names(), started))

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name not in coordinator.model_names():
            message = f"the model {excerpt(name)!r} is not served here; see /v1/models"
            raise RequestError(Code.MODEL_NOT_FOUND, message, "model")
        return json_response(models.model_card(name, started))

    @app.post("/tokenize")
    async def to_tokens(http: Request) -> Response:
        body = await backend.read_body(http, tokenize.parse_tokenize)
        served, model = await backend.model(body.model)
        return await backend.in_thread(
            lambda: json_response(tokenize.tokenize(body, model, served.context_tokens))
        )

    @app.post("/detokenize")
    async def to_text(http: Request) -> Response:
        body = await backend.read_body(http, partial(parse, tokenize.DetokenizeBody))
        _, model = await backend.model(body.model)
        return await backend.in_thread(lambda: json_response(tokenize.detokenize(body, model)))

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        served, model = await backend.model(None)
        return json_response(tokenize.tokenizer_info(model, served.context_tokens))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(http: Request) -> Response:
        body = await backend.read_body(http, partial(parse, CountTokensBody))
        _, model = await backend.model(body.model)
        return json_response(await backend.in_thread(messages.count_tokens, body, model))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not coordinator.can_serve():
            raise RequestError(Code.NO_CAPACITY, "no request could be served now")
        await backend.require_usable_model()
        return json_response(Health("ok"))

    @app.get("/metrics")
    async def gauges() -> Response:
        return metrics_response(coordinator.gateway_metrics())

    @app.get("/openapi.json")
    async def document() -> Response:
        return json_response(await backend.in_thread(openapi.document))

    return app


def _generation_endpoint(
    backend: Backend, dialect: Dialect[Any]
) -> Callable[[Request], Awaitable[Response]]:
    async def generate(_: Request) -> Response:
        return GenerationHandler(backend, dialect)

    return generate
