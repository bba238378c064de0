"""What a request's headers say of where it comes from: the caller's own id, and its trace."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opentelemetry.context import Context
from opentelemetry.trace import format_trace_id, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pd_admin.timeline import MAX_CALLER_ID_CHARACTERS

_MAX_HEADER_BYTES = 4 * MAX_CALLER_ID_CHARACTERS
_HEADERS = b"x-request-id", b"traceparent", b"tracestate"
_PROPAGATOR = TraceContextTextMapPropagator()

# It would warn of each malformed `tracestate`, and quote it.
logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)


@dataclass(frozen=True, slots=True)
class Origin:
    route: str
    tenant: str | None
    """None if its key was wrong."""
    caller_id: str | None = None
    trace_id: str | None = None
    parent: Context | None = None


def origin_of(scope: Mapping[str, Any], tenant: str | None) -> Origin:
    """A header that is too long is cut, and one that makes no sense is ignored. Neither is refused."""
    given = {
        name.decode(): value[:_MAX_HEADER_BYTES].decode(errors="replace")
        for name, value in scope["headers"]
        if name in _HEADERS
    }
    caller_id = given.get("x-request-id", "")[:MAX_CALLER_ID_CHARACTERS] or None
    if "traceparent" in given:
        parent = _PROPAGATOR.extract(given)
        if trace_id := get_current_span(parent).get_span_context().trace_id:
            return Origin(scope["path"], tenant, caller_id, format_trace_id(trace_id), parent)
    return Origin(scope["path"], tenant, caller_id)
