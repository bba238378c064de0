"""Hands each request that has ended to the request log and to the traces, from a thread of its own.

So a reader of the log or a collector that is slow costs no request anything. What cannot be handed on
in time is left out, and counted.
"""

import json
import logging
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Protocol

from pd_admin.phases import Span, spans_of, totals
from pd_admin.timeline import TimelineView
from pd_engine.coordinator.timelines import Timeline
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)

MAX_WAITING = 16_384
_PAUSE_SECONDS, _CLOSE_SECONDS = 0.2, 2


class Sink(Protocol):
    def write(self, timeline: Timeline, view: TimelineView, spans: list[Span]) -> None: ...

    def close(self) -> None: ...


class RequestLog:
    """One line of JSON on standard output. It has no error message, which may quote a client."""

    def __init__(self, cluster: str) -> None:
        self._cluster = cluster

    def write(self, timeline: Timeline, view: TimelineView, spans: list[Span]) -> None:
        first_token = next((e.seconds for e in view.events if e.event == "first_token"), None)
        line = {
            "time": datetime.fromtimestamp(view.ended_at, UTC).isoformat(timespec="milliseconds"),
            "level": "info",
            "process": "coordinator",
            "message": "request",
            "cluster": self._cluster,
            "request_id": view.id,
            "caller_id": view.caller_id,
            "trace_id": view.trace_id,
            "tenant": view.tenant,
            "route": timeline.origin.route,
            "model": timeline.asked and timeline.asked.model,
            "code": view.code,
            "seconds": view.seconds,
            "first_token_seconds": first_token,
            **{f"{phase}_seconds": seconds for phase, seconds in totals(spans).items()},
            "prompt_tokens": view.prompt_tokens,
            "cached_tokens": timeline.cached_tokens,
            "completion_tokens": view.completion_tokens,
            "retries": max((span.retry for span in spans), default=0),
            "workers": list(dict.fromkeys(span.worker for span in spans if span.worker)),
        }
        sys.stdout.write(json.dumps(line) + "\n")
        sys.stdout.flush()  # Other processes share the stream, so each line goes out in one write.

    def close(self) -> None:
        pass


class Reports:
    def __init__(self, settings: CoordinatorSettings, count_left_out: Callable[[], None]) -> None:
        self._sinks: list[Sink] = [RequestLog(settings.cluster)] if settings.request_log else []
        self.exports_traces = _wants_traces(settings)
        if self.exports_traces:
            from pd_engine.coordinator.traces import Traces  # The SDK takes a while to import.

            self._sinks.append(Traces(settings))
        self._count_left_out = count_left_out
        self._waiting: deque[Timeline] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="reports", daemon=True)
        if self._sinks:
            self._thread.start()

    def add(self, timeline: Timeline) -> None:
        if len(self._waiting) >= MAX_WAITING:
            self._count_left_out()
        elif self._sinks:
            self._waiting.append(timeline)

    def close(self) -> None:
        """Waits briefly for the last requests to go out."""
        self._closing.set()
        if self._sinks:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while not self._closing.wait(_PAUSE_SECONDS):
            self._write_waiting()
        self._write_waiting()
        for sink in self._sinks:
            sink.close()

    def _write_waiting(self) -> None:
        while self._waiting:
            timeline = self._waiting.popleft()
            view = timeline.view(now=0)
            spans = spans_of(view)
            for sink in self._sinks:
                try:
                    sink.write(timeline, view, spans)
                except OSError as error:
                    self._count_left_out()
                    log.warning("cannot report a request: %s", error)


def _wants_traces(settings: CoordinatorSettings) -> bool:
    variables = "OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    has_endpoint = settings.otlp_endpoint or any(map(os.environ.get, variables))
    return (
        bool(has_endpoint)
        and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
        and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true"
    )
