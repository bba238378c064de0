"""The stand-in that the other tests use says nothing that the real vLLM does not."""

import json

import httpx
import msgspec
import pytest

from pd_engine.protocol.sampling import Sampling, SequenceData
from pd_engine.vllm import wire
from tests.support.reference import random_prompt
from tests.support.vllm import VllmUp, vllm_url

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]
DATA = SequenceData(random_prompt(40), [], Sampling(max_tokens=3, logprobs=1))


def conversation(up):
    """By name, the status and the documents of each answer that the adapter relies on."""
    prefill, decode = (vllm_url(up.workers(role)[0]) for role in ("prefill", "decode"))
    said = {}

    def call(name, url, body=None):
        content = None if body is None else msgspec.json.encode(body)
        headers = {"content-type": "application/json"}
        reply = httpx.request(
            "POST" if body else "GET", url, content=content, headers=headers, timeout=60
        )
        lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if line]
        said[name] = [reply.status_code, *(x if x == "[DONE]" else json.loads(x) for x in lines)]
        return said[name]

    def export(number):
        _, document = call("prefill", prefill + wire.GENERATE, wire.prefill(number, DATA, number))
        return json.dumps(document["kv_transfer_params"]).encode()

    for path in "/health", "/version", "/v1/models":
        call(path, decode + path)
    call("import", decode + wire.GENERATE, wire.generation(1, DATA, 1, export(1)))
    call("release", decode + wire.COMPLETIONS, wire.release(export(2)))
    call("canary", prefill + wire.GENERATE, wire.canary(98))
    nothing = SequenceData([5], [], Sampling(max_tokens=0))
    call("refusal", decode + wire.GENERATE, wire.generation(3, nothing, 0, None))
    up.wait_until_empty()
    metrics = wire.Metrics(httpx.get(f"{decode}/metrics").text)
    assert metrics.progress[0] > 0 and metrics.cache_size() == (32, 512)
    return said


def assert_within(ours, theirs, where):
    """Every key of the stand-in's is in vLLM's, with the same type, or null."""
    if isinstance(ours, dict):
        for key, value in ours.items():
            assert key in theirs, f"{where}.{key}"
            assert_within(value, theirs[key], f"{where}.{key}")
    elif isinstance(ours, list):
        assert_within(ours[0], theirs[0], f"{where}[0]")
    else:
        assert ours is None or type(ours) is type(theirs), where


def test_its_answers_are_within_the_real_ones(tmp_path_factory):
    said = []
    for real in False, True:
        with VllmUp(
            tmp_path_factory.mktemp("vllm"), {"timeouts": {"peerSeconds": 30}}, real=real
        ) as up:
            said.append(conversation(up))
    for name, (status, *documents) in said[0].items():
        real_status, *real_documents = said[1][name]
        assert (name, status, documents[-1:] == ["[DONE]"]) == (
            name,
            real_status,
            real_documents[-1:] == ["[DONE]"],
        )
        if documents:
            assert_within(documents[0], real_documents[0], name)


def test_a_failure_to_start_has_the_same_last_words_and_one_in_the_engine_has_its_cause(tmp_path):
    with VllmUp(
        tmp_path, {"engine": {"args": ["--no-such-flag"]}, "prefill": {"replicas": 0}}, wait=False
    ) as up:
        up.wait_for_output("vLLM exited with 2: error: unrecognized arguments: --no-such-flag")
        up.apply(
            {"engine": {"args": ["--enforce-eager"]}, "decode": {"kvCacheTokens": 64}}, wait=False
        )
        up.wait_for_output("vLLM exited with 1: ValueError: To serve at least one request")
