"""Handoffs between workers of unequal shapes, under concurrent load, against `transformers`."""

import httpx
import pytest

from pd_engine.protocol.topology import blocks_for
from tests.support import families, mixtures, quantizers
from tests.support.checkpoints import REAL_MODEL, tiny_llama, tiny_qwen3
from tests.support.fleet import running_fleet
from tests.support.fp8_cache import assert_rounded_as_fp8
from tests.support.ranks import ask, generate, runner_for
from tests.support.reference import assert_greedy, prose_prompt, random_prompt
from tests.support.up import DEADLINE_SECONDS, Up

LENGTHS = [1, 15, 16, 17, 33, 64, 130, 300]
ANSWER_TOKENS = 18

shapes = pytest.mark.parametrize(
    ("prefill", "decode"),
    [("2x1", "1x2"), ("1x2", "2x1"), ("3x1", "1x1"), ("1x1", "4x1"), ("2x2", "3x1")],
)


def worker(shape):
    tensor, pipeline = map(int, shape.split("x"))
    return {"tensor_parallel": tensor, "pipeline_parallel": pipeline}


def answers_between(prefill, decode, prompts, **settings):
    # Small steps, so that prompts span chunks and a pipeline has several batches in flight.
    with running_fleet(worker(prefill), worker(decode), max_batch_tokens=100, **settings) as fleet:
        answers = fleet.complete_all(prompts, ANSWER_TOKENS)
        fleet.assert_settled()
        assert fleet.metric("handoffs_total", outcome="committed") == len(prompts)
    assert {len(answer.tokens) for answer in answers} == {ANSWER_TOKENS}
    return answers


@shapes
def test_the_tiny_model_equals_transformers(prefill, decode):
    prompts = [random_prompt(length) for length in LENGTHS]
    for answer in answers_between(prefill, decode, prompts, verify_checksums=True):
        assert_greedy(tiny_llama(), answer.prompt, answer.tokens)


def test_a_quantized_model_crosses_a_handoff_whose_ranks_cut_its_groups():
    stored, read = quantizers.mixtral_in_activation_order()
    prompts = [random_prompt(length) for length in (1, 17, 130)]
    for answer in answers_between("2x1", "1x1", prompts, model=stored):
        assert_greedy(read, answer.prompt, answer.tokens)


@pytest.mark.soak
def test_a_manifest_rounds_the_real_model_alike_in_unequal_pools(tmp_path):
    model, prompt = {"name": REAL_MODEL, "dtype": "float32", "quantize": "Int4"}, prose_prompt(130)
    pools = {"prefill": {"tensorParallel": 2}, "decode": {"pipelineParallel": 2}}
    spec = {name: pool | {"kvCacheTokens": 8192} for name, pool in pools.items()}
    spec |= {"model": model, "timeouts": {"peerSeconds": 30}}
    body = {"model": "chat", "prompt": prompt, "temperature": 0, "logprobs": 0, "max_tokens": 8}
    with Up(tmp_path, spec, env={"OMP_NUM_THREADS": "1"}) as up:
        answer = httpx.post(f"{up.url}/v1/completions", json=body, timeout=DEADLINE_SECONDS)

    alone = runner_for(REAL_MODEL, dtype="float32", quantize="Int4")
    [samples] = generate(alone.step, [ask(prompt, logprobs=0)])
    expected = [sample.logprobs.chosen for sample in samples]
    found = answer.json()["choices"][0]["logprobs"]["token_logprobs"]
    assert found == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("checkpoint", "token_bytes", "prefill", "decode"),
    [
        (mixtures.deepseek_v3, 3 * (40 + 12), "1x2", "2x1"),
        pytest.param(mixtures.deepseek_v3, 3 * (40 + 12), "2x1", "3x1", marks=pytest.mark.soak),
        pytest.param(tiny_llama, 3 * 3 * 2 * 32, "2x1", "1x2", marks=pytest.mark.soak),
    ],
)
def test_an_fp8_cache_moves_one_byte_a_number_and_of_latent_attention_only_the_latent(
    checkpoint, token_bytes, prefill, decode
):
    lengths = [15, 16, 17, 20, 33]
    settings = {"model": checkpoint(), "kv_cache_dtype": "fp8", "verify_checksums": True}
    with running_fleet(worker(prefill), worker(decode), max_batch_tokens=24, **settings) as fleet:
        answers = fleet.complete_all(map(random_prompt, lengths), 6, stream=False, logprobs=0)
        fleet.assert_settled()
        blocks = sum(blocks_for(length, 16) for length in lengths)
        assert fleet.metric("handoff_bytes_total") == blocks * 16 * token_bytes

    scored = [
        (each.prompt + each.tokens, each.events[0]["choices"][0]["logprobs"]["token_logprobs"][1:])
        for each in answers
    ]
    assert_rounded_as_fp8(checkpoint(), scored)


def test_a_manifest_turns_yarn_on_in_both_pools(tmp_path):
    model = {"name": str(tiny_qwen3()), "configOverrides": {"rope_parameters": families.YARN}}
    pool, prompt = {"kvCacheTokens": 1024}, random_prompt(130)
    spec = {"model": model, "prefill": pool, "decode": pool, "timeouts": {"peerSeconds": 30}}
    body = {"model": "chat", "prompt": prompt, "temperature": 0, "return_token_ids": True}
    with Up(tmp_path, spec, env={"OMP_NUM_THREADS": "1"}) as up:
        answer = httpx.post(f"{up.url}/v1/completions", json=body, timeout=DEADLINE_SECONDS)
    assert_greedy(families.qwen3_with_yarn(), prompt, answer.json()["choices"][0]["token_ids"])


@pytest.mark.soak
@pytest.mark.parametrize("checkpoint", families.ALL)
def test_each_family_equals_transformers(checkpoint):
    prompts = [random_prompt(length) for length in LENGTHS]
    for answer in answers_between("2x1", "1x2", prompts, model=checkpoint()):
        assert_greedy(checkpoint(), answer.prompt, answer.tokens)


@pytest.mark.soak
@shapes
def test_the_real_model_equals_transformers(prefill, decode):
    prompts = [prose_prompt(length) for length in LENGTHS]
    for answer in answers_between(prefill, decode, prompts, model=REAL_MODEL):
        assert_greedy(REAL_MODEL, answer.prompt, answer.tokens, tie=0)
