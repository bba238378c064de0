"""What the API port offers to clients that reach it with no gateway in between."""

import asyncio

import httpx
import pytest

from pd_engine.api.http import limits, tls
from pd_engine.protocol.errors import Cause, FatalError
from pd_engine.protocol.sampling import Sample
from pd_operator.loadgen.client import Client
from tests.support.certificates import write_certificate
from tests.support.checkpoints import EOS
from tests.support.fleet_waiting import until
from tests.support.scripted_api import PATIENCE, ScriptedApi, events

PAGE = "https://chat.example.com"
STREAM = {"prompt": "a", "stream": True}


@pytest.fixture
def trust(tmp_path):
    return write_certificate(tmp_path)


@pytest.fixture
def secure(tmp_path, trust, monkeypatch):
    monkeypatch.setattr(tls, "POLL_SECONDS", 0.01)
    files = {"tls_cert_file": str(tmp_path / "tls.crt"), "tls_key_file": str(tmp_path / "tls.key")}
    with ScriptedApi(**files) as api:
        api.url = api.url.replace("http:", "https:")
        yield api


def client_of(api, trust):
    return httpx.Client(base_url=api.url, verify=trust, trust_env=False, timeout=PATIENCE)


def is_trusted(api, trust):
    try:
        with client_of(api, trust) as client:
            return client.get("/health").is_success
    except httpx.ConnectError:
        return False


def test_only_the_api_port_speaks_tls_and_nothing_else(secure, trust):
    assert is_trusted(secure, trust)
    assert secure.client.get(secure.admin_url + "/ready").is_success
    with pytest.raises(httpx.TransportError):
        secure.client.get("/health")


def test_a_new_certificate_is_served_while_a_stream_goes_on(secure, trust, tmp_path):
    secure.coordinator.emits([3])
    with client_of(secure, trust) as old, old.stream("POST", "/v1/completions", json=STREAM) as sse:
        renewed = write_certificate(tmp_path)
        until(lambda: is_trusted(secure, renewed))
        assert not is_trusted(secure, trust)
        secure.on_loop(secure.coordinator.sinks[0].token, Sample(EOS), 0)
        sse.read()
    assert events(sse)[-1]["choices"][0]["finish_reason"] == "stop"


def test_a_key_that_does_not_match_keeps_the_last_good_certificate(secure, trust, tmp_path, caplog):
    (other := tmp_path / "other").mkdir()
    renewed = write_certificate(other)
    (other / "tls.key").replace(tmp_path / "tls.key")
    until(lambda: "keeping the last good one" in caplog.text)
    assert is_trusted(secure, trust)
    (other / "tls.crt").replace(tmp_path / "tls.crt")
    until(lambda: is_trusted(secure, renewed))


@pytest.mark.parametrize(("content", "reason"), [(None, "No such file"), ("?", "must be a PEM")])
def test_a_certificate_that_cannot_be_used_at_start_is_one_line(tmp_path, content, reason):
    if content:
        (tmp_path / "tls.crt").write_text(content)
    with pytest.raises(FatalError, match=f"tls.crt.*{reason}") as caught:
        tls.Certificate(str(tmp_path / "tls.crt"), "")
    assert caught.value.cause == Cause.INVALID_SETTINGS


def test_closing_a_tls_connection_cancels_its_request(secure, trust):
    secure.coordinator.emits([3])
    with client_of(secure, trust) as client, client.stream("POST", "/v1/completions", json=STREAM):
        pass
    assert until(lambda: secure.coordinator.codes) == ["cancelled"]


def test_a_client_that_never_shakes_hands_is_dropped(monkeypatch, request):
    monkeypatch.setattr(limits, "HEAD_SECONDS", 0.1)
    with request.getfixturevalue("secure").connect() as client:
        assert client.recv(1) == b""


def test_the_commands_client_reaches_a_tls_port_on_loopback_as_through_a_tunnel(secure):
    async def ask():
        async with Client(secure.url) as client:
            await client.choose_model()
            return await client.stream({"prompt": "a"})

    secure.coordinator.says("Hi")
    assert asyncio.run(ask()).ok


def preflight(api, origin):
    asked = {"access-control-request-method": "POST", "origin": origin}
    asked["access-control-request-headers"] = "authorization,x-stainless-os"
    return api.client.options("/v1/completions", headers=asked)


def test_a_listed_page_gets_permission_without_a_key_and_can_read_answers_and_refusals():
    with ScriptedApi(api_key="key", allowed_origins=f"http://localhost:3000,{PAGE}") as api:
        api.coordinator.says("Hi")
        permission = preflight(api, PAGE)
        assert permission.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
        api.client.headers["origin"] = PAGE
        refusal = api.complete()
        api.client.headers["authorization"] = "Bearer key"
        responses = [permission, refusal, api.complete(stream=True)]
        assert [response.status_code for response in responses] == [200, 401, 200]
        assert {r.headers["access-control-allow-origin"] for r in responses} == {PAGE}
        assert "x-request-id" in refusal.headers["access-control-expose-headers"]
        others = [preflight(api, PAGE + ".test"), api.client.get(api.admin_url + "/ready")]
        assert not any("access-control-allow-origin" in r.headers for r in others)


def test_no_page_is_allowed_by_default(api):
    assert "access-control-allow-origin" not in preflight(api, PAGE).headers
