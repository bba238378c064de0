"""Records one engine request's events in its timeline, and in the TTFT, ITL and token metrics."""

from pd_engine.coordinator.effects import Event, Note
from pd_engine.coordinator.metrics import Metrics
from pd_engine.coordinator.timelines import Timeline
from pd_engine.coordinator.usage import Usage


class RequestObserver:
    __slots__ = (
        "_arrived",
        "_last_token",
        "_metrics",
        "_prefilled",
        "_started",
        "_timeline",
        "_usage",
    )

    def __init__(self, metrics: Metrics, usage: Usage, timeline: Timeline, now: float) -> None:
        self._metrics = metrics
        self._usage = usage
        self._timeline = timeline
        self._arrived, self._started = timeline.started, now
        self._prefilled: tuple[str, float] | None = None
        self._last_token: float | None = None

    def noted(self, note: Note, now: float) -> None:
        self._timeline.add(note, now)
        if note.event is Event.STARTED:
            self._started = now
        elif note.event is Event.RETRIED:
            self._metrics.retries.inc()
        elif note.event is Event.PREFILLED:
            self._prefilled = note.worker or "", now - self._started
        elif note.event is Event.FIRST_TOKEN:
            self._metrics.first_token.observe(now - self._arrived)
            self._metrics.queue.observe(self._started - self._arrived)
            self._metrics.observe_prefill(
                *self._prefilled or (note.worker or "", now - self._started)
            )
            self._metrics.tokens["prompt"].inc(len(note.request.prompt))
            if note.request.sampling.choice == 0:
                self._usage.prompt_tokens += len(note.request.prompt)
                self._timeline.cached_tokens += note.request.cached_tokens
                self._usage.cached_tokens += note.request.cached_tokens
                self._usage.first_tokens += 1
                self._usage.first_token_seconds += now - self._arrived

    def is_first(self, event: Event) -> bool:
        """True once for each event of a client's request, however many choices that has."""
        if event in self._timeline.logged:
            return False
        self._timeline.logged += (event,)
        return True

    def delivered(self, cached_tokens: int, now: float) -> None:
        if self._last_token is None:
            self._metrics.cache_hits.inc(cached_tokens)
        else:
            self._metrics.inter_token.observe(now - self._last_token)
        self._last_token = now
        self._metrics.tokens["completion"].inc()
        self._timeline.completion_tokens += 1
        self._usage.completion_tokens += 1
