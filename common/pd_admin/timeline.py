"""The answers under `GET /admin/requests`: what happened to a recent request, and when."""

from urllib.parse import quote

from pd_admin.document import Document


class TimelineEvent(Document):
    seconds: float
    """The time since the request arrived."""
    choice: int = 0
    event: str
    worker: str | None = None
    detail: str | None = None


class TimelineView(Document):
    id: str
    code: str | None = None
    """`ok`, `cancelled` or an error code. It is None while the request runs."""
    started_at: float
    """When the request arrived, in Unix seconds."""
    seconds: float
    prompt_tokens: int = 0
    completion_tokens: int = 0
    events: tuple[TimelineEvent, ...] = ()


def request_path(request_id: str) -> str:
    """This path answers with one `TimelineView`, or with 404."""
    return f"/admin/requests/{quote(request_id, safe='', errors='replace')}"


def slowest_path(count: int) -> str:
    """This path answers with a list of `TimelineView`, the slowest first."""
    return f"/admin/requests?slowest={count}"
