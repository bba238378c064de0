"""The ports: keys, slow and odd clients, and draining."""

import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pd_engine.api.http import limits
from pd_engine.api.server import serve
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.sampling import Sample
from pd_engine.settings import CoordinatorSettings
from tests.support.checkpoints import EOS
from tests.support.fleet_waiting import until
from tests.support.scripted_api import (
    PATIENCE,
    ScriptedApi,
    ScriptedCoordinator,
    events,
    raw_post,
    tiny_assets,
)

CHUNKED = b"POST /tokenize HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n"


def answer_on(client):
    response = http.client.HTTPResponse(client)
    response.begin()
    return response, response.read()


def refuses_connections(api):
    try:
        api.connect().close()
    except ConnectionError:
        return True
    return False


@pytest.mark.parametrize("field", ["port", "admin_port"])
def test_a_taken_port_is_one_line(field):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(FatalError) as caught:
        port = taken.getsockname()[1]
        settings = CoordinatorSettings(**{"port": 0, "admin_port": 0, field: port})
        asyncio.run(serve(ScriptedCoordinator(tiny_assets()), settings, asyncio.Event()))
    assert caught.value.cause == Cause.PORT_TAKEN
    assert caught.value.message.endswith(f"127.0.0.1:{port}: Address already in use")


def test_everything_but_health_needs_the_key():
    with ScriptedApi(api_key="sésame\n") as api:
        api.coordinator.says("")
        for offered in (b"", b"Bearer", b"Bearer s", b"Basic s\xc3\xa9same", b"Bearer \xff"):
            response = api.client.get("/v1/models", headers={b"authorization": offered})
            assert (response.status_code, response.json()["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
        assert api.complete().status_code == api.client.post("/tokenize").status_code == 401
        assert api.client.get("/health").status_code == 200
        api.client.headers = {b"authorization": "bearer sésame".encode()}
        assert api.complete().status_code == 200
        assert api.coordinator.codes == ["invalid_api_key", "ok"]


def test_health_and_readiness_follow_the_coordinator(api):
    urls = ["/health", api.admin_url + "/ready"]
    assert [api.client.get(url).status_code for url in urls] == [200, 200]
    api.coordinator.healthy = False
    assert [api.client.get(url).status_code for url in urls] == [503, 503]


def test_every_answer_has_an_id_of_our_own_and_every_error_openais_shape(api):
    asked = [
        ("GET", "/nowhere"),
        ("GET", "/admin/fleet"),
        ("PUT", "/tokenize"),
        ("GET", "/v1/models/%0a"),
    ]
    responses = [
        api.client.request(*request, headers={"x-request-id": "mine"}) for request in asked
    ]
    assert [response.status_code for response in responses] == [404, 404, 405, 404]
    assert len({response.headers["x-request-id"] for response in responses}) == len(asked)
    assert all(set(r.json()["error"]) == {"message", "type", "param", "code"} for r in responses)
    assert api.client.get("/v1/models/org/tiny").json()["id"] == "org/tiny"


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"\x16\x03\x01 a TLS handshake", "invalid_request"),
        (b"GET http://host HTTP/1.1\r\n\r\n", "invalid_request"),
        (CHUNKED + b"not a length\r\n", "invalid_request"),
        (b"GET /health HTTP/1.1\r\nx: ".ljust(limits.HEAD_BYTES, b"a"), "request_too_large"),
        (b"POST /tokenize HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n", "request_too_large"),
        (
            CHUNKED + b"1\r\n{\r\n0\r\n" + b"x: y\r\n" * (limits.HEAD_BYTES // 3),
            "request_too_large",
        ),
    ],
    ids=[
        "not HTTP",
        "no path",
        "bad chunk",
        "endless header",
        "declared too long",
        "endless trailers",
    ],
)
def test_bad_http_is_refused_at_once(api, sent, code):
    with api.connect() as client:
        client.sendall(sent)
        response, body = answer_on(client)
    assert json.loads(body)["error"]["code"] == code
    assert response.headers["x-request-id"]


def test_a_chunked_body_is_bounded_too(api):
    parts = (b" " * limits.MIB for _ in range(limits.BODY_BYTES // limits.MIB + 1))
    assert api.client.post("/v1/completions", content=parts).status_code == 413
    assert api.client.get("/health").status_code == 200


def test_large_bodies_share_a_budget_that_small_ones_do_not_need(api, monkeypatch):
    monkeypatch.setattr(limits, "ARRIVING_BYTES", limits.MIB)
    api.coordinator.says("")
    padding = "x" * (limits.MIB * 2 // 3)
    with api.connect() as slow:
        request = raw_post("/v1/completions", {"prompt": "a", "padding": padding})
        slow.sendall(request[:-1])
        until(lambda: api.complete(padding=padding) and "overloaded" in api.coordinator.codes)
        assert api.complete().status_code == 200
    until(lambda: api.complete(padding=padding).status_code == 200)


def test_an_offer_to_upgrade_to_http2_is_passed_over(api):
    """Java's HTTP client makes it on every plain connection."""
    api.coordinator.says("Hi")
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAEAAEAA",
    }
    for _ in range(2):
        response = api.client.post("/v1/completions", json={"prompt": "a"}, headers=offer)
        assert response.json()["choices"][0]["text"] == "Hi"


def test_a_chunked_body_is_read_in_any_pieces_and_its_trailers_are_not_headers(api):
    sent = CHUNKED + b'4;a=b\r\n{"pr\r\nA\r\nompt":"!"}\r\n0\r\ncontent-encoding: gzip\r\n\r\n'
    with api.connect() as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for size in (1, 7, len(sent)):
            for start in range(0, len(sent), size):
                client.sendall(sent[start : start + size])
            assert json.loads(answer_on(client)[1])["tokens"][-1] == 3


def test_a_client_that_waits_to_send_its_body_is_told_to_continue(api):
    head, body = raw_post("/tokenize", {"prompt": "!"}).split(b"\r\n\r\n")
    with api.connect() as client:
        client.sendall(head + b"\r\nexpect: 100-continue\r\n\r\n")
        assert client.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        client.sendall(body)
        assert answer_on(client)[0].status == 200


def test_bad_http_during_a_stream_closes_it_without_a_second_response(api):
    api.coordinator.emits([3])
    with api.connect() as client:
        client.sendall(raw_post("/v1/completions", {"prompt": "a", "stream": True}))
        assert client.recv(12) == b"HTTP/1.1 200"
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n\x16\x03\x01")
        assert b"HTTP/1.1" not in client.makefile("rb").read()
    assert until(lambda: api.coordinator.codes) == ["cancelled"]


def test_a_connection_that_stays_idle_after_an_answer_is_closed():
    with ScriptedApi(keep_alive_seconds=0.1) as api, api.connect() as client:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert client.makefile("rb").read().endswith(b'{"status":"ok"}')


def test_pipelined_requests_are_answered_in_order(api):
    api.coordinator.says("Hi")
    with api.connect() as client:
        client.sendall(raw_post("/v1/completions", {"prompt": "a", "stream": True}))
        client.sendall(b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n")
        received = client.makefile("rb").read()
    assert 0 < received.index(b"[DONE]") < received.index(b'{"status":"ok"}')


@pytest.mark.parametrize("sent", [b"", b"GET /health HT"])
def test_a_client_that_never_finishes_its_headers_is_dropped(api, monkeypatch, sent):
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.1)
    with api.connect() as client:
        client.sendall(sent)
        assert client.makefile("rb").read() == b""


def test_the_deadline_for_headers_also_holds_on_a_kept_alive_connection(api, monkeypatch):
    with api.connect() as client:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert answer_on(client)[0].status == 200
        monkeypatch.setattr(limits, "HEAD_SECONDS", 0.1)
        client.sendall(b"GET /health HT")
        assert client.makefile("rb").read() == b""


def test_a_client_that_never_finishes_its_body_is_told_so(api, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    with api.connect() as client:
        client.sendall(raw_post("/v1/completions", {"prompt": "a"})[:-1])
        assert b"did not arrive within" in answer_on(client)[1]
    assert api.coordinator.codes == ["invalid_request"]


@pytest.mark.parametrize("bound", ["bytes", "seconds"])
def test_a_client_that_stops_reading_is_dropped(api, monkeypatch, bound):
    if bound == "seconds":
        monkeypatch.setattr(limits, "UNREAD_BYTES", 2**40)
        monkeypatch.setattr(limits, "UNREAD_SECONDS", 0.1)
    api.coordinator.emits([3] * 3999)
    body = {"messages": [{"role": "user"}], "stream": True, "logprobs": True, "top_logprobs": 20}
    with api.connect() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)  # or the kernel reads for it
        client.sendall(raw_post("/v1/chat/completions", body))
        assert until(lambda: api.coordinator.codes) == ["cancelled"]
    assert api.coordinator.cancelled == api.coordinator.requests


def test_a_draining_server_accepts_while_it_lingers_and_tells_clients_to_go():
    with ScriptedApi(linger_seconds=10 * PATIENCE) as api:
        api.coordinator.says("")
        assert "connection" not in api.complete().headers
        api.stop()
        responses = [api.complete(), api.complete()]
        assert [(r.status_code, r.headers["connection"]) for r in responses] == [(200, "close")] * 2


def test_a_stream_outlives_the_listener_and_its_connection_can_still_be_used(monkeypatch):
    monkeypatch.setattr(limits, "DRAINING_IDLE_SECONDS", PATIENCE)
    with ScriptedApi(drain_seconds=PATIENCE) as api, api.connect() as client:
        api.coordinator.emits([3])
        request = raw_post("/v1/completions", {"prompt": "a", "stream": True})
        client.sendall(request)
        stream = http.client.HTTPResponse(client)
        stream.begin()
        api.stop()
        until(lambda: refuses_connections(api))
        api.coordinator.says("")
        api.on_loop(api.coordinator.sinks[0].token, Sample(EOS), 0)
        assert stream.read().endswith(b"[DONE]\n\n")
        client.sendall(request)
        response, _ = answer_on(client)
        assert (response.status, response.headers["connection"]) == (200, "close")
    assert api.coordinator.codes == ["ok", "ok"]


def test_an_idle_connection_does_not_hold_up_the_drain():
    with ScriptedApi(drain_seconds=10 * PATIENCE) as api:
        api.client.get("/health")
        api.stop()
        until(lambda: not api.thread.is_alive())
        with pytest.raises(httpx.ConnectError):
            api.client.get("/health")


def test_a_request_that_outlasts_the_drain_still_gets_an_ending():
    with ScriptedApi(drain_seconds=0.1) as api, ThreadPoolExecutor() as threads:
        api.coordinator.script = lambda _, sink: sink.token(Sample(3), 0)
        whole = threads.submit(api.complete)
        with api.client.stream(
            "POST", "/v1/completions", json={"prompt": "a", "stream": True}
        ) as stream:
            until(lambda: len(api.coordinator.requests) == 2)
            api.stop()
            stream.read()
        assert events(stream)[-1]["error"]["code"] == "no_capacity"
        assert whole.result().status_code == 503
