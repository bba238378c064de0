"""The published SmolLM3-3B in bfloat16. It downloads 6 GB and needs about 16 GB of memory."""

from collections import Counter

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from tests.support.fleet import running_fleet
from tests.support.reference import prose_prompt

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolLM3-3B"
LENGTHS, ANSWER_TOKENS = [17, 33], 24


def ids_by_text():
    """The API names a token by its text, which some tokens share. Those are left out."""
    tokenizer = Tokenizer.from_pretrained(MODEL)
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())], False)
    counts = Counter(texts)
    return {text: token for token, text in enumerate(texts) if counts[text] == 1}


def logprobs_of(model, answers, likeliest):
    """Of the tokens that the fleet found likeliest, at each place in each answer."""
    rows = []
    for answer in answers:
        tokens = torch.tensor([answer.prompt + answer.tokens[:-1]])
        with torch.no_grad():
            rows.append(model(tokens, logits_to_keep=ANSWER_TOKENS, use_cache=False).logits[0])
    return torch.cat(rows).float().log_softmax(1)[likeliest]


def widen_layer_by_layer(model):
    """The weights are stored in bfloat16, so this computes as float32 does, in half the memory."""
    for module in model.model.embed_tokens, model.model.norm, model.lm_head:
        module.float()
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda layer, *_: layer.float() and None)
        layer.register_forward_hook(lambda layer, *_: layer.bfloat16() and None)
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32


def test_bfloat16_across_a_handoff_stays_as_close_to_float32_as_that_of_transformers():
    # The download comes first, so that it does not count against the workers' time to start.
    snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    prompts = [prose_prompt(length, model=MODEL) for length in LENGTHS]
    shapes = {"prefill": {"tensor_parallel": 2}, "decode": {"pipeline_parallel": 2}}
    sizes = {"kv_cache_tokens": 512, "max_context_tokens": 256, "max_batch_tokens": 32}
    with running_fleet(model=MODEL, dtype="bfloat16", **shapes, **sizes) as fleet:
        answers = fleet.complete_all(prompts, ANSWER_TOKENS, stream=False, logprobs=20)
        assert fleet.metric("handoffs_total", outcome="committed") == len(LENGTHS)

    tops = [top for a in answers for top in a.events[0]["choices"][0]["logprobs"]["top_logprobs"]]
    ids = ids_by_text()
    found = [(row, ids[t], top[t]) for row, top in enumerate(tops) for t in top if t in ids]
    rows, tokens, ours = map(torch.tensor, zip(*found, strict=True))
    likeliest = rows, tokens
    assert len(ours) > 15 * len(LENGTHS) * ANSWER_TOKENS
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16").eval()
    theirs = logprobs_of(model, answers, likeliest)
    widen_layer_by_layer(model)
    exact = logprobs_of(model, answers, likeliest)

    our_error, their_error = (float((each - exact).abs().mean()) for each in (ours, theirs))
    print(f"mean error of a logprob: ours {our_error:.4f}, transformers {their_error:.4f}")
    assert 0 < our_error <= their_error
