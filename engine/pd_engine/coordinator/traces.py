"""Turns the timeline of a request that has ended into OpenTelemetry spans, and exports them by OTLP."""

import logging
import os
from importlib.metadata import version
from itertools import groupby
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from pd_admin.phases import Span
from pd_admin.timeline import TimelineView
from pd_engine.coordinator.timelines import Timeline
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)

_QUEUED_SPANS = 8192
_SCOPE = InstrumentationScope("pdcluster", version("pdcluster"))
_FAILED, _UNSET = Status(StatusCode.ERROR), Status()


class _OnlyResource(Resource):
    """The exporter hashes each span's resource, and the SDK's own hash first encodes it as JSON."""

    __hash__ = object.__hash__


class _KnownIds(RandomIdGenerator):
    """A new trace gets the id that its timeline has shown since the request arrived."""

    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id


class Traces:
    def __init__(self, settings: CoordinatorSettings) -> None:
        ours: dict[str, Any] = {
            "service.name": "pdcluster",
            "service.version": _SCOPE.version,
            "pdcluster.cluster": settings.cluster,
        }
        found = Resource.create(ours).merge(OTELResourceDetector().detect())
        self._ids, resource = _KnownIds(), _OnlyResource(found.attributes, found.schema_url)
        if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf") != "http/protobuf":
            log.warning(
                "traces are sent as http/protobuf, whatever OTEL_EXPORTER_OTLP_PROTOCOL says"
            )
        queued = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUED_SPANS
        try:
            self._provider = TracerProvider(resource=resource, id_generator=self._ids)
            exporter = OTLPSpanExporter(_with_path(settings.otlp_endpoint) or None)
            self._batches = BatchSpanProcessor(exporter, queued)
        except ValueError as error:
            raise FatalError(
                Cause.INVALID_SETTINGS, f"an OTEL_* variable is wrong: {error}"
            ) from None
        self._provider.add_span_processor(self._batches)
        self._tracer = self._provider.get_tracer(_SCOPE.name, _SCOPE.version)

    def write(self, timeline: Timeline, view: TimelineView, spans: list[Span]) -> None:
        def nanoseconds(seconds: float) -> int:
            return round(view.started_at * 1e9) + round(seconds * 1e9)

        def child(name: str, first: Span, last: Span, worker: str | None) -> ReadableSpan:
            """It has ended and its parent is sampled, so a tracer would add nothing but its cost."""
            facts = {
                "pdcluster.choice": first.choice or None,
                "pdcluster.retry": first.retry or None,
            }
            span_id, flags = self._ids.generate_span_id(), parent.trace_flags
            return ReadableSpan(
                name,
                SpanContext(parent.trace_id, span_id, False, flags, parent.trace_state),
                parent,
                self._provider.resource,
                _known(facts | {"pdcluster.worker": worker, "error.type": last.error}),
                status=_FAILED if last.error else _UNSET,
                start_time=nanoseconds(first.start),
                end_time=nanoseconds(last.end),
                instrumentation_scope=_SCOPE,
            )

        self._ids.trace_id = int(view.trace_id or "0", 16)
        attributes = _attributes(timeline, view, spans)
        words = (attributes.get(f"gen_ai.{key}") for key in ("operation.name", "request.model"))
        request = self._tracer.start_span(
            " ".join(filter(None, words)),
            timeline.origin.parent or Context(),
            SpanKind.SERVER,
            attributes,
            start_time=nanoseconds(0),
        )
        parent = request.get_span_context()
        if parent.trace_flags.sampled and request.is_recording():
            for (_, retry), group in groupby(spans, lambda span: (span.choice, span.retry)):
                attempt = list(group)
                if retry:
                    self._batches.on_end(child("retry", attempt[0], attempt[-1], None))
                for each in attempt:
                    self._batches.on_end(child(each.phase, each, each, each.worker))
        if view.has_failed:
            request.set_status(_FAILED)
        request.end(nanoseconds(view.seconds))

    def close(self) -> None:
        self._provider.shutdown()


def _with_path(endpoint: str) -> str:
    has_path = urlsplit(endpoint).path.strip("/")
    return endpoint if has_path or not endpoint else f"{endpoint.rstrip('/')}/v1/traces"


def _attributes(timeline: Timeline, view: TimelineView, spans: list[Span]) -> dict[str, Any]:
    """The names that begin with `gen_ai` are those of OpenTelemetry's conventions for generative AI."""
    route = timeline.origin.route
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": "text_completion" if route == "/v1/completions" else "chat",
        "gen_ai.provider.name": "pdcluster",
        "http.route": route,
        "error.type": view.code if view.has_failed else None,
        "pdcluster.code": view.code,
        "pdcluster.request_id": view.id,
        "pdcluster.caller_id": view.caller_id,
        "pdcluster.tenant": view.tenant,
    }
    if asked := timeline.asked:
        reasons = [span.detail for span in spans if span.ended_by == "finished"]
        attributes |= {
            "gen_ai.request.model": asked.model,
            "gen_ai.request.max_tokens": asked.max_tokens,
            "gen_ai.request.temperature": float(asked.temperature),
            "gen_ai.request.top_p": float(asked.top_p),
            "gen_ai.request.choice.count": asked.choices,
            "gen_ai.response.id": asked.answer_id,
            "gen_ai.response.model": asked.model,
            "gen_ai.response.finish_reasons": reasons or None,
            "gen_ai.usage.input_tokens": view.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": timeline.cached_tokens,
            "gen_ai.usage.output_tokens": view.completion_tokens,
        }
    return _known(attributes)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
