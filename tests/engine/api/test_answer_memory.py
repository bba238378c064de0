"""An answer's memory has a bound, which is checked before the work wherever it can be known."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from pd_engine.api.http import limits
from pd_engine.protocol.sampling import Sample
from tests.support.checkpoints import EOS
from tests.support.fleet_waiting import until
from tests.support.scripted_api import events, raw_post, sample

SCORED = {"echo": True, "logprobs": 20, "max_tokens": 1}


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(limits, "SMALL_ANSWER_BYTES", 10_000)
    monkeypatch.setattr(limits, "ANSWER_BYTES", 100_000)
    monkeypatch.setattr(limits, "ALL_ANSWERS_BYTES", 150_000)


@pytest.mark.parametrize(
    "body",
    [
        SCORED | {"prompt": [3] * 4000, "n": 32},
        SCORED | {"prompt": [3] * 4000, "n": 32, "stream": True},
        SCORED | {"prompt": [[3] * 4000] * 32},
        {"n": 128, "logprobs": 20, "max_tokens": 4000, "ignore_eos": True},
        {"prompt": ["a"] * 4, "n": 128, "max_tokens": 4000, "min_tokens": 4000},
    ],
    ids=["choices", "streamed", "prompts", "ignore_eos", "min_tokens"],
)
def test_an_answer_that_is_sure_to_be_too_large_is_refused_before_any_work(api, body):
    api.coordinator.says("")
    response = api.complete(**body)
    assert code_of(response) == (413, "request_too_large")
    assert "the limit is 256 MiB" in response.text
    assert api.coordinator.requests == []


def test_an_answer_that_could_be_too_large_but_is_not_is_served(api):
    api.coordinator.says("short")
    response = api.chat(n=128, logprobs=True, top_logprobs=20, max_tokens=4000)
    assert len(response.json()["choices"]) == 128


def test_the_prompts_text_and_ids_count_once_for_each_choice(api, small_limits):
    api.coordinator.says("")
    for repeated in ({"echo": True}, {"return_token_ids": True}):
        assert api.complete(prompt=[3] * 1000, n=2, **repeated).status_code == 200
        assert api.complete(prompt=[3] * 1000, n=64, **repeated).status_code == 413
    assert api.complete(prompt=[3] * 1000, n=64).status_code == 200


def test_all_prompts_together_and_detokenized_text_have_limits(api, monkeypatch):
    monkeypatch.setattr(limits, "PROMPT_TOKENS", 10)
    monkeypatch.setattr(limits, "DETOKENIZE_BYTES", 10)
    api.coordinator.says("")
    for count, status in ((5, 200), (6, 413)):
        assert api.complete(prompt=[[3] * count] * 2).status_code == status
        assert (
            api.client.post("/detokenize", json={"tokens": [3] * 2 * count}).status_code == status
        )


def test_an_answer_that_outgrows_the_limit_fails_unless_it_is_streamed(api, small_limits):
    api.coordinator.emits([3] * 100)
    body = {"max_tokens": 100, "logprobs": 20}
    assert code_of(api.complete(**body)) == (413, "request_too_large")
    assert api.coordinator.cancelled == api.coordinator.requests

    with ThreadPoolExecutor() as threads:
        api.coordinator.script = lambda request, sink: sink.token(sample(request, 3), 0)
        response = threads.submit(api.complete, stream=True, **body)
        until(lambda: len(api.coordinator.sinks) == 2)
        for _ in range(99):
            api.on_loop(api.coordinator.sinks[1].token, sample(api.coordinator.requests[1], 3), 0)
            api.client.get("/health")
        assert events(response.result())[-1]["choices"][0]["finish_reason"] == "length"


def test_among_large_answers_the_largest_makes_way_and_small_ones_are_untouched(api, small_limits):
    coordinator = api.coordinator

    def start(prompt_tokens):
        count = len(coordinator.requests)
        response = threads.submit(api.complete, **SCORED | {"prompt": [3] * prompt_tokens})
        until(lambda: len(coordinator.requests) > count or response.done())
        return response

    with ThreadPoolExecutor(8) as threads:
        largest, second, small = start(15), start(10), start(1)
        assert code_of(start(15).result()) == (429, "overloaded")
        third = start(5)
        assert code_of(largest.result()) == (429, "overloaded")
        for request, sink in list(zip(coordinator.requests, coordinator.sinks, strict=True))[1:]:
            api.on_loop(sink.token, sample(request, EOS, first=True), 0)
        assert [each.result().status_code for each in (second, small, third)] == [200] * 3
    coordinator.says("")
    assert api.complete(**SCORED | {"prompt": [3] * 15}).status_code == 200


def test_an_answer_counts_until_its_client_has_read_it(api, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_ANSWER_BYTES", limits.MIB)
    api.coordinator.script = lambda _, sink: sink.token(Sample(EOS), 0)
    body = {"prompt": "\0" * 4000, "echo": True, "n": 128}
    assert len(api.complete(**body).json()["choices"]) == 128

    with api.connect() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        stalled.sendall(raw_post("/v1/completions", body))
        assert stalled.recv(12) == b"HTTP/1.1 200"
        monkeypatch.setattr(limits, "ALL_ANSWERS_BYTES", 4 * limits.MIB)
        assert api.complete(**body | {"prompt": "a" * 3000}).status_code == 200
        with stalled.makefile("rb") as rest:
            assert len(rest.read()) < 6 * 4000 * 128


def test_a_running_request_counts_its_body(api, small_limits):
    api.coordinator.says("")
    assert api.complete(user="x" * 20_000).status_code == 200
    assert code_of(api.complete(user="x" * 60_000)) == (413, "request_too_large")
