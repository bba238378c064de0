"""What happened to recent requests, and when. It holds no text of a prompt or of an answer."""

import heapq
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from pd_admin.timeline import TimelineEvent, TimelineView, last_failures
from pd_engine.api.origin import Origin
from pd_engine.coordinator.effects import Event, Note
from pd_engine.protocol.request import EngineRequest

KEPT_REQUESTS = 2000
KEPT_FAILURES = 100
"""Of each error code, so that neither successes nor a flood of refusals push a rare failure out."""
KEPT_CHOICES, KEPT_EVENTS = 16, 256


class Asked(NamedTuple):
    model: str
    answer_id: str
    choices: int
    max_tokens: int
    temperature: float
    top_p: float


@dataclass(slots=True, eq=False)
class Timeline:
    id: str
    origin: Origin
    trace_id: str | None
    started: float
    started_at: float = field(default_factory=time.time)
    asked: Asked | None = None
    ended: float | None = None
    code: str | None = None
    prompt_tokens: int = 0
    """As in the answer's `usage`, a prompt counts once, however many choices it has."""
    cached_tokens: int = 0
    completion_tokens: int = 0
    events: list[TimelineEvent] = field(default_factory=list)
    logged: tuple[Event, ...] = ()

    def seconds(self, now: float) -> float:
        return (now if self.ended is None else self.ended) - self.started

    def prepared(self, model: str, answer_id: str, choices: Sequence[EngineRequest]) -> None:
        first = choices[0].sampling
        sampling = first.max_tokens, first.temperature, first.top_p
        self.asked = Asked(model, answer_id, len(choices), *sampling)
        self.prompt_tokens = sum(len(c.prompt) for c in choices if c.sampling.choice == 0)

    def add(self, note: Note, now: float) -> None:
        if note.request.index < KEPT_CHOICES and len(self.events) < KEPT_EVENTS:
            event = TimelineEvent(
                seconds=round(now - self.started, 4),
                choice=note.request.index,
                event=note.event.value,
                worker=note.worker,
                detail=note.detail,
            )
            self.events.append(event)

    def view(self, now: float) -> TimelineView:
        # The API cancels a choice that reaches a stop string, but to the user it has finished.
        events = [
            replace(event, event="finished", detail="stop")
            if event.event == "cancelled" and self.code == "ok"
            else event
            for event in self.events
        ]
        return TimelineView(
            id=self.id,
            caller_id=self.origin.caller_id,
            trace_id=self.trace_id,
            tenant=self.origin.tenant,
            code=self.code,
            started_at=self.started_at,
            seconds=round(self.seconds(now), 4),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            events=tuple(events),
        )


class Timelines:
    def __init__(self, starts_traces: bool) -> None:
        self.running: dict[str, Timeline] = {}
        self._starts_traces = starts_traces
        self._ended: deque[Timeline] = deque(maxlen=KEPT_REQUESTS)
        self._failed = defaultdict[str, deque[Timeline]](lambda: deque(maxlen=KEPT_FAILURES))

    def begin(self, request_id: str, origin: Origin, now: float) -> None:
        own_trace = request_id.zfill(32) if self._starts_traces else None
        self.running[request_id] = Timeline(request_id, origin, origin.trace_id or own_trace, now)

    def end(self, request_id: str, code: str, now: float) -> Timeline:
        timeline = self.running.pop(request_id)
        timeline.code, timeline.ended = code, now
        self._ended.append(timeline)
        if code not in ("ok", "cancelled"):
            self._failed[code].append(timeline)
        return timeline

    def find(self, name: str) -> Timeline | None:
        """By our id or the answer's, which no client can choose. Or else the latest that has it."""
        kept = [*self.running.values(), *self._ended, *self._failures()]
        ours = (t for t in kept if t.id == name or (t.asked and t.asked.answer_id == name))
        theirs = (t for t in kept if name in (t.origin.caller_id, t.trace_id))
        return next(ours, None) or max(theirs, key=lambda t: t.started, default=None)

    def slowest(self, count: int, now: float) -> list[Timeline]:
        timelines = chain(self.running.values(), self._ended)
        return heapq.nlargest(count, timelines, key=lambda timeline: timeline.seconds(now))

    def failed(self, count: int) -> list[Timeline]:
        newest_first = sorted(self._failures(), key=lambda timeline: -(timeline.ended or 0))
        return last_failures(newest_first, count)

    def _failures(self) -> Iterable[Timeline]:
        return chain.from_iterable(self._failed.values())
