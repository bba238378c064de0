"""Measures the load that the coordinator is offered, and its latencies, for the autoscaler."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from pd_admin.load import WINDOW_SECONDS, LoadView, PoolLoad, StepTime, Traffic, bound
from pd_engine.coordinator.effects import Deliver, Effect, End, Event, Note
from pd_engine.coordinator.worker import Worker, WorkerState
from pd_engine.protocol import messages
from pd_engine.protocol.errors import Code, Failure
from pd_engine.protocol.request import EngineRequest
from pd_engine.protocol.topology import Role

_CLIENT_ERRORS = (Code.INVALID_REQUEST, Code.CONTEXT_LENGTH_EXCEEDED)


@dataclass(slots=True)
class _Second:
    """`Traffic` and `LoadView` say what these count."""

    requests: int = 0
    unread: int = 0
    prompt_tokens: int = 0
    started: int = 0
    started_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    context_tokens: int = 0
    finished: int = 0
    finished_tokens: int = 0
    failed: int = 0
    prompts: Counter[float] = field(default_factory=Counter)
    latencies: Counter[tuple[float, float]] = field(default_factory=Counter)


@dataclass(slots=True)
class _Timing:
    arrived: float
    first_token: float | None = None
    last_token: float = 0


class LoadMeter:
    def __init__(self) -> None:
        self._past: deque[_Second] = deque(maxlen=WINDOW_SECONDS)
        self._current = _Second()
        self._current_ends: float | None = None
        self._last_request = 0.0
        self._live: dict[EngineRequest, _Timing] = {}

    def record(self, effects: Iterable[Effect], now: float) -> None:
        second = self._second(now)
        for effect in effects:
            if isinstance(effect, Deliver):
                self._delivered(effect.request, second, now)
            elif isinstance(effect, End):
                self._ended(effect, second, now)
            elif isinstance(effect, Note) and effect.event is Event.QUEUED:
                self._live[effect.request] = _Timing(now)
                second.requests += 1
                second.prompt_tokens += len(effect.request.prompt)
            elif isinstance(effect, Note) and effect.event is Event.CANCELLED:
                self._finished(effect.request, second, now)

    def refused(self, now: float) -> None:
        """Counts a request that was turned away before it was tokenized."""
        second = self._second(now)
        second.requests += 1
        second.unread += 1
        second.failed += 1
        self._last_request = now

    def view(self, workers: Iterable[Worker], now: float) -> LoadView:
        self._second(now)
        past = self._past
        series = {name: [getattr(s, name) for s in past] for name in Traffic.model_fields}
        total = _Second()
        for second in past:
            total.prompts.update(second.prompts)
            total.latencies.update(second.latencies)
        ready = [worker for worker in workers if worker.state is WorkerState.READY]
        return LoadView(
            traffic=Traffic(**series),
            prompts=sorted(total.prompts.items()),
            latencies=[(*bounds, count) for bounds, count in sorted(total.latencies.items())],
            failed=sum(second.failed for second in past),
            idle_seconds=0 if self._live else round(now - self._last_request, 3),
            prefill=_pool_load(ready, "prefill"),
            decode=_pool_load(ready, "decode"),
        )

    def _second(self, now: float) -> _Second:
        if self._current_ends is None:
            self._current_ends, self._last_request = now + 1, now
        elif now >= self._current_ends:
            ended = int(now - self._current_ends) + 1
            self._past.append(self._current)
            self._past.extend(_Second() for _ in range(min(ended - 1, WINDOW_SECONDS)))
            self._current, self._current_ends = _Second(), self._current_ends + ended
        return self._current

    def _delivered(self, request: EngineRequest, second: _Second, now: float) -> None:
        timing = self._live[request]
        if timing.first_token is None:
            timing.first_token = now
            second.started += 1
            second.started_tokens += len(request.prompt)
            second.cached_tokens += request.cached_tokens
            second.prompts[bound(len(request.prompt) - request.cached_tokens)] += 1
        timing.last_token = now
        second.output_tokens += 1
        second.context_tokens += request.length

    def _ended(self, end: End, second: _Second, now: float) -> None:
        if end.ending == "superseded":
            self._live.pop(end.request, None)  # The API submits it again.
        elif isinstance(end.ending, Failure):
            del self._live[end.request]
            second.failed += end.ending.code not in _CLIENT_ERRORS
            self._last_request = now
        else:
            self._finished(end.request, second, now)

    def _finished(self, request: EngineRequest, second: _Second, now: float) -> None:
        """A client that left is judged by what it had seen, or by how long it had waited."""
        timing, tokens = self._live.pop(request), len(request.generated)
        self._last_request = now
        if timing.first_token is None:
            second.latencies[bound(now - timing.arrived), bound(0)] += 1
            return
        inter_token = (timing.last_token - timing.first_token) / max(tokens - 1, 1)
        second.latencies[bound(timing.first_token - timing.arrived), bound(inter_token)] += 1
        second.finished += 1
        second.finished_tokens += tokens


def _pool_load(ready: list[Worker], role: Role) -> PoolLoad:
    workers = [worker for worker in ready if worker.hello.role == role]
    offers = [worker.serves for worker in workers]
    alike: dict[tuple[bool, int, int], list[messages.StepMeans]] = {}
    for worker in workers:
        for means in worker.totals.steps:
            kind = messages.step_class(means.prompts, means.tokens, means.attended)
            alike.setdefault(kind, []).append(means)
    return PoolLoad(
        steps=[_merged(alike[kind]) for kind in sorted(alike)],
        max_sequences=min((offer.max_sequences for offer in offers), default=0),
        kv_cache_tokens=min((o.source.blocks * o.block_size for o in offers), default=0),
        max_batch_tokens=min((offer.batch_tokens for offer in offers), default=0),
    )


def _merged(alike: list[messages.StepMeans]) -> StepTime:
    steps = max(sum(means.steps for means in alike), 1)
    return StepTime(
        prompts=alike[0].prompts,
        steps=steps,
        tokens=round(sum(means.tokens * means.steps for means in alike) / steps, 2),
        attended=round(sum(means.attended * means.steps for means in alike) / steps, 1),
        seconds=round(sum(means.seconds * means.steps for means in alike) / steps, 6),
    )
