"""Which requests become spans, and how those hang together, at a receiver on loopback."""

import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from pd_admin.timeline import TimelineEvent
from pd_engine.api.origin import origin_of
from pd_engine.coordinator import reports
from pd_engine.coordinator.timelines import Timelines
from pd_engine.settings import CoordinatorSettings

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SAMPLED, UNSAMPLED = ({"traceparent": f"00-{TRACE}-{PARENT}-{flags}"} for flags in ("01", "00"))


@pytest.fixture
def exported(monkeypatch):
    """Ends a request for each set of headers, and returns their timelines and the spans."""
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            (group,) = ExportTraceServiceRequest.FromString(body).resource_spans
            spans.extend(span for scope in group.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    def run(requests, code="ok", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        settings = CoordinatorSettings(otlp_endpoint=f"http://127.0.0.1:{server.server_port}")
        reporting, ids, ended = reports.Reports(settings, pytest.fail), random.Random(0), []
        timelines = Timelines(reporting.exports_traces)
        for headers in requests:
            name = ids.randbytes(12).hex()
            given = [(key.encode(), value.encode()) for key, value in headers.items()]
            timelines.begin(name, origin_of({"path": "/v1/messages", "headers": given}, "a"), 0)
            timelines.running[name].events.append(TimelineEvent(seconds=0, event="queued"))
            ended.append(timelines.end(name, code, 1))
            reporting.add(ended[-1])
        reporting.close()
        return ended, spans

    monkeypatch.setattr(reports, "_CLOSE_SECONDS", 60)
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield run
        server.shutdown()


def test_a_request_without_a_caller_begins_the_trace_that_its_timeline_shows(exported):
    (timeline,), (queue, request) = exported([{}])
    assert queue.trace_id.hex() == request.trace_id.hex() == timeline.trace_id
    assert (request.parent_span_id, queue.parent_span_id) == (b"", request.span_id)
    assert (request.kind, queue.kind) == (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_INTERNAL)
    assert request.end_time_unix_nano - request.start_time_unix_nano == 10**9


def test_a_request_lies_under_its_caller_and_keeps_the_callers_state(exported):
    _, (queue, request) = exported([SAMPLED | {"tracestate": "vendor=7"}])
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert request.trace_state == queue.trace_state == "vendor=7"


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("ok", Status.STATUS_CODE_UNSET),
        ("cancelled", Status.STATUS_CODE_UNSET),
        ("overloaded", Status.STATUS_CODE_ERROR),
    ],
)
def test_only_a_failure_is_an_error(exported, code, status):
    _, (_, request) = exported([{}], code)
    assert request.status.code == status


@pytest.mark.parametrize(
    ("sampler", "headers", "count"),
    [
        ("parentbased_always_on", UNSAMPLED, 0),
        ("always_on", UNSAMPLED, 2),
        ("parentbased_always_off", SAMPLED, 2),
        ("parentbased_always_off", {}, 0),
    ],
)
def test_the_sdks_sampler_decides(exported, sampler, headers, count):
    assert len(exported([headers], OTEL_TRACES_SAMPLER=sampler)[1]) == count


def test_a_ratio_keeps_that_share_of_whole_traces(exported):
    _, spans = exported(
        [{}] * 400, OTEL_TRACES_SAMPLER="traceidratio", OTEL_TRACES_SAMPLER_ARG="0.25"
    )
    traces = {span.trace_id for span in spans}
    assert len(spans) == 2 * len(traces) and 70 < len(traces) < 130


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "True"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_with_the_sdk_turned_off_no_trace_is_sent_or_named(exported, off):
    (timeline,), spans = exported([{}], **off)
    assert (timeline.trace_id, spans) == (None, [])
