"""The published OLMo 2 1B against `transformers`. It downloads 3 GB and needs about 13 GB of memory."""

import pytest
from huggingface_hub import snapshot_download

from pd_engine.protocol.topology import blocks_for
from tests.support.fleet import running_fleet
from tests.support.reference import assert_greedy, prose_prompt, unload

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

MODEL = "allenai/OLMo-2-0425-1B-Instruct"
LENGTHS = [1, 16, 17, 70]
ANSWER_TOKENS = 18
"""More than a block, so that every answer crosses a block's edge."""
BLOCK_BYTES = 16 * 16 * 16 * 2 * 128 * 4
"""Tokens, layers, KV heads, keys and values, head size, float32."""


def test_olmo2_gives_the_float32_tokens_of_transformers_across_a_handoff(request):
    # The download comes first, so that it does not count against the workers' time to start.
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    prompts = [prose_prompt(length, model=MODEL) for length in LENGTHS]
    with running_fleet(model=MODEL, kv_cache_tokens=None, prefill={"tensor_parallel": 2}) as fleet:
        answers = fleet.complete_all(prompts, ANSWER_TOKENS)

        fleet.assert_settled()
        assert fleet.metric("handoffs_total", outcome="committed") == len(LENGTHS)
        blocks = sum(blocks_for(length, 16) for length in LENGTHS)
        assert fleet.metric("handoff_bytes_total") == blocks * BLOCK_BYTES

    request.addfinalizer(unload)
    for answer in answers:
        assert len(answer.tokens) == ANSWER_TOKENS
        assert_greedy(MODEL, answer.prompt, answer.tokens, tie=0)
