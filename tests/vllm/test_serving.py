"""Real vLLM workers, with KV handed over by its NixlConnector."""

import itertools
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from pd_engine.checkpoint.files import locate
from pd_engine.models.config import parse_config
from pd_engine.protocol.errors import FatalError
from tests.support import reference
from tests.support.checkpoints import REAL_MODEL, tiny_llama
from tests.support.reference import assert_greedy, prose_prompt, random_prompt
from tests.support.vllm import VllmUp, vllm_url

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]
PATIENT = {"timeouts": {"peerSeconds": 30}}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def transferred_tokens(up):
    text = httpx.get(f"{vllm_url(up.workers('decode')[0])}/metrics").text
    [line] = [x for x in text.splitlines() if x.startswith("vllm:external_prefix_cache_hits_total")]
    return float(line.split()[-1])


class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def up(tmp_path_factory):
        with VllmUp(
            tmp_path_factory.mktemp("vllm"), {"model": {"name": REAL_MODEL}} | PATIENT
        ) as up:
            yield up

    def test_it_gives_the_float32_tokens_across_a_handoff(self, up):
        prompts, before = [prose_prompt(n) for n in (1, 31, 32, 33, 200)], transferred_tokens(up)
        for answer in [call.result() for call in [up.send(prompt, 16) for prompt in prompts]]:
            assert (answer.code, len(answer.tokens)) == ("ok", 16)
            assert_greedy(REAL_MODEL, answer.prompt, answer.tokens)
            assert "committed" in up.events(answer)
        assert transferred_tokens(up) - before == sum(map(len, prompts))
        again = up.complete(prompts[-1], 2)
        assert again.usage["prompt_tokens_details"]["cached_tokens"] == 192

    def test_logprobs_are_the_references(self, up):
        prompt = prose_prompt(20)
        answer = up.complete(
            prompt, 3, logprobs=2, temperature=2, seed=1
        )  # It draws unlikely ones.
        scores = [
            c["logprobs"] for event in answer.events for c in event["choices"] if c["logprobs"]
        ]
        expected = reference.logprobs(REAL_MODEL, prompt + answer.tokens[:-1])[-3:].topk(2).values
        tops = [
            sorted(top.values(), reverse=True)[:2]
            for each in scores
            for top in each["top_logprobs"]
        ]
        assert tops == [pytest.approx(row, abs=1e-3) for row in expected.tolist()]

    def test_every_dialect_and_a_schema(self, up):
        ours = openai.OpenAI(base_url=f"{up.url}/v1", api_key="none", max_retries=0)
        asked = {"model": "model", "temperature": 0}
        chat = ours.chat.completions.create(messages=QUESTION, max_tokens=40, **asked).choices[0]
        assert ("Paris" in chat.message.content, chat.finish_reason) == (True, "stop")
        response = ours.responses.create(input=QUESTION, max_output_tokens=40, **asked)
        theirs = anthropic.Anthropic(base_url=up.url, api_key="none", max_retries=0)
        message = theirs.messages.create(
            model="model", messages=QUESTION, max_tokens=40, extra_body={"temperature": 0}
        )
        assert response.output_text == message.content[0].text == chat.message.content

        schema = {
            "type": "object",
            "properties": {"sure": {"type": "boolean"}},
            "required": ["sure"],
        }
        wanted = {
            "type": "json_schema",
            "json_schema": {"name": "it", "schema": schema, "strict": True},
        }
        schema["additionalProperties"] = False
        shaped = ours.chat.completions.create(messages=QUESTION, response_format=wanted, **asked)
        assert json.loads(shaped.choices[0].message.content).keys() == {"sure"}

    def test_sampling_parameters_take_effect(self, up):
        prompt = prose_prompt(40)
        body = {"model": "model", "prompt": prompt, "n": 3, "seed": 5, "max_tokens": 8}
        first, second = (
            [
                c["text"]
                for c in httpx.post(f"{up.url}/v1/completions", json=body, timeout=60).json()[
                    "choices"
                ]
            ]
            for _ in range(2)
        )
        assert first == second and len(set(first)) == 3
        assert up.complete(prompt, 3, logit_bias={"700": 100}).tokens == [700] * 3
        stops = {"logit_bias": {"700": 100}, "stop_token_ids": [700], "min_tokens": 4}
        stopped = up.complete(prompt, 9, **stops)
        assert (len(stopped.tokens), stopped.finish_reason) == (5, "stop")
        assert up.send(prompt, 2, echo=True, logprobs=1).result().status == 400


def test_a_model_that_our_engine_refuses(tmp_path):
    model = "openai-community/gpt2"
    with pytest.raises(FatalError, match=r"spec\.engine\.name to Vllm"):
        parse_config(locate(model).config())
    with VllmUp(
        tmp_path, {"model": {"name": model}, "decode": {"kvCacheTokens": None}} | PATIENT
    ) as up:
        for length in 5, 150:
            answer = up.complete(prose_prompt(length, model=model), 16)
            assert_greedy(model, answer.prompt, answer.tokens, tie=1e-3)
        assert transferred_tokens(up) == 155


def test_200_cancels_at_random_moments_leave_vllms_caches_empty(tmp_path):
    """The moments follow the machine's speed: about half come before the first token."""
    longest_wait = 0.25

    def cancel(seed):
        nonlocal longest_wait
        chance = random.Random(seed)
        call = up.send(random_prompt(chance.randint(1, 600), seed), 200)
        time.sleep(chance.uniform(0, longest_wait))
        answer = call.cancel()
        longest_wait *= 1.1 ** (-1 if answer.tokens else 1)
        return answer

    # The lease is so long that it cannot be what frees an export.
    with VllmUp(tmp_path, {"timeouts": {"peerSeconds": 30, "transferSeconds": 600}}) as up:
        up.complete(random_prompt(40), 2)
        with ThreadPoolExecutor(3) as clients:
            answers = list(clients.map(cancel, range(200)))
        assert 20 < sum(bool(answer.tokens) for answer in answers) < 180
        up.wait_until_empty()
        assert_greedy(tiny_llama(), random_prompt(90), up.complete(random_prompt(90), 8).tokens)


def test_a_rollout_to_vllm_and_back_fails_no_request(tmp_path):
    answers, stop = [], threading.Event()

    def client(first):
        for length in itertools.cycle(range(first, 100, 20)):
            if stop.wait(0.2):
                return
            answers.append(up.send(random_prompt(length), 24).result())

    with (
        VllmUp(tmp_path, {"engine": {"name": "Native"}} | PATIENT) as up,
        ThreadPoolExecutor() as pool,
    ):
        clients = [pool.submit(client, first) for first in (10, 20)]
        try:
            for name in "Vllm", "Native":
                up.apply({"engine": {"name": name}})
                assert {w["engine"].startswith("vLLM") for w in up.workers()} == {name == "Vllm"}
                up.wait_until(lambda count=len(answers): len(answers) > count + 6)  # noqa: B008
        finally:
            stop.set()
        for each in clients:
            each.result()
    assert {(answer.code, len(answer.tokens)) for answer in answers} == {("ok", 24)}
    for answer in answers:
        assert_greedy(tiny_llama(), answer.prompt, answer.tokens)
