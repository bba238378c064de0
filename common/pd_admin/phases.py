"""Divides a request's timeline into phases, for the CLI, the dashboard, the log and the traces."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

from pd_admin.timeline import TimelineEvent, TimelineView

Phase = Literal["queue", "prefill", "handoff", "decode"]
PHASES: tuple[Phase, ...] = ("queue", "prefill", "handoff", "decode")

_BEGINS: dict[str, Phase] = {"started": "prefill", "prefilled": "handoff", "committed": "decode"}
_FIRST_TOKENS = "first_token", "resumed"
_ENDS_ATTEMPT = "requeued", "retried", "finished", "failed", "cancelled"


@dataclass(slots=True)
class Span:
    """One stretch of one choice. Its times are seconds since the request arrived."""

    choice: int
    retry: int
    """How many attempts had failed before it."""
    phase: Phase
    start: float
    end: float = 0
    worker: str | None = None
    ended_by: str | None = None
    """The event that ended its attempt, on the attempt's last span."""
    detail: str | None = None
    """That event's. For a failure it begins with the error code."""

    @property
    def seconds(self) -> float:
        return round(self.end - self.start, 4)

    @property
    def error(self) -> str | None:
        return (
            (self.detail or "").partition(":")[0]
            if self.ended_by in ("retried", "failed")
            else None
        )


def spans_of(timeline: TimelineView) -> list[Span]:
    """Each choice's spans follow one another without a gap, from the request's arrival on."""
    choice = attrgetter("choice")
    choices = groupby(sorted(timeline.events, key=choice), choice)
    return [span for number, events in choices for span in _spans(number, events, timeline.seconds)]


def totals(spans: list[Span]) -> dict[Phase, float]:
    """Of the choice that ended last, which is the one that the client waited for."""
    seconds = dict.fromkeys(PHASES, 0.0)
    last = max(spans, key=attrgetter("end")).choice if spans else 0
    for span in spans:
        if span.choice == last:
            seconds[span.phase] = round(seconds[span.phase] + span.seconds, 4)
    return seconds


def _spans(choice: int, events: Iterable[TimelineEvent], until: float) -> Iterator[Span]:
    span, retry, generator, has_handoff = Span(choice, 0, "queue", 0), 0, None, False
    for event in events:
        phase = _BEGINS.get(event.event)
        if event.event in ("reserving", "generating"):
            generator, has_handoff = event.worker, event.event == "reserving"
        elif event.event in _FIRST_TOKENS and span.phase == "prefill":
            phase = "handoff" if has_handoff else "decode"
        elif event.event in _ENDS_ATTEMPT:
            span.ended_by, span.detail, phase = event.event, event.detail, "queue"
            retry += event.event == "retried"
        if phase is None:
            continue
        span.end = event.seconds
        yield span
        if span.ended_by not in (None, "requeued", "retried"):
            return
        worker = {"queue": None, "prefill": event.worker}.get(phase, generator)
        span = Span(choice, retry, phase, event.seconds, worker=worker)
    span.end = max(until, span.start)
    yield span
