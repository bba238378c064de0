"""The HTTP status of each error code, and ways to word an error. Its JSON is a dialect's business."""

import logging
from collections.abc import Callable, Mapping

from pd_engine.protocol.errors import Code, Failure, RequestError

log = logging.getLogger(__name__)

ErrorEncoder = Callable[[Failure], bytes]
ErrorEncoders = Callable[[str], ErrorEncoder]
"""Gives the encoder for a request's path, since each API has its own shape of error."""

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


def invalid(param: str | None, message: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{param}: {message}" if param else message, param)


def too_large(param: str | None, message: str) -> RequestError:
    return RequestError(Code.REQUEST_TOO_LARGE, f"{param}: {message}" if param else message, param)


def renamed(failure: Failure, params: Mapping[str, str]) -> Failure:
    """For a dialect that has other names than chat's for the parameters that errors point to."""
    if failure.param is None or failure.param not in params:
        return failure
    param, message = params[failure.param], failure.message
    if message.startswith(f"{failure.param}: "):
        message = param + message.removeprefix(failure.param)
    return Failure(failure.code, message, param)


def excerpt(text: str, length: int = 80) -> str:
    """Shortens a client's text to as much as an error message should repeat."""
    return text if len(text) <= length else text[:length] + "..."


def failure_of(error: Exception, request_id: str) -> Failure:
    """Any error but a `RequestError` is our bug, so its details go to the log and not the client."""
    if isinstance(error, RequestError):
        return error.failure
    log.error("a request failed unexpectedly", exc_info=error, extra={"request_id": request_id})
    return Failure(Code.INTERNAL_ERROR, f"internal error; the log has it under {request_id}")
