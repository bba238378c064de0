"""The published Granite 3.1 1B-A400M against `transformers`. It downloads 2.7 GB, and needs 14 GB."""

import pytest
from huggingface_hub import snapshot_download

from pd_engine.protocol.topology import blocks_for
from tests.support.fleet import running_fleet
from tests.support.reference import assert_greedy, prose_prompt, unload

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LENGTHS = [1, 16, 17, 70]
ANSWER_TOKENS = 18
"""More than a block, so that every answer crosses a block's edge."""
BLOCK_BYTES = 16 * 24 * 8 * 2 * 64 * 4
"""Tokens, layers, KV heads, keys and values, head size, float32."""


def test_granites_experts_give_the_float32_tokens_of_transformers_across_a_handoff(request):
    """Three tensor ranks divide neither the 32 experts nor the 8 KV heads evenly."""
    # The download comes first, so that it does not count against the workers' time to start.
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    prompts = [prose_prompt(length, model=MODEL) for length in LENGTHS]
    shapes = {"prefill": {"tensor_parallel": 3}, "decode": {"pipeline_parallel": 2}}
    with running_fleet(model=MODEL, max_context_tokens=256, **shapes) as fleet:
        answers = fleet.complete_all(prompts, ANSWER_TOKENS)

        fleet.assert_settled()
        assert fleet.metric("handoffs_total", outcome="committed") == len(LENGTHS)
        blocks = sum(blocks_for(length, 16) for length in LENGTHS)
        assert fleet.metric("handoff_bytes_total") == blocks * BLOCK_BYTES

    request.addfinalizer(unload)
    for answer in answers:
        assert len(answer.tokens) == ANSWER_TOKENS
        assert_greedy(MODEL, answer.prompt, answer.tokens, tie=0)
