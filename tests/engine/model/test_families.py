"""Each family against `transformers`, on one rank. `test_parallelism.py` shards them."""

from array import array

import pytest
import torch

from pd_engine.protocol.commands import Slice, Step
from pd_engine.rank.batch import SequenceTokens, lay_out
from pd_engine.rank.cache import Cache
from tests.support import checkpoints, families, reference
from tests.support.ranks import (
    BLOCK_SIZE,
    ask,
    generate,
    poisoned_cache,
    runner_for,
    start,
    tokens_of,
)


def llama_with_biases():
    return checkpoints.tiny_checkpoint("llama", attention_bias=True)


def olmo2_with_biases():
    return checkpoints.tiny_checkpoint("olmo2", attention_bias=True)


@pytest.mark.parametrize(
    "checkpoint",
    [
        checkpoints.tiny_llama,
        checkpoints.tiny_llama3,
        checkpoints.tiny_qwen2,
        checkpoints.tiny_qwen3,
        checkpoints.tiny_mistral,
        checkpoints.tiny_olmo2,
        checkpoints.tiny_llama_in_several_files,
        llama_with_biases,
        olmo2_with_biases,
        *families.ALL,
    ],
)
def test_a_family_matches_transformers(checkpoint):
    model = checkpoint()
    prompts = [reference.random_prompt(length) for length in (1, 15, 16, 17, 65, 300)]
    asked = [ask(prompt, logprobs=0, prompt_logprobs=0) for prompt in prompts]

    for prompt, samples in zip(prompts, generate(runner_for(model).step, asked), strict=True):
        reference.assert_greedy(model, prompt, tokens_of(samples))
        tokens = prompt + tokens_of(samples)
        expected = reference.logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        scores = [*samples[0].prompt_logprobs, *(sample.logprobs for sample in samples)]
        assert [score.chosen for score in scores] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize("checkpoint", families.ALL)
def test_a_family_continues_from_a_cached_prefix_and_after_a_resume(checkpoint):
    model, prompt = checkpoint(), reference.random_prompt(45)
    startup, expected = start(model), reference.logprobs(model, prompt)[-1]
    runner = startup.runner(poisoned_cache(startup), None)
    assert startup.model.replays

    # A shorter sequence leaves the first two blocks, and the last five tokens count as its answer.
    runner.step(Step(1, [Slice(1, 0, prompt[:32], [7, 3], sample=True)], {1: ask(prompt[:32])}))
    resumed = ask(prompt[:40], generated=prompt[40:], logprobs=0)
    rest = Slice(2, 32, prompt[32:], [7, 3, 5], sample=True)
    sample = runner.step(Step(2, [rest], {2: resumed}, retired=[1])).samples[2]

    assert sample.token == expected.argmax()
    assert sample.logprobs.chosen == pytest.approx(float(expected.max()), abs=1e-3)


def test_the_served_context_chooses_the_long_rope_factors_and_the_fingerprint():
    model = families.phi3_with_64_original_positions()
    short, long, longer = (start(model, max_context_tokens=size) for size in (64, 65, None))
    short_print, long_print, longer_print = (
        startup.report().model.fingerprint for startup in (short, long, longer)
    )
    assert short_print != long_print == longer_print

    for context, length in (64, 56), (None, 70):
        prompt = reference.random_prompt(length)
        runner = runner_for(model, max_context_tokens=context)
        [samples] = generate(runner.step, [ask(prompt, logprobs=0)], chunk=20)
        expected = reference.logprobs(model, prompt + tokens_of(samples))[length - 1 : -1].amax(1)
        assert [s.logprobs.chosen for s in samples] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("model", "prompt"),
    [
        (checkpoints.tiny_qwen3, reference.random_prompt),
        (families.granite, reference.random_prompt),
        (lambda: checkpoints.REAL_MODEL, reference.prose_prompt),
    ],
    ids=["tiny", "granite", "real"],
)
@pytest.mark.slow
def test_bfloat16_stays_as_close_to_float32_as_that_of_transformers(model, prompt):
    model, prompt = model(), prompt(160)
    ours = start(model, dtype="bfloat16").model
    cache = Cache(ours, BLOCK_SIZE, blocks=10)
    tokens, batch = lay_out(
        [SequenceTokens(0, prompt, array("i", range(10)))], BLOCK_SIZE, ours.device
    )
    exact = reference.logprobs(model, prompt)

    def error(logits):
        return float((logits.float().log_softmax(1) - exact).abs().mean())

    with torch.inference_mode():
        our_error = error(ours.logits(ours.forward(tokens, batch, cache.blocks)))
        their_error = error(reference.load(str(model), "bfloat16")(tokens[None].long()).logits[0])
    print(f"mean error of a logprob: ours {our_error:.4f}, transformers {their_error:.4f}")
    # Both are rounding noise, which varies by some percent with the CPU's instructions.
    assert 0 < our_error <= 1.1 * their_error
