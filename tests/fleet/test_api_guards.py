"""Bad, oversized and slow clients against a real fleet: each harms only itself."""

import json
import resource
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from pd_engine.api.dialects import DIALECTS
from pd_engine.api.http import limits
from tests.support.checkpoints import CONTEXT_TOKENS, VOCAB_SIZE
from tests.support.choices import assert_choices_share_their_prompt
from tests.support.fleet import running_fleet
from tests.support.fleet_waiting import DEADLINE_SECONDS, until
from tests.support.random_requests import assert_answers, random_request
from tests.support.reference import assert_greedy, random_prompt
from tests.support.scripted_api import raw_post

MEMORY_ALLOWANCE = 256 * limits.MIB
LONG = [pytest.mark.soak, pytest.mark.timeout(3600)]
USER = {"role": "user", "content": "a"}


@pytest.fixture(scope="module")
def fleet():
    with running_fleet(transport="Tcp") as fleet:
        yield fleet


@pytest.fixture(autouse=True)
def settles(fleet):
    yield
    fleet.assert_settled()
    assert fleet.metric("requests_total", code="internal_error") == 0
    assert all(worker["state"] == "Ready" for worker in fleet.status()["workers"])


def filled(head, item, tail):
    """The largest body allowed."""
    return head + item * ((limits.BODY_BYTES - len(head + tail)) // len(item)) + tail


def past_each_limit():
    """(path, body, code), one at a time, since together they are large."""
    completions, chat = "/v1/completions", "/v1/chat/completions"
    yield completions, b" " * (limits.BODY_BYTES + 1), "request_too_large"
    for item in (b"{},", b"0,", b'"",'):
        yield completions, filled(b'{"prompt":[', item, b"0]}"), "request_too_large"
    yield completions, filled(b"", b"[", b""), "request_too_large"
    yield completions, b"[" * 100_000, "invalid_request"
    yield completions, filled(b'{"prompt":"', b"a ~", b'"}'), "context_length_exceeded"
    yield completions, filled(b'{"prompt":"', b" ", b'"}'), "context_length_exceeded"
    yield completions, {"prompt": [3] * 1_000_000}, "context_length_exceeded"
    yield completions, {"prompt": ["a"] * 100_000}, "invalid_request"
    yield "/tokenize", {"prompt": "a" * (limits.TOKENIZE_CHARACTERS + 1)}, "request_too_large"
    yield "/detokenize", {"tokens": [0.5] * 1_000_000}, "invalid_request"
    long_message = USER | {"content": "a ~" * 2_000_000}
    yield chat, {"messages": [long_message]}, "context_length_exceeded"
    calls = [{"function": {"name": "f", "arguments": json.dumps([{}] * 100_000)}}] * 20
    yield chat, {"messages": [{"role": "assistant", "tool_calls": calls}]}, "request_too_large"
    for excess in [
        {"messages": [USER] * (limits.MESSAGES + 1)},
        {"n": limits.CHOICES + 1},
        {"logprobs": True, "top_logprobs": limits.TOP_LOGPROBS + 1},
        {"stop": ["a"] * (limits.STOP_STRINGS + 1)},
        {"stop": "a" * (limits.STOP_CHARACTERS + 1)},
        {"stop_token_ids": [0.5] * 1_000_000},
        {"stop_token_ids": [3] * (limits.STOP_TOKENS + 1)},
        {"logit_bias": dict.fromkeys(range(150_000), 999)},
        {"tools": [{"function": {"name": "f"}}] * (limits.TOOLS + 1), "tool_choice": "none"},
    ]:
        yield chat, {"messages": [USER]} | excess, "invalid_request"
    schema = {"description": "a" * limits.SCHEMA_BYTES}
    answer_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    yield chat, {"messages": [USER], "response_format": answer_format}, "request_too_large"


def test_input_past_each_limit_is_refused_under_a_memory_cap_while_streams_go_on(fleet):
    coordinator = psutil.Process(fleet.coordinator.pid)
    with httpx.Client(base_url=fleet.url, timeout=DEADLINE_SECONDS, trust_env=False) as client:
        fleet.complete_all(["warm the threads"] * 16, 1)
        if sys.platform == "linux":
            cap = coordinator.memory_info().data + MEMORY_ALLOWANCE
            coordinator.rlimit(resource.RLIMIT_DATA, (cap, resource.RLIM_INFINITY))
        prompt = random_prompt(30, seed="bystander")
        for path, body, code in past_each_limit():
            raw = body if isinstance(body, bytes) else json.dumps(body).encode()
            bystander = fleet.send(prompt, 30).wait_for_tokens(1)
            cpu_seconds = sum(coordinator.cpu_times()[:2])
            error = client.post(path, content=raw).json()["error"]
            assert sum(coordinator.cpu_times()[:2]) - cpu_seconds < 1, raw[:80]
            assert error["code"] == code, (raw[:80], error)
            assert bystander.result().code == "ok"
            assert_greedy(fleet.model, prompt, bystander.answer.tokens)
    if sys.platform == "linux":
        coordinator.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)


@pytest.mark.parametrize(
    "edge",
    [
        {"temperature": 1e-5, "repetition_penalty": 0.01, "logit_bias": {3: 100}},
        {"temperature": 5e-324},
        {"temperature": 100, "top_p": 5e-324},
        {"top_p": 0},
        {"top_k": 2**70, "seed": -(2**70)},
        {"min_p": 1, "top_k": 1, "top_p": 1e-9},
        {"min_p": 5e-324, "presence_penalty": -2, "frequency_penalty": -2},
        {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -100), "repetition_penalty": 100},
        {"stop_token_ids": list(range(limits.STOP_TOKENS)), "min_tokens": 3, "top_k": 1},
        {"echo": True, "logprobs": 0, "cache_salt": "\0"},
    ],
    ids=lambda edge: " ".join(edge),
)
def test_the_edges_of_every_range_are_served(fleet, edge):
    assert len(fleet.complete([7], 3, **{"temperature": 1} | edge).tokens) == 3


@pytest.mark.parametrize(
    ("seeds", "most_tokens"),
    [
        pytest.param(range(24), 300, id="quick"),
        pytest.param(range(24, 224), 2 * CONTEXT_TOKENS, id="soak", marks=LONG),
    ],
)
def test_requests_from_the_whole_range_of_every_parameter_are_served(fleet, seeds, most_tokens):
    def check(seed):
        path, body = random_request(seed, most_tokens)
        try:
            assert_answers(body, client.post(path, json=body))
        except AssertionError as error:
            error.add_note(f"seed {seed}: {path} {str(body)[:2000]}")
            raise

    options = {"base_url": fleet.url, "timeout": DEADLINE_SECONDS, "trust_env": False}
    with httpx.Client(**options) as client, ThreadPoolExecutor(3) as clients:
        list(clients.map(check, seeds))


def test_a_client_that_stops_reading_is_cancelled_and_delays_nobody(fleet):
    body = {"messages": [USER], "stream": True, "logprobs": True, "top_logprobs": 20, "n": 8}
    cancelled, prompt = fleet.metric("requests_total", code="cancelled"), random_prompt(30)
    with socket.create_connection(("127.0.0.1", fleet.port), DEADLINE_SECONDS) as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        stalled.sendall(raw_post("/v1/chat/completions", body | {"ignore_eos": True}))
        assert stalled.recv(12) == b"HTTP/1.1 200"
        assert_greedy(fleet.model, prompt, fleet.complete(prompt, 20, stream=True).tokens)
        until(lambda: fleet.metric("requests_total", code="cancelled") > cancelled, every=0.1)
        fleet.assert_settled()
    assert fleet.complete(random_prompt(CONTEXT_TOKENS - 2), 2).finish_reason == "length"


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(fleet, stream):
    cancelled = fleet.metric("requests_total", code="cancelled")
    call = fleet.send(random_prompt(9, seed=stream), CONTEXT_TOKENS - 9, stream=stream, n=2)
    until(lambda: fleet.view(fleet.decode)["routes"] == 2)
    call.cancel()
    until(lambda: fleet.metric("requests_total", code="cancelled") == cancelled + 1)


def test_many_choices_cost_one_prefill_and_one_handoff(fleet):
    assert_choices_share_their_prompt(fleet)


def test_a_clients_text_reaches_no_log_header_metric_or_admin_page(fleet):
    marker = 'MARKER"}\r\nx-injected: <script>'
    traced = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "MARKER=1"}
    with httpx.Client(base_url=fleet.url, timeout=DEADLINE_SECONDS, trust_env=False) as client:
        body = {"prompt": marker, "user": marker, "cache_salt": marker, "stop": marker}
        refused_by_a_rank = {"structured_outputs": {"grammar": 'start: "MARKER" <nosuch>'}}
        responses = [
            client.post("/v1/completions", json=body | more, headers=traced)
            for more in ({}, {"model": marker}, {"n": marker}, refused_by_a_rank | {"stop": None})
        ]
        assert [response.status_code for response in responses] == [200, 404, 400, 400]
        assert "MARKER" in responses[-1].text
        ids = [response.headers["x-request-id"] for response in responses]
        pages = ["/metrics", "/admin/fleet", "/admin/requests?slowest=2000"]
        pages += [f"/admin/requests/{request_id}" for request_id in ids]
        shown = [client.get(fleet.admin_url + page).text for page in pages]
        assert ids[0] in shown[2]
        assert client.get(
            f"{fleet.admin_url}/admin/requests/{responses[0].json()['id']}"
        ).is_success
    assert "MARKER" not in "".join([*shown, fleet.logs(), *(str(r.headers) for r in responses)])


@pytest.mark.parametrize("examples", [12, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize("mode", GenerationMode, ids=lambda mode: mode.value)
def test_generated_requests_get_answers_that_the_openapi_document_describes(fleet, mode, examples):
    schema = schemathesis.openapi.from_url(f"{fleet.url}/openapi.json")
    checks = [
        not_a_server_error,
        status_code_conformance,
        content_type_conformance,
        response_schema_conformance,
    ]
    statuses = set()
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in operations:
        if mode == GenerationMode.NEGATIVE and operation.method != "post":
            continue

        @settings(
            max_examples=examples,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            if isinstance(case.body, dict) and case.path in DIALECTS:
                _make_servable(case.body)
            response = case.call(timeout=DEADLINE_SECONDS)
            case.validate_response(response, checks=checks)
            statuses.add((case.path, response.status_code))

        send()
    wanted = 200 if mode == GenerationMode.POSITIVE else 400
    assert {("/v1/completions", wanted), ("/v1/chat/completions", wanted)} <= statuses


def _make_servable(body):
    """A random name would stop every request at the door, and a random length take minutes."""
    if isinstance(body.get("model"), str):
        del body["model"]
    for name in ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n"):
        if type(body.get(name)) is int and body[name] > 3:
            body[name] = 3
    for name in ("max_tokens", "max_output_tokens"):
        if body.get(name) is None:
            body[name] = 3
