"""What every implementation of the expert kernels must do, beyond agreeing with torch."""

import torch

from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture
from pd_engine.kernels.expert_options import Routing, Scoring
from pd_engine.kernels.interface import Choices


def check_ties_and_nans(kernels):
    """Saturated scores must not hide the larger logit. A graph's padding may hold anything."""
    routing = Routing(experts=6, chosen=2, scoring=Scoring.SIGMOID, groups=3, chosen_groups=2)
    logits = torch.tensor([[1.0] * 6, [30, 0, 50, 0, 40, 0], [torch.nan] * 6, [-torch.inf] * 6])

    tied, saturated, *spoiled = kernels.route(logits, routing, None).experts.tolist()

    assert (tied, saturated) == ([0, 1], [2, 4])
    for chosen in spoiled:
        assert len(set(chosen)) == 2
        assert set(chosen) <= set(range(6))


def check_unchosen_experts_are_not_read(kernels, dtype):
    """Nor does one token's NaN reach another, and a token with no expert on this rank gets zeros."""
    mixture = Mixture(AWKWARD_MIXTURES["clamped"], dtype)
    x, numbers = mixture.tokens(3), torch.tensor([[2, 0], [4, 3], [0, 4]], dtype=torch.int32)
    choices = Choices(numbers, torch.rand(3, 2))
    expected = kernels.experts(x, choices, mixture.pack(kernels))
    for part in (*mixture.experts[1], x[2]):
        part.fill_(torch.nan)

    out = kernels.experts(x, choices, mixture.pack(kernels))

    assert torch.equal(out[0], expected[0])
    assert out[0].all()
    assert not out[1].any()
    assert out[2].isnan().all()
