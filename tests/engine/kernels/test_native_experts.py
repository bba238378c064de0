"""The native kernels of a mixture of experts, against torch and against themselves in other batches."""

import pytest
import torch

from pd_engine.kernels.comparison import ComparedKernels
from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture, MixtureShape
from pd_engine.kernels.expert_options import MAX_CHOSEN, MAX_EXPERTS, Routing
from pd_engine.kernels.interface import Choices, KernelError
from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
from tests.support.expert_checks import check_ties_and_nans, check_unchosen_experts_are_not_read


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=instruction_sets())
def kernels(request, dtype):
    return NativeKernels(request.param, dtype, threads=2)


@pytest.mark.parametrize("name", AWKWARD_MIXTURES)
def test_a_mixture_matches_torch_and_a_token_has_the_same_bits_in_any_batch(kernels, dtype, name):
    mixture, compared = Mixture(AWKWARD_MIXTURES[name], dtype), ComparedKernels(kernels)
    x, packed = mixture.tokens(150), mixture.pack(kernels)

    together = mixture.run(compared, x, mixture.pack(compared))

    assert together.any()
    apart = [mixture.run(kernels, part, packed) for part in x.split([1, 0, 1, 7, 141])]
    assert torch.equal(torch.cat(apart), together)


def test_the_most_experts_and_choices(kernels, dtype):
    routing = Routing(experts=MAX_EXPERTS, chosen=MAX_CHOSEN)
    mixture = Mixture(MixtureShape(routing, range(MAX_EXPERTS), 8, 4), dtype)
    x, choices = mixture.tokens(16), torch.randperm(MAX_EXPERTS).int().view(16, MAX_CHOSEN)
    compared = ComparedKernels(kernels)
    compared.route(compared.router_logits(x, *mixture.router), routing, None)
    compared.experts(x, Choices(choices, torch.rand(choices.shape)), mixture.pack(compared))


def test_ties_and_nans(kernels):
    check_ties_and_nans(kernels)


def test_unchosen_experts_are_not_read(kernels, dtype):
    check_unchosen_experts_are_not_read(kernels, dtype)


@pytest.mark.parametrize("operation", ["router_logits", "route", "experts"])
def test_the_comparison_names_a_wrong_operation(monkeypatch, operation):
    kernels = NativeKernels(instruction_sets()[0], torch.float32, threads=1)
    right = getattr(kernels, operation)
    monkeypatch.setattr(kernels, operation, lambda x, *rest: right(x.flip(1), *rest))
    mixture, compared = Mixture(AWKWARD_MIXTURES["groups"], torch.float32), ComparedKernels(kernels)

    with pytest.raises(KernelError, match=f"`{operation}` is wrong"):
        mixture.run(compared, mixture.tokens(20), mixture.pack(compared))
