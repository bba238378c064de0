"""Speculation on real processes. How much a worker proposes depends on timing, but it always tries."""

import pytest

from tests.support.checkpoints import tiny_llama
from tests.support.fleet import running_fleet
from tests.support.fleet_waiting import until
from tests.support.reference import assert_greedy, random_prompt


def proposed(answer):
    details = answer.usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({"tensor_parallel": 2}, {"pipeline_parallel": 2}),
        pytest.param({"pipeline_parallel": 2}, {"tensor_parallel": 3}, marks=pytest.mark.soak),
    ],
    ids=["2x1 to 1x2", "1x2 to 3x1"],
)
def test_a_drafts_kv_crosses_the_handoff(prefill, decode):
    """The model drafts for itself, so one wrong proposal would show that its KV had not arrived."""
    settings = {"speculation": "Draft", "draft_model": tiny_llama(), "verify_checksums": True}
    with running_fleet(prefill, decode, max_batch_tokens=100, **settings) as fleet:
        answers = fleet.complete_all([random_prompt(length) for length in (130, 17, 1, 64)], 40)
        for answer in answers:
            assert_greedy(tiny_llama(), answer.prompt, answer.tokens)
        accepted, rejected = map(sum, zip(*map(proposed, answers), strict=True))
        assert (accepted > 0, rejected) == (True, 0)
        fleet.assert_settled()
        until(lambda: fleet.metric("proposed_tokens_total", outcome="accepted") == accepted)
        shown = {"method": "Draft", "acceptedTokens": accepted, "rejectedTokens": 0}
        assert fleet.view(fleet.decode)["speculation"] == shown


def test_a_stop_string_cuts_a_run_of_accepted_tokens():
    with running_fleet([], speculation="Ngram", disaggregation="Adaptive") as fleet:
        repeated = {"logit_bias": {"70": 100}}
        whole = fleet.complete([70] * 8, 30, **repeated)
        assert (whole.tokens, proposed(whole)[0] > 0) == ([70] * 30, True)
        letter = whole.text[0]
        for length in range(5, 11):
            cut = fleet.complete([70] * 8, 30, stop=letter * length, stream=True, **repeated)
            assert (cut.text, cut.usage["completion_tokens"]) == ("", length)
        fleet.assert_settled()
