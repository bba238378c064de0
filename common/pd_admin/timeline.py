"""The answers under `GET /admin/requests`: what happened to a recent request, and when."""

from urllib.parse import quote

from pd_admin.document import Document

MAX_CALLER_ID_CHARACTERS = 128


class TimelineEvent(Document):
    seconds: float
    """The time since the request arrived."""
    choice: int = 0
    event: str
    worker: str | None = None
    detail: str | None = None


class TimelineView(Document):
    id: str
    caller_id: str | None = None
    """The start of the request's own `x-request-id` header. It is the only text of a client's here."""
    trace_id: str | None = None
    """Of the caller's `traceparent`, or of the trace that the coordinator exported."""
    tenant: str | None = None
    code: str | None = None
    """`ok`, `cancelled` or an error code. It is None while the request runs."""
    started_at: float
    """When the request arrived, in Unix seconds."""
    seconds: float
    prompt_tokens: int = 0
    completion_tokens: int = 0
    events: tuple[TimelineEvent, ...] = ()

    @property
    def has_failed(self) -> bool:
        return self.code not in (None, "ok", "cancelled")

    @property
    def ended_at(self) -> float:
        return self.started_at + self.seconds


def request_path(request_id: str) -> str:
    """This path answers with one `TimelineView`, or with 404. A caller's id or a trace id will do."""
    return (
        f"/admin/requests/{quote(request_id[:MAX_CALLER_ID_CHARACTERS], safe='', errors='replace')}"
    )


def failed_path(count: int) -> str:
    """This path answers with a list of `TimelineView`, the latest first.

    A coordinator of release 0.1.0 answers it with its slowest requests, so check `has_failed`.
    """
    return f"/admin/requests?failed={count}"


def slowest_path(count: int) -> str:
    """This path answers with a list of `TimelineView`, the slowest first."""
    return f"/admin/requests?slowest={count}"
