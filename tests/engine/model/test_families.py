"""Each family against `transformers`, on one rank. `test_parallelism.py` shards them."""

import pytest
import torch

from tests.support import checkpoints, reference
from tests.support.ranks import ask, generate, runner_for, tokens_of


def llama_with_biases():
    return checkpoints.tiny_checkpoint("llama", attention_bias=True)


@pytest.mark.parametrize(
    "checkpoint",
    [
        checkpoints.tiny_llama,
        checkpoints.tiny_llama3,
        checkpoints.tiny_qwen2,
        checkpoints.tiny_qwen3,
        checkpoints.tiny_mistral,
        checkpoints.tiny_llama_in_several_files,
        llama_with_biases,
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


def test_a_window_that_covers_the_context_changes_nothing():
    model = checkpoints.tiny_checkpoint("mistral", sliding_window=48)
    prompt = reference.random_prompt(40)
    [samples] = generate(runner_for(model, max_context_tokens=48).step, [ask(prompt)])
    reference.assert_greedy(model, prompt, tokens_of(samples))


@pytest.mark.parametrize(
    "model", [checkpoints.tiny_qwen3, lambda: checkpoints.REAL_MODEL], ids=["tiny", "real"]
)
def test_bfloat16_stays_as_close_to_float32_as_that_of_transformers(model):
    model, top = model(), 20
    prompt = reference.random_prompt(96)
    exact = reference.logprobs(model, prompt)[:-1]
    with torch.inference_mode():
        theirs = reference.load(str(model), "bfloat16")(torch.tensor([prompt])).logits[0, :-1]

    runner = runner_for(model, dtype="bfloat16")
    [[sample]] = generate(runner.step, [ask(prompt, 1, prompt_logprobs=top)])
    tokens = torch.tensor([[token for token, _ in row.top] for row in sample.prompt_logprobs])
    ours = torch.tensor([[value for _, value in row.top] for row in sample.prompt_logprobs])

    def error(logprobs):
        return (logprobs - exact.gather(1, tokens)).square().mean().sqrt()

    # Both errors are rounding noise, and a mean of 1,900 draws of it varies by some percent.
    assert 0 < error(ours) <= 1.1 * error(theirs.float().log_softmax(1).gather(1, tokens))
