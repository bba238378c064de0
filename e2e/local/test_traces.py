"""Traces and the request log, from a real fleet.

The receiver is the OpenTelemetry Collector's, as otel-tui embeds it. That shows spans only on its
screen, so a relay in front of it keeps those that it has accepted.
"""

import json
import os
import pty
import shutil
import signal
import subprocess
import termios
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import expect

from e2e.support.browser import opened
from tests.support.fleet_processes import free_port
from tests.support.fleet_waiting import DEADLINE_SECONDS, until
from tests.support.up import PDCLUSTER, Up

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
PROMPT, KEY = "zebra marmalade", "a-key-of-some-length"


@contextmanager
def otel_tui():
    """Yields its OTLP port, and a list that grows with what it draws."""
    assert shutil.which("otel-tui"), "these tests need otel-tui on PATH"
    port, screen, (ours, theirs) = free_port(), [], pty.openpty()
    termios.tcsetwinsize(theirs, (50, 250))
    flags = f"--host 127.0.0.1 --http {port} --grpc {free_port()} --disable-internal-metrics"

    def read():
        with suppress(OSError):
            while data := os.read(ours, 1 << 16):
                screen.append(data)

    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    command, env = ["setsid", "--ctty", "otel-tui", *flags.split()], os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, env=env, **streams) as process:
        os.close(theirs)
        threading.Thread(target=read, daemon=True).start()
        try:
            yield port, screen
        finally:
            process.kill()


@pytest.fixture(scope="module")
def collector():
    class Relay(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            relay.asked += 1
            relay.awake.wait()
            headers = {"Content-Type": self.headers["Content-Type"]}
            answer = httpx.post(
                f"http://127.0.0.1:{port}{self.path}", content=body, headers=headers
            )
            if answer.is_success:
                relay.bodies.append(body)
            self.send_response(answer.status_code)
            self.end_headers()

    with otel_tui() as (port, screen), ThreadingHTTPServer(("127.0.0.1", 0), Relay) as relay:
        relay.bodies, relay.screen, relay.asked, relay.awake = [], screen, 0, threading.Event()
        relay.awake.set()
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield relay
        relay.awake.set()
        relay.shutdown()


@pytest.fixture(scope="module")
def up(collector, tmp_path_factory):
    folder, endpoint = (
        tmp_path_factory.mktemp("traces"),
        f"http://127.0.0.1:{collector.server_port}",
    )
    (folder / "tenants.yaml").write_text(json.dumps([{"name": "search", "key": KEY}]))
    spec = {
        "coordinator": {"requestLog": True, "otlpEndpoint": endpoint},
        "decode": {"replicas": 2},
        "routing": {"maxRetries": 1},
        "timeouts": {"peerSeconds": 30},
    }
    env = {"OTEL_BSP_SCHEDULE_DELAY": "100", "OTEL_SERVICE_NAME": "chat-service"}
    with Up(folder, spec, env=env | {"PDCLUSTER_TENANTS_FILE": str(folder / "tenants.yaml")}) as up:
        up.client = httpx.Client(
            base_url=up.url, headers={"authorization": f"Bearer {KEY}"}, timeout=DEADLINE_SECONDS
        )
        yield up


def spans(collector, trace_id):
    """The request's own span, which ends last, and those beneath it. None until it has arrived."""
    groups = [
        g
        for body in collector.bodies
        for g in ExportTraceServiceRequest.FromString(body).resource_spans
    ]
    found = [
        s
        for g in groups
        for scope in g.scope_spans
        for s in scope.spans
        if s.trace_id.hex() == trace_id
    ]
    return (found[-1], found[:-1]) if found and "pdcluster.code" in attributes(found[-1]) else None


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def logged(up, request_id):
    def lines():
        return [
            json.loads(x) for x in up.output.splitlines() if x.startswith("{") and request_id in x
        ]

    (line,) = until(lines)
    return line


def test_a_resumed_request_reaches_the_receiver_as_pdcluster_trace_shows_it(up, collector):
    body = {
        "model": "chat",
        "prompt": PROMPT,
        "max_tokens": 1500,
        "ignore_eos": True,
        "stream": True,
    }
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "order 17"}
    with up.client.stream("POST", "/v1/completions", json=body, headers=headers) as answer:
        for number, _ in enumerate(answer.iter_lines()):
            if number == 20:
                (victim,) = (worker for worker in up.workers("decode") if worker["routes"])
                os.kill(victim["pid"], signal.SIGKILL)
    request_id, port = answer.headers["x-request-id"], up.admin_url.rpartition(":")[2]
    shown = json.loads(
        subprocess.check_output([PDCLUSTER, "trace", TRACE, "--admin-port", port, "-o", "json"])
    )
    request, beneath = until(lambda: spans(collector, TRACE))
    until(lambda: b"chat-service" in b"".join(collector.screen))

    assert (request.name, request.parent_span_id.hex(), shown["id"]) == (
        "text_completion chat",
        PARENT,
        request_id,
    )
    assert attributes(request).items() >= {
        ("gen_ai.request.model", "chat"),
        ("gen_ai.usage.input_tokens", shown["promptTokens"]),
        ("gen_ai.usage.output_tokens", 1500),
        ("pdcluster.caller_id", "order 17"),
        ("pdcluster.tenant", "search"),
    }
    phases = ["queue", "prefill", "handoff", "decode"]
    assert [span.name for span in beneath] == [*phases, "retry", *phases]
    assert {span.parent_span_id for span in beneath} == {request.span_id}
    lost, resumed = (attributes(span) for span in beneath if span.name == "decode")
    assert (lost["pdcluster.worker"], lost["error.type"]) == (victim["name"], "worker_lost")
    assert resumed["pdcluster.worker"] != victim["name"] and "error.type" not in resumed
    assert (lost.get("pdcluster.retry"), resumed["pdcluster.retry"]) == (None, 1)
    assert [span.status.code for span in beneath if span.name == "decode"] == [2, 0]
    assert len({span.span_id for span in [request, *beneath]}) == len(beneath) + 1

    def times(span):
        moments = span.start_time_unix_nano, span.end_time_unix_nano
        return pytest.approx([moment / 1e9 - shown["startedAt"] for moment in moments], abs=1e-5)

    assert [0, shown["seconds"]] == times(request)
    assert [[s["start"], s["end"]] for s in shown["spans"]] == [
        times(s) for s in beneath if s.name != "retry"
    ]
    line = logged(up, request_id + '", "caller_id')
    assert (line["code"], line["retries"], line["trace_id"]) == ("ok", 1, TRACE)
    assert {phase: line[f"{phase}_seconds"] for phase in phases} == shown["totals"]


def test_a_refusal_has_a_trace_of_its_own_and_no_text_of_a_client_is_told(up, collector):
    answer = up.client.post(
        "/v1/chat/completions",
        json={"model": PROMPT, "messages": [{"role": "user", "content": PROMPT}]},
    )
    line = logged(up, answer.headers["x-request-id"])
    request, beneath = until(lambda: spans(collector, line["trace_id"]))
    assert (attributes(request)["error.type"], line["code"], beneath) == (
        "model_not_found",
        "model_not_found",
        [],
    )
    assert b"marmalade" not in b"".join(collector.bodies) + up.output.encode()


def test_a_trace_that_the_caller_did_not_sample_sends_no_span(up, collector):
    unsampled, sampled = "a" * 32, "b" * 32
    for trace, flags in (unsampled, "00"), (sampled, "01"):
        body = {"model": "chat", "prompt": "Once", "max_tokens": 2}
        headers = {"traceparent": f"00-{trace}-{PARENT}-{flags}"}
        up.client.post("/v1/completions", json=body, headers=headers).raise_for_status()
    until(lambda: spans(collector, sampled))
    assert bytes.fromhex(unsampled) not in b"".join(collector.bodies)


def test_the_dashboard_shows_what_each_tenant_has_used(browser, up):
    with opened(browser, up.dashboard_url) as page:
        expect(page.locator(".tenants tbody :is(th, td)")).to_contain_text(["search", "1,504"])


def test_a_collector_that_hangs_holds_up_no_request_and_no_shutdown(up, collector):
    collector.awake.clear()
    body, asked, accepted = (
        {"model": "chat", "prompt": "Once", "max_tokens": 2},
        collector.asked,
        len(collector.bodies),
    )
    for _ in range(2):
        for _ in range(25):
            up.client.post("/v1/completions", json=body).raise_for_status()
        until(lambda: collector.asked > asked)
    assert (up.stop(), len(collector.bodies)) == (0, accepted)
