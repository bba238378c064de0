"""Turns the timeline of a request that has ended into OpenTelemetry spans, and exports them by OTLP."""

import logging
import os
from collections.abc import Iterator
from importlib.metadata import version
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    get_current_span,
)

from pd_admin.phases import Span
from pd_admin.timeline import TimelineView
from pd_engine.coordinator.timelines import Timeline
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.settings import CoordinatorSettings

log = logging.getLogger(__name__)

_QUEUED_SPANS = 8192
_SCOPE = InstrumentationScope("pdcluster", version("pdcluster"))
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_FAILED, _UNSET = Status(StatusCode.ERROR), Status()


class _OnlyResource(Resource):
    """The exporter hashes each span's resource, and the SDK's own hash first encodes it as JSON."""

    __hash__ = object.__hash__


class _Stretch(NamedTuple):
    name: str
    start: float
    end: float
    attributes: dict[str, Any]


class Traces:
    """Every span has ended before it is made, so it goes to the SDK's processor without a tracer.

    A tracer would lock it and check each attribute, which doubles the cost of making it.
    """

    def __init__(self, settings: CoordinatorSettings) -> None:
        ours: dict[str, Any] = {
            "service.name": "pdcluster",
            "service.version": _SCOPE.version,
            "pdcluster.cluster": settings.cluster,
        }
        found = Resource.create(ours).merge(OTELResourceDetector().detect())
        resource = _OnlyResource(found.attributes, found.schema_url)
        if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf") != "http/protobuf":
            log.warning(
                "traces are sent as http/protobuf, whatever OTEL_EXPORTER_OTLP_PROTOCOL says"
            )
        queued = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else _QUEUED_SPANS
        try:
            self._provider = TracerProvider(resource=resource)
            exporter = OTLPSpanExporter(_with_path(settings.otlp_endpoint) or None)
            self._batches = BatchSpanProcessor(exporter, queued)
        except ValueError as error:
            raise FatalError(
                Cause.INVALID_SETTINGS, f"an OTEL_* variable is wrong: {error}"
            ) from None
        self._provider.add_span_processor(self._batches)

    def write(self, timeline: Timeline, view: TimelineView, spans: list[Span]) -> None:
        context, trace_id = timeline.origin.parent or Context(), int(view.trace_id or "0", 16)
        whole = _whole(timeline, view, spans)
        sampling = self._provider.sampler.should_sample(
            context, trace_id, whole.name, SpanKind.SERVER, whole.attributes
        )
        if not sampling.decision.is_sampled():
            return
        arrived = round(view.started_at * 1e9)

        def span(stretch: _Stretch, parent: SpanContext | None, kind: SpanKind) -> ReadableSpan:
            span_id = self._provider.id_generator.generate_span_id()
            return ReadableSpan(
                stretch.name,
                SpanContext(trace_id, span_id, False, _SAMPLED, sampling.trace_state),
                parent,
                self._provider.resource,
                stretch.attributes,
                kind=kind,
                status=_FAILED if "error.type" in stretch.attributes else _UNSET,
                start_time=arrived + round(stretch.start * 1e9),
                end_time=arrived + round(stretch.end * 1e9),
                instrumentation_scope=_SCOPE,
            )

        caller = get_current_span(context).get_span_context()
        request = span(whole, caller if caller.is_valid else None, SpanKind.SERVER)
        for part in _parts(spans):
            self._batches.on_end(span(part, request.context, SpanKind.INTERNAL))
        self._batches.on_end(request)

    def close(self) -> None:
        self._provider.shutdown()


def _with_path(endpoint: str) -> str:
    has_path = urlsplit(endpoint).path.strip("/")
    return endpoint if has_path or not endpoint else f"{endpoint.rstrip('/')}/v1/traces"


def _whole(timeline: Timeline, view: TimelineView, spans: list[Span]) -> _Stretch:
    """The names that begin with `gen_ai` are those of OpenTelemetry's conventions for generative AI."""
    route = timeline.origin.route
    name = "text_completion" if route == "/v1/completions" else "chat"
    attributes: dict[str, Any] = {
        "gen_ai.operation.name": name,
        "gen_ai.provider.name": "pdcluster",
        "http.route": route,
        "error.type": view.code if view.has_failed else None,
        "pdcluster.code": view.code,
        "pdcluster.request_id": view.id,
        "pdcluster.caller_id": view.caller_id,
        "pdcluster.tenant": view.tenant,
    }
    if asked := timeline.asked:
        name += f" {asked.model}"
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
    return _Stretch(name, 0, view.seconds, _known(attributes))


def _parts(spans: list[Span]) -> Iterator[_Stretch]:
    for (choice, retry), group in groupby(spans, attrgetter("choice", "retry")):
        attempt = list(group)
        which = _known({"pdcluster.choice": choice or None, "pdcluster.retry": retry or None})
        if retry:
            outcome = _known({"error.type": attempt[-1].error})
            yield _Stretch("retry", attempt[0].start, attempt[-1].end, which | outcome)
        for each in attempt:
            outcome = _known({"pdcluster.worker": each.worker, "error.type": each.error})
            yield _Stretch(each.phase, each.start, each.end, which | outcome)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
