"""What happened to recent requests, and when. It holds counts and names, never a client's text."""

import heapq
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from pd_admin.timeline import TimelineEvent, TimelineView
from pd_engine.coordinator.effects import Event, Note

KEPT_REQUESTS = 2000
KEPT_EVENTS = 256


@dataclass(slots=True)
class Timeline:
    id: str
    started: float
    started_at: float = field(default_factory=time.time)
    ended: float | None = None
    code: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    events: list[tuple[float, int, str, str | None, str | None]] = field(default_factory=list)
    logged: tuple[Event, ...] = ()

    def seconds(self, now: float) -> float:
        return (now if self.ended is None else self.ended) - self.started

    def add(self, note: Note, now: float) -> None:
        if len(self.events) < KEPT_EVENTS:
            seconds = round(now - self.started, 4)
            self.events.append((seconds, note.request.index, note.event, note.worker, note.detail))

    def view(self, now: float) -> TimelineView:
        events = []
        for seconds, choice, event, worker, detail in self.events:
            # The API cancels a choice that reaches a stop string, but to the user it has finished.
            if event is Event.CANCELLED and self.code == "ok":
                event, detail = Event.FINISHED, "stop"
            events.append(
                TimelineEvent(
                    seconds=seconds, choice=choice, event=event, worker=worker, detail=detail
                )
            )
        return TimelineView(
            id=self.id,
            code=self.code,
            started_at=self.started_at,
            seconds=round(self.seconds(now), 4),
            prompt_tokens=self.prompt_tokens,
            completion_tokens=self.completion_tokens,
            events=tuple(events),
        )


class Timelines:
    def __init__(self) -> None:
        self._running: dict[str, Timeline] = {}
        self._ended: OrderedDict[str, Timeline] = OrderedDict()

    def of(self, request_id: str, now: float) -> Timeline:
        return self.find(request_id) or self._running.setdefault(
            request_id, Timeline(request_id, now)
        )

    def find(self, request_id: str) -> Timeline | None:
        return self._running.get(request_id) or self._ended.get(request_id)

    def end(self, request_id: str, code: str, now: float) -> None:
        timeline = self._ended[request_id] = self.of(request_id, now)
        self._running.pop(request_id, None)
        timeline.code, timeline.ended = code, now
        if len(self._ended) > KEPT_REQUESTS:
            self._ended.popitem(last=False)

    def slowest(self, count: int, now: float) -> list[Timeline]:
        timelines = [*self._running.values(), *self._ended.values()]
        return heapq.nlargest(count, timelines, key=lambda timeline: timeline.seconds(now))
