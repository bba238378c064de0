"""The answers under `GET /admin/requests`: what happened to a recent request, and when."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar
from urllib.parse import quote

from pd_admin.document import Document

MAX_CALLER_ID_CHARACTERS = 128


@dataclass(slots=True, kw_only=True)
class TimelineEvent:
    """It is no document, because a coordinator makes and keeps about ten for each request."""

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


class _Coded(Protocol):
    @property
    def code(self) -> str | None: ...


_Failure = TypeVar("_Failure", bound=_Coded)


def last_failures(newest_first: Sequence[_Failure], count: int) -> list[_Failure]:
    """The last of each code goes before a second of any, so that refusals hide no rarer failure."""
    places = range(len(newest_first))
    last = {newest_first[place].code: place for place in reversed(places)}
    chosen = sorted(places, key=lambda place: last[newest_first[place].code] != place)[:count]
    return [newest_first[place] for place in sorted(chosen)]


def meant_by(request_id: str, found: Iterable[TimelineView]) -> TimelineView | None:
    """Our own id, also within an answer's, goes before a caller's, which may have been used again."""
    return max(found, key=lambda view: (request_id.endswith(view.id), view.ended_at), default=None)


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
