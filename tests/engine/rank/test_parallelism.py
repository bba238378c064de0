"""Sharded models on real processes and gloo, against `transformers` and against a single rank."""

import pytest

from pd_engine.protocol.commands import Slice, Step
from pd_engine.protocol.errors import Code
from pd_engine.protocol.topology import Shape
from tests.support import checkpoints, families, mixtures, quantizers, reference
from tests.support.rank_pool import RankPool
from tests.support.ranks import ask, generate, runner_for, start, tokens_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool():
    pool = RankPool(4)
    yield pool
    pool.close()


def llama_with_biases():
    return checkpoints.tiny_checkpoint("llama", attention_bias=True)


def olmo2_with_one_kv_head():
    return checkpoints.tiny_checkpoint("olmo2", num_key_value_heads=1)


def name_of(value):
    return f"{value.tensor}x{value.pipeline}" if isinstance(value, Shape) else None


@pytest.mark.parametrize(
    ("checkpoint", "shape"),
    [
        *[(checkpoints.tiny_llama, Shape(*s)) for s in ((2, 1), (3, 1), (4, 1), (1, 2), (1, 3))],
        *[
            (checkpoint, shape)
            for checkpoint in (
                checkpoints.tiny_llama3,
                checkpoints.tiny_qwen2,
                checkpoints.tiny_qwen3,
                checkpoints.tiny_mistral,
                checkpoints.tiny_olmo2,
                checkpoints.tiny_llama_in_several_files,
                llama_with_biases,
            )
            for shape in (Shape(2, 2), Shape(4, 1))
        ],
        (olmo2_with_one_kv_head, Shape(2, 1)),
        *[(checkpoint, Shape(2, 2)) for checkpoint in families.ALL],
        (families.phi4_mini, Shape(4, 1)),
        (mixtures.mixtral, Shape(4, 1)),
        (mixtures.gpt_oss, Shape(4, 1)),
        (mixtures.deepseek_v3, Shape(4, 1)),
    ],
    ids=name_of,
)
def test_a_sharded_family_matches_transformers(pool, checkpoint, shape):
    assert_matches_transformers(pool, shape, checkpoint(), checkpoint())


@pytest.mark.parametrize(
    "pair", [quantizers.gpt_oss_in_mxfp4, quantizers.mixtral_in_activation_order]
)
def test_a_quantized_model_matches_transformers_where_ranks_cut_its_groups(pool, pair):
    assert_matches_transformers(pool, Shape(4, 1), *pair())


def assert_matches_transformers(pool, shape, served, model):
    loaded = pool.load(served, shape)
    assert {report.model for report in loaded} == {start(served).report().model}

    prompts = [reference.random_prompt(length) for length in (1, 17, 100)]
    asked = [ask(prompt, 5, logprobs=0, prompt_logprobs=0) for prompt in prompts]
    answers = generate(pool.step, asked, feed_back=shape.pipeline > 1)
    for prompt, samples in zip(prompts, answers, strict=True):
        reference.assert_greedy(model, prompt, tokens_of(samples))
        tokens = prompt + tokens_of(samples)
        expected = reference.logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        scores = [*samples[0].prompt_logprobs, *(sample.logprobs for sample in samples)]
        assert [score.chosen for score in scores] == pytest.approx(expected.tolist(), abs=1e-3)


def test_seeded_samples_are_those_of_one_rank_and_a_bad_grammar_leaves_the_ranks_in_step(pool):
    model = checkpoints.tiny_llama()
    asked = [ask(reference.random_prompt(20), 12, temperature=1, seed=seed) for seed in range(3)]
    pool.load(model, Shape(3, 1))

    [failure], *answers = generate(pool.step, [ask([5], grammar="start: ("), *asked])

    assert failure.code is Code.INVALID_REQUEST
    assert answers == generate(runner_for(model).step, asked)


def test_a_stage_runs_ahead_of_the_next(pool):
    model = checkpoints.tiny_llama()
    pool.load(model, Shape(1, 2))
    prompts = {number: reference.random_prompt(9, number) for number in (0, 1)}
    steps = [
        Step(n, [Slice(n, 0, prompt, [n], sample=True)], {n: ask(prompt)})
        for n, prompt in prompts.items()
    ]

    for step in steps:  # the second stage has been told nothing yet
        pool.send(0, step)
        assert pool.receive(0).number == step.number
    for step in steps:
        pool.send(1, step)
        token = pool.receive(1).samples[step.number].token
        reference.assert_greedy(model, prompts[step.number], [token])
