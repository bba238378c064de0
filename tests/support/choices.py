"""Checks, on a real fleet, that the choices of a request share their prompt's work."""

import pytest

from tests.support.reference import assert_greedy, logprobs, random_prompt

BLOCK = 16


def choices_of(fleet, prompt, max_tokens, **parameters):
    answer = fleet.complete(prompt, max_tokens, **parameters)
    return answer.events[0]["choices"]


def work_of(fleet, ask):
    """Returns what `ask` did, the tokens that workers computed of prompts, and the handoffs."""

    def totals():
        fleet.assert_settled()
        asked = fleet.metric("tokens_total", kind="prompt")
        computed = asked - fleet.metric("prefix_cache_hit_tokens_total")
        return computed, fleet.metric("handoffs_total", outcome="committed")

    before, result, after = totals(), ask(), totals()
    return result, after[0] - before[0], after[1] - before[1]


def assert_choices_share_their_prompt(fleet):
    prompt = random_prompt(1000, seed="choices")
    tail = len(prompt) % BLOCK
    choices, computed, handoffs = work_of(fleet, lambda: choices_of(fleet, prompt, 6, n=16))
    assert (computed, handoffs) == (len(prompt) + 15 * tail, 1)
    for tokens in {tuple(choice["token_ids"]) for choice in choices}:
        assert_greedy(fleet.model, prompt, tokens)

    scored = random_prompt(200, seed="choices")
    asked = {"n": 4, "echo": True, "logprobs": 2, "temperature": 1, "seed": 3}
    choices, computed, handoffs = work_of(fleet, lambda: choices_of(fleet, scored, 6, **asked))
    assert (computed, handoffs) == (len(scored) + 3 * (len(scored) % BLOCK), 1)
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 4
    for choice in choices:
        tokens = scored + choice["token_ids"]
        expected = logprobs(fleet.model, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
