"""Checks that every implementation of the quantized kernels must pass."""

from dataclasses import replace

import torch

from pd_engine.kernels.comparison import ComparedKernels
from pd_engine.kernels.expert_cases import AWKWARD_MIXTURES, Mixture
from pd_engine.kernels.quantized import Quantized
from pd_engine.kernels.quantized_cases import random_quantized
from pd_engine.kernels.scheme import Code

WHOLE, CUT_AT_WORDS, CUT_ANYWHERE = (256, range(256)), (384, range(64, 296)), (300, range(37, 190))
"""A matrix's inputs, and the columns that a rank holds of them."""


def check_quantized_linear(kernels, dtype, scheme, tokens, outputs, part):
    compared, (inputs, columns) = ComparedKernels(kernels), part
    gate, up = (random_quantized(scheme, outputs, inputs, columns) for _ in range(2))
    x = torch.randn(tokens, len(columns), dtype=dtype)
    compared.linear(x, compared.pack(up), torch.randn(outputs, dtype=dtype))
    compared.gated_linear(x, compared.pack_gated(gate, up))
    vocabulary = compared.pack_vocabulary(up)
    compared.logits(x, vocabulary)
    compared.look_up(torch.zeros(tokens, dtype=torch.int32), vocabulary, dtype)


def check_quantized_experts(kernels, dtype, scheme, tokens, **sizes):
    compared = ComparedKernels(kernels)
    mixture = Mixture(
        replace(AWKWARD_MIXTURES["clamped"], **{"hidden": 72} | sizes, scheme=scheme), dtype
    )
    mixture.run(compared, mixture.tokens(tokens), mixture.pack(compared))


def check_every_code_and_scale(kernels):
    """In float32 they are exact, subnormal ones too."""
    fp8 = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    fp4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    meanings = {
        Code.INT8: (torch.arange(256), torch.arange(-128.0, 128)),
        Code.INT4: (torch.arange(16), torch.arange(-8.0, 8)),
        Code.FP8: (fp8, fp8.view(torch.float8_e4m3fn).float()),
        Code.FP4: (torch.arange(16), torch.tensor([*fp4, *(-value for value in fp4)])),
    }

    def weights(code, codes, scales):
        weight = Quantized(code, codes.byte()[:, None], torch.zeros(1).int(), scales[:, None])
        return kernels.linear(torch.ones(1, 1), kernels.pack(weight))[0]

    for code, (codes, values) in meanings.items():
        assert torch.equal(weights(code, codes, torch.ones(len(codes))), values)
    halves = torch.tensor([0, 6e-8, 3e-5, 6.2e-5, -0.3, 65504])
    for scales in halves.half(), halves.bfloat16(), fp8.view(torch.float8_e4m3fn):
        assert torch.equal(weights(Code.INT4, torch.full(scales.shape, 9), scales), scales.float())
    exponents = torch.arange(1, 255)
    assert torch.equal(
        weights(Code.FP4, torch.full([254], 2), exponents.byte()), 2.0 ** (exponents - 127)
    )
