"""The API port's OpenAPI document.

FastAPI cannot derive it, because bodies are read under limits before pydantic sees them, and
answers are msgspec's. It is built from those same types.
"""

from functools import cache
from importlib.metadata import version
from typing import Any

import msgspec
from pydantic.json_schema import models_json_schema

from pd_engine.api.dialects import answers
from pd_engine.api.dialects import openai as bodies
from pd_engine.api.errors import STATUS

_REFERENCE = "#/components/schemas/"
_POSTS: dict[str, tuple[list[type[bodies.Body]], type]] = {
    "/v1/completions": ([bodies.CompletionBody], answers.Completion),
    "/v1/chat/completions": ([bodies.ChatBody], answers.ChatCompletion),
    "/tokenize": ([bodies.TokenizeTextBody, bodies.TokenizeChatBody], answers.Tokenized),
    "/detokenize": ([bodies.DetokenizeBody], answers.Detokenized),
}
_GETS = {
    "/v1/models": answers.ModelList,
    "/v1/models/{name}": answers.ModelCard,
    "/health": answers.Health,
}


def _json(*kinds: type) -> dict[str, Any]:
    options = [{"$ref": _REFERENCE + kind.__name__} for kind in kinds]
    return {"application/json": {"schema": options[0] if len(kinds) == 1 else {"anyOf": options}}}


def _responses(answer: type) -> dict[str, Any]:
    responses = {"200": {"description": "The answer", "content": _json(answer)}}
    for status in sorted(set(STATUS.values())):
        codes = ", ".join(code for code in STATUS if STATUS[code] == status)
        responses[str(status)] = {"description": codes, "content": _json(answers.ErrorAnswer)}
    return responses


@cache
def document() -> dict[str, Any]:
    paths: dict[str, Any] = {
        path: {"get": {"responses": _responses(answer)}} for path, answer in _GETS.items()
    }
    paths["/v1/models/{name}"]["parameters"] = [
        {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    ]
    for path, (kinds, answer) in _POSTS.items():
        responses = _responses(answer)
        if issubclass(kinds[0], bodies.Generation):
            responses["200"]["content"]["text/event-stream"] = {}
        body = {"required": True, "content": _json(*kinds)}
        paths[path] = {"post": {"requestBody": body, "responses": responses}}

    _, of_bodies = models_json_schema(
        [(kind, "validation") for kinds, _ in _POSTS.values() for kind in kinds],
        ref_template=_REFERENCE + "{model}",
    )
    _, of_answers = msgspec.json.schema_components(
        [answers.ErrorAnswer, *_GETS.values(), *(answer for _, answer in _POSTS.values())],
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
