"""How a failure looks over HTTP: its status, and OpenAI's error object."""

import logging

import msgspec
from starlette.responses import Response

from pd_engine.api.dialects.answers import Error, ErrorAnswer
from pd_engine.protocol.errors import Code, Failure, RequestError

log = logging.getLogger(__name__)

STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.CONTEXT_LENGTH_EXCEEDED: 400,
    Code.INVALID_API_KEY: 401,
    Code.MODEL_NOT_FOUND: 404,
    Code.REQUEST_TOO_LARGE: 413,
    Code.OVERLOADED: 429,
    Code.NO_CAPACITY: 503,
    Code.WORKER_LOST: 503,
    Code.KV_TRANSFER_FAILED: 503,
    Code.KV_TRANSFER_TIMEOUT: 504,
    Code.KV_HANDOFF_MISMATCH: 500,
    Code.INTERNAL_ERROR: 500,
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{param}: {message}" if param else message, param)


def too_large(param: str | None, message: str) -> RequestError:
    return RequestError(Code.REQUEST_TOO_LARGE, f"{param}: {message}" if param else message, param)


def excerpt(text: str, length: int = 80) -> str:
    """As much of a client's text as an error message should repeat."""
    return text if len(text) <= length else text[:length] + "..."


def failure_of(error: Exception, request_id: str) -> Failure:
    """Anything but a `RequestError` is our bug: the log gets the detail, the client does not."""
    if isinstance(error, RequestError):
        return error.failure
    log.error("a request failed unexpectedly", exc_info=error, extra={"request_id": request_id})
    return Failure(Code.INTERNAL_ERROR, f"internal error; the log has it under {request_id}")


def error_body(failure: Failure) -> bytes:
    status = STATUS[failure.code]
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    error = Error(failure.message, kind, failure.param, failure.code)
    return msgspec.json.encode(ErrorAnswer(error))


def error_response(failure: Failure, status: int | None = None) -> Response:
    status = status or STATUS[failure.code]
    return Response(error_body(failure), status, _HEADERS.get(status), "application/json")
