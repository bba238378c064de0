"""The API port's routes."""

import asyncio
import time
from functools import partial

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.types import Scope

from pd_engine.api import openapi
from pd_engine.api.backend import Backend
from pd_engine.api.dialects import answers
from pd_engine.api.dialects import body as intake
from pd_engine.api.dialects.openai import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeChatBody,
    TokenizeTextBody,
)
from pd_engine.api.errors import excerpt, too_large
from pd_engine.api.handler import Exchange
from pd_engine.api.http import app as edge
from pd_engine.api.http import limits
from pd_engine.api.text.model_info import Model
from pd_engine.protocol.errors import Code, RequestError

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"


def json_response(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")


def api_app(backend: Backend, api_key: str, stop: asyncio.Event) -> FastAPI:
    coordinator = backend.coordinator
    started = int(time.time())

    def require_key(scope: Scope) -> None:
        if scope["path"] == "/health" or edge.has_key(scope, api_key):
            return
        if scope["path"] in (_COMPLETIONS, _CHAT):
            coordinator.answered(scope["state"]["request_id"], Code.INVALID_API_KEY)
        message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
        raise RequestError(Code.INVALID_API_KEY, message)

    app = edge.new_app(stop, require_key if api_key else None)

    async def completions(_: Request) -> Response:
        return Exchange(backend, CompletionBody)

    async def chat_completions(_: Request) -> Response:
        return Exchange(backend, ChatBody)

    # Plain routes, which skip FastAPI's solving of dependencies: under overload that adds up.
    app.add_route(_COMPLETIONS, completions, ["POST"])
    app.add_route(_CHAT, chat_completions, ["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [
            answers.ModelCard(name, started, "pdcluster") for name in coordinator.model_names()
        ]
        return json_response(answers.ModelList(cards))

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name not in coordinator.model_names():
            message = f"the model {excerpt(name)!r} is not served here; see /v1/models"
            raise RequestError(Code.MODEL_NOT_FOUND, message, "model")
        return json_response(answers.ModelCard(name, started, "pdcluster"))

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = await backend.body(request, _parse_tokenize)
        served, model = await backend.model(body.model)
        return await backend.off_loop(_tokenize, body, model, served.context_tokens)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = await backend.body(request, partial(intake.parse, DetokenizeBody))
        _, model = await backend.model(body.model)
        return await backend.off_loop(_detokenize, body, model)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not coordinator.can_serve():
            raise RequestError(Code.NO_CAPACITY, "no request could be served now")
        return json_response(answers.Health("ok"))

    @app.get("/openapi.json")
    async def document() -> Response:
        return json_response(await backend.off_loop(openapi.document))

    return app


def _parse_tokenize(raw: bytes) -> TokenizeTextBody | TokenizeChatBody:
    given = intake.decode(raw)
    if given.get("messages") is None:
        return intake.validate(TokenizeTextBody, given)
    return intake.validate(TokenizeChatBody, given)


def _tokenize(body: TokenizeTextBody | TokenizeChatBody, model: Model, context: int) -> Response:
    if isinstance(body, TokenizeTextBody):
        param, text = "prompt", body.prompt
    else:
        param, text = "messages", model.template_for(body).render(body)
    if len(text) > limits.TOKENIZE_CHARACTERS:
        raise too_large(param, f"at most {limits.TOKENIZE_CHARACTERS} characters can be tokenized")
    tokens = model.vocabulary.encode(text, add_special_tokens=body.add_special_tokens)
    spellings = list(map(model.vocabulary.spelling, tokens)) if body.return_token_strs else None
    return json_response(answers.Tokenized(len(tokens), context, tokens, spellings))


def _detokenize(body: DetokenizeBody, model: Model) -> Response:
    model.check_tokens(body.tokens, "tokens")
    return json_response(answers.Detokenized(model.vocabulary.decode(body.tokens)))
