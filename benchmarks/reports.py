"""What traces and the request log together cost a coordinator, alone on one core with stub workers."""

import threading
import time
from collections import defaultdict
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks import coordinator
from benchmarks.figure import Figure
from benchmarks.rounds import Work, alternate
from benchmarks.server import BenchmarkError, Server
from pd_operator.plan.environment import variables

_STREAMS = Work("Answers of 150 tokens", 32, 150, requests=1000, streams=1000)
_SHORT = Work("Answers of 2 tokens", 256, 2, requests=2000, streams=32)
_SPANS_A_REQUEST = 5
_EXPORT_SECONDS = 15


class _Collector(BaseHTTPRequestHandler):
    spans = 0

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        groups = ExportTraceServiceRequest.FromString(body).resource_spans
        _Collector.spans += sum(len(scope.spans) for each in groups for scope in each.scope_spans)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def run(rounds: int) -> list[Figure]:
    """Throughput is per second of the coordinator's CPU, until the last span has been exported."""
    with (
        coordinator.reserved_core() as core,
        ThreadingHTTPServer(("127.0.0.1", 0), _Collector) as collector,
    ):
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        both = variables(
            request_log=True, otlp_endpoint=f"http://127.0.0.1:{collector.server_port}"
        )
        both["OTEL_BSP_SCHEDULE_DELAY"] = "1000"
        figures = [_compare(work, core, both, rounds) for work in (_STREAMS, _SHORT)]
        collector.shutdown()
        return figures


def _compare(work: Work, core: int, both: dict[str, str], rounds: int) -> Figure:
    """Each round has new processes, so that one which happens to be slow cannot decide the result."""
    rates = defaultdict(list)
    for number, name in alternate(["plain", "reporting"], rounds):
        environment = both if name == "reporting" else {}
        with (
            coordinator.for_streaming(name, core, environment)
            if work is _STREAMS
            else coordinator.for_routing(name, core, 10, environment)
        ) as server:
            _rate(server, replace(work, output_tokens=2), -1, bool(environment))  # The warm-up.
            rates[name].append(_rate(server, work, number, bool(environment)))
    target = 0.9 if work is _STREAMS else None
    unit = "requests per CPU second"
    ours, theirs = rates["reporting"], rates["plain"]
    return Figure(work.title, unit, ours, "with neither", theirs, at_least=target)


def _rate(server: Server, work: Work, seed: int, reports: bool) -> float:
    before, wanted = server.cpu_seconds(), _Collector.spans + _SPANS_A_REQUEST * work.requests
    coordinator.cpu_microseconds_per_request(server, seed, work)
    deadline = time.monotonic() + _EXPORT_SECONDS
    while reports and _Collector.spans < wanted:
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{wanted - _Collector.spans} spans never arrived")
        time.sleep(0.05)
    return work.requests / (server.cpu_seconds() - before)
