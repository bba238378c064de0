"""The API port's OpenAPI document.

FastAPI cannot derive it, because we read and validate bodies ourselves, and answers are msgspec's
types. It is built from those same types.
"""

from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
from pydantic.json_schema import models_json_schema

from pd_engine.api.dialects import DIALECTS, ERROR_TYPE, messages, models, tokenize
from pd_engine.api.dialects.body import Body
from pd_engine.api.dialects.messages_body import CountTokensBody
from pd_engine.api.errors import STATUS
from pd_engine.api.http.responses import Health

_REFERENCE = "#/components/schemas/"


class _RouteTypes(NamedTuple):
    answer: type
    bodies: tuple[type[Body], ...] = ()
    """A route with a body takes POST, and one without takes GET."""
    error: type = ERROR_TYPE


_ROUTES = {
    "/v1/models": _RouteTypes(models.ModelList),
    "/v1/models/{name}": _RouteTypes(models.ModelCard),
    "/health": _RouteTypes(Health),
    **{
        path: _RouteTypes(dialect.answer_type, (dialect.body_type,), dialect.error_type)
        for path, dialect in DIALECTS.items()
    },
    "/tokenize": _RouteTypes(
        tokenize.Tokenized, (tokenize.TokenizeTextBody, tokenize.TokenizeChatBody)
    ),
    "/detokenize": _RouteTypes(tokenize.Detokenized, (tokenize.DetokenizeBody,)),
    "/tokenizer_info": _RouteTypes(tokenize.TokenizerInfo),
    "/v1/messages/count_tokens": _RouteTypes(
        messages.TokenCount, (CountTokensBody,), messages.MessageErrorAnswer
    ),
}


def _json(*kinds: type) -> dict[str, Any]:
    options = [{"$ref": _REFERENCE + kind.__name__} for kind in kinds]
    return {"application/json": {"schema": options[0] if len(kinds) == 1 else {"anyOf": options}}}


def _path_item(path: str, route: _RouteTypes) -> dict[str, Any]:
    content = _json(route.answer)
    if path in DIALECTS:
        content["text/event-stream"] = {}
    responses = {"200": {"description": "The answer", "content": content}}
    for status in sorted(set(STATUS.values())):
        codes = ", ".join(code for code in STATUS if STATUS[code] == status)
        responses[str(status)] = {"description": codes, "content": _json(route.error)}
    if not route.bodies:
        return {"get": {"responses": responses}}
    body = {"required": True, "content": _json(*route.bodies)}
    return {"post": {"requestBody": body, "responses": responses}}


@cache
def document() -> dict[str, Any]:
    paths = {path: _path_item(path, route) for path, route in _ROUTES.items()}
    paths["/v1/models/{name}"]["parameters"] = [
        {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    _, of_bodies = models_json_schema(
        [(body, "validation") for route in _ROUTES.values() for body in route.bodies],
        ref_template=_REFERENCE + "{model}",
    )
    _, of_answers = msgspec.json.schema_components(
        [kind for route in _ROUTES.values() for kind in (route.error, route.answer)],
        ref_template=_REFERENCE + "{name}",
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "pdcluster", "version": version("pdcluster")},
        "paths": paths,
        "security": [{}, {"apiKey": []}],
        "components": {
            "schemas": of_bodies["$defs"] | of_answers,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }
