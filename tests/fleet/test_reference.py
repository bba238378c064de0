"""The whole path on real weights: prefill, the handoff and decode, against `transformers`."""

from pd_engine.protocol.topology import blocks_for
from tests.support.checkpoints import REAL_MODEL
from tests.support.fleet import running_fleet
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy, prose_prompt

LENGTHS = [1, 2, 15, 16, 17, 31, 32, 33, 47, 48, 49, 127, 128, 129, 513, 1000]
ANSWER_TOKENS = 18
"""More than a block, so that every answer crosses a block's edge."""
BLOCK_BYTES = 16 * 30 * 3 * 2 * 64 * 4
"""Tokens, layers, KV heads, keys and values, head size, float32."""


def test_sixteen_concurrent_requests_equal_transformers_and_leave_nothing_held():
    prompts = [prose_prompt(length) for length in LENGTHS]
    with running_fleet(model=REAL_MODEL, kv_cache_tokens=None) as fleet:
        answers = fleet.complete_all(prompts, ANSWER_TOKENS)

        fleet.assert_settled()
        prefill, decode = fleet.prefill.name, fleet.decode.name
        until(lambda: fleet.metric("computed_prompt_tokens_total", worker=prefill) == sum(LENGTHS))
        until(lambda: fleet.metric("step_seconds_count", worker=decode) >= ANSWER_TOKENS - 1)
        assert fleet.metric("computed_prompt_tokens_total", worker=decode) == 0
        assert fleet.metric("handoffs_total", outcome="committed") == len(LENGTHS)
        blocks = sum(blocks_for(length, 16) for length in LENGTHS)
        assert fleet.metric("handoff_bytes_total") == blocks * BLOCK_BYTES

    for answer in answers:
        assert len(answer.tokens) == ANSWER_TOKENS
        assert_greedy(REAL_MODEL, answer.prompt, answer.tokens, tie=0)
