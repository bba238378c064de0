"""Responses that are sent in one piece."""

import secrets
from typing import Literal

import msgspec
from starlette.responses import Response

from pd_engine.api.errors import STATUS, ErrorEncoder
from pd_engine.protocol.errors import Failure

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class Health(msgspec.Struct):
    status: Literal["ok"]


def new_request_id() -> str:
    return secrets.token_hex(12)


def json_response(answer: object) -> Response:
    return Response(msgspec.json.encode(answer), media_type="application/json")


def metrics_response(exposition: bytes) -> Response:
    return Response(exposition, media_type="text/plain; version=0.0.4; charset=utf-8")


def error_response(failure: Failure, encode: ErrorEncoder, status: int | None = None) -> Response:
    status = status or STATUS[failure.code]
    return Response(encode(failure), status, _ERROR_HEADERS.get(status), "application/json")
