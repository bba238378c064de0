"""Tenants and heavy clients on real processes."""

import json
import resource
import socket
from collections import Counter
from contextlib import ExitStack

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fleet import Fleet, running_fleet
from tests.support.fleet_client import Call
from tests.support.fleet_waiting import DEADLINE_SECONDS, until
from tests.support.scripted_api import raw_post

TENANTS = """\
- {name: search, key: sk-hush-search, weight: 3}
- {name: batch, key: sk-hush-batch, priority: 10, maxConcurrentRequests: 1}
"""
DESCRIPTORS = 256
ENDLESS = {"prompt": [9], "max_tokens": 1000, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    (file := tmp_path_factory.mktemp("tenants") / "tenants.yaml").write_text(TENANTS)
    settings = {"api_key": "single", "tenants_file": file, "queue_seconds": 0.3}
    with Fleet(max_batch_requests=16, transport="Tcp", **settings) as running:
        # It is still importing its libraries, and has not yet looked at its limit.
        limits = DESCRIPTORS // 2, DESCRIPTORS
        psutil.Process(running.coordinator.pid).rlimit(resource.RLIMIT_NOFILE, limits)
        running.start_worker("prefill", revision="aaaaaa")
        running.start_worker("decode", revision="bbbbbb")
        running.wait_ready()
        yield running


def send(fleet, tenant, body):
    return Call(fleet.port, body, {"x-api-key": f"sk-hush-{tenant}"})


def gauges(fleet):
    families = text_string_to_metric_families(
        httpx.get(f"{fleet.url}/metrics", trust_env=False).text
    )
    return {family.name: sample.value for family in families for [sample] in [family.samples]}


def test_more_idle_clients_than_descriptors_keep_nobody_out(fleet):
    with ExitStack() as stack:
        for _ in range(DESCRIPTORS + 20):
            stack.enter_context(socket.create_connection(("127.0.0.1", fleet.port)))
        assert len(fleet.complete([5, 6], 3).tokens) == 3
        assert fleet.health() == 200
        coordinator = psutil.Process(fleet.coordinator.pid)
        assert coordinator.num_fds() < coordinator.rlimit(resource.RLIMIT_NOFILE)[0] == DESCRIPTORS


def test_512_choices_complete_and_others_go_on_meanwhile(fleet):
    body = {"prompt": [[7, 8, 9 + i] for i in range(4)], "n": 128, "max_tokens": 12}
    many = fleet.send(body.pop("prompt"), stream=False, **body)
    until(lambda: fleet.status()["requests"]["queued"] or many.done, every=0.005)
    other = fleet.send([5, 6], 2)
    assert other.result().code == many.result().code == "ok"
    assert len(many.answer.events[0]["choices"]) == 512
    ends = [fleet.timeline(call.answer) for call in (other, many)]
    assert ends[0]["startedAt"] + ends[0]["seconds"] < ends[1]["startedAt"] + ends[1]["seconds"]


def test_a_request_that_fails_writes_one_line_however_many_choices_it_has(fleet):
    fleet.decode.freeze()
    try:
        blockers = [fleet.send([5, 6], 2) for _ in range(16)]
        until(lambda: fleet.status()["requests"]["active"] == 16)
        answer = fleet.send([5, 6], 2, n=128, stream=False).result()
    finally:
        fleet.decode.thaw()
    assert answer.code == "no_capacity"
    assert fleet.coordinator.log.count(answer.request_id) == 1
    assert {call.result().code for call in blockers} == {"ok"}


def test_tenants_share_no_cached_prefix_and_their_usage_is_in_the_metrics(fleet):
    def used():
        kinds = ("prompt", "cached", "completion")
        return [fleet.metric("tenant_tokens_total", tenant="search", kind=kind) for kind in kinds]

    before = used()
    body = {"prompt": list(range(10, 50)), "max_tokens": 3, "ignore_eos": True}
    usages = [send(fleet, who, body).result().usage for who in ("search", "batch", "search")]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0, 32]
    assert [now - then for now, then in zip(used(), before, strict=True)] == [80, 32, 6]
    assert fleet.metric("tenant_requests_total", tenant="search", code="ok") >= 2


def test_a_tenant_at_its_limit_is_refused_alone_and_a_gateway_sees_the_load(fleet):
    fleet.assert_settled()
    idle = {f"vllm:{name}": 0 for name in ("num_requests_waiting", "num_requests_running")}
    assert gauges(fleet) == idle | {"vllm:kv_cache_usage_perc": 0}
    fleet.prefill.freeze()
    try:
        first = send(fleet, "batch", ENDLESS)
        until(lambda: gauges(fleet)["vllm:kv_cache_usage_perc"] > 0)
        refused = send(fleet, "batch", ENDLESS).result()
        other = send(fleet, "search", ENDLESS | {"max_tokens": 2})
        until(lambda: gauges(fleet)["vllm:num_requests_running"] == 2)
        assert fleet.metric("tenant_open_requests", tenant="batch") == 1
        first.cancel()
    finally:
        fleet.prefill.thaw()
    assert (refused.status, other.result().code) == (429, "ok")
    assert "maxConcurrentRequests of 1" in refused.error["message"]
    assert fleet.metric("tenant_requests_total", tenant="batch", code="overloaded") == 1
    assert send(fleet, "batch", ENDLESS | {"max_tokens": 2}).result().code == "ok"


def test_every_answer_and_chunk_names_the_revision_and_the_model_that_replied(fleet):
    expected = f"bbbbbb-{fleet.view(fleet.decode)['fingerprint'][:8]}"
    answers = [fleet.complete([5, 6], 3, stream=stream) for stream in (False, True)]
    assert {event["system_fingerprint"] for each in answers for event in each.events} == {expected}


def test_a_broken_tenants_file_is_reported_and_no_key_shows_anywhere(fleet):
    file = fleet.settings["tenants_file"]
    file.write_text(TENANTS.replace("key: ", "key:"))
    until(lambda: fleet.metric("tenants_file_broken"))
    assert fleet.status()["tenantsProblem"].startswith("line 1: ")
    assert send(fleet, "search", ENDLESS | {"max_tokens": 2}).result().code == "ok"
    metrics = httpx.get(f"{fleet.admin_url}/metrics", trust_env=False).text
    assert "hush" not in fleet.logs() + json.dumps(fleet.status()) + metrics


@pytest.mark.soak
def test_ten_thousand_requests_at_one_moment_end_no_session():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    request = raw_post("/v1/completions", {"prompt": "Hello", "max_tokens": 2})
    with running_fleet(peer_seconds=1, transport="Tcp") as fleet, ExitStack() as stack:
        address = "127.0.0.1", fleet.port
        connect = (socket.create_connection(address, DEADLINE_SECONDS) for _ in range(10_000))
        clients = list(map(stack.enter_context, connect))
        assert fleet.health() == 200
        stream = fleet.send([9], 1000).wait_for_tokens(2)
        for client in clients:
            client.sendall(request)
        statuses = Counter(client.recv(4096)[9:12] for client in clients)
        assert stream.result().code == "ok"
        assert statuses.keys() == {b"200", b"429"}
        assert "was lost" not in fleet.coordinator.log
