"""The native kernels for quantized weights, in every instruction set that this CPU has."""

from dataclasses import replace

import pytest
import torch

from pd_engine.kernels.native import DTYPES, NativeKernels, instruction_sets
from pd_engine.kernels.quantized_cases import SCHEMES, random_quantized
from tests.support.quantized_checks import (
    CUT_ANYWHERE,
    CUT_AT_WORDS,
    WHOLE,
    check_every_code_and_scale,
    check_quantized_experts,
    check_quantized_linear,
)

schemes = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=instruction_sets())
def kernels(request, dtype):
    return NativeKernels(request.param, dtype, threads=4)


@schemes
def test_each_scheme_matches_torch_wherever_a_rank_cuts_it(kernels, dtype, scheme):
    for part in WHOLE, CUT_AT_WORDS, CUT_ANYWHERE:
        for tokens, outputs in (1, 70), (13, 33):
            check_quantized_linear(kernels, dtype, scheme, tokens, outputs, part)
    for tokens in 1, 20:
        check_quantized_experts(kernels, dtype, scheme, tokens)
        check_quantized_experts(kernels, dtype, scheme, tokens, hidden=96, width=64)


def test_a_weight_that_is_packed_in_several_parts_matches_torch(kernels, dtype):
    check_quantized_linear(kernels, dtype, SCHEMES["NVFP4"], 2, 2100, WHOLE)


@schemes
def test_a_tokens_bits_do_not_depend_on_its_batch(kernels, dtype, scheme):
    for inputs, columns in WHOLE, CUT_AT_WORDS, CUT_ANYWHERE:
        weight = kernels.pack(random_quantized(scheme, 40, inputs, columns))
        x = torch.randn(230, len(columns), dtype=dtype)
        together = kernels.linear(x, weight)
        for count in *range(1, 10), 13:
            assert torch.equal(kernels.linear(x[-count:], weight), together[-count:])


@pytest.mark.parametrize("instructions", instruction_sets())
@pytest.mark.parametrize("name", ["int4", "AWQ", "int8"])
@pytest.mark.parametrize("pack", [NativeKernels.pack, NativeKernels.pack_vocabulary])
def test_integer_codes_multiply_activations_that_are_rounded_by_block(instructions, name, pack):
    kernels = NativeKernels(instructions, torch.bfloat16, threads=2)
    in_bytes = instructions.endswith(("-vnni", "-bf16")) and pack is NativeKernels.pack
    top = 32767 if name == "int8" and not in_bytes else 127
    torch.manual_seed(0)
    weight, x = random_quantized(SCHEMES[name], 40, 256), (torch.randn(9, 256) ** 3).bfloat16()
    weight.codes[0], weight.codes[1], x[0], x[1] = 2**weight.code.bits - 1, 0, 1, -1  # no overflow
    x[2, :32] = 0
    blocks = x.double().unflatten(1, (-1, 32))
    peaks = blocks.abs().amax(2, keepdim=True).clamp(min=1e-30)
    rounded = ((blocks * (top / peaks).float()).round() * peaks / top).flatten(1)
    expected = (rounded @ weight.float().double().T).float()
    logits = kernels.logits(x, pack(kernels, weight))
    torch.testing.assert_close(logits, expected, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("name", ["int4", "int8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_token_alone(kernels, dtype, name, bad):
    x = torch.randn(3, 64, dtype=dtype)
    x[1, 37] = bad
    out = kernels.linear(x, kernels.pack(random_quantized(SCHEMES[name], 8, 64)))
    assert out.isfinite().sum(1).tolist() == [8, 0, 8]


def test_padding_reads_nothing_of_the_next_token(kernels, dtype):
    weight = kernels.pack(random_quantized(SCHEMES["int4"], 8, 34))
    x = torch.randn(2, 34, dtype=dtype)
    x[1] = torch.nan
    assert kernels.linear(x, weight)[0].isfinite().all()


@pytest.mark.parametrize("instructions", instruction_sets())
def test_every_code_and_scale_has_its_value(instructions):
    check_every_code_and_scale(NativeKernels(instructions, torch.float32, threads=1))


@schemes
def test_a_packed_weight_takes_what_its_scheme_says(kernels, scheme):
    packed = kernels.pack(random_quantized(scheme, 512, 1024))
    assert 1 <= packed.data.nbytes / scheme.nbytes(512, 1024, range(1024)) < 1.04


def test_a_weight_that_would_lead_c_astray_is_refused(kernels):
    weight = random_quantized(SCHEMES["int4"], 8, 64)
    with pytest.raises(ValueError, match="must name one of 2 groups"):
        kernels.pack(replace(weight, groups=weight.groups + 1))
    with pytest.raises(ValueError, match="must be quantized alike"):
        kernels.pack_gated(weight, random_quantized(SCHEMES["int8"], 8, 64))
