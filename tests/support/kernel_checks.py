"""Holds any implementation of the kernels to the torch one, run in float32 on the same inputs."""

import torch
import torch.nn.functional as F

from pd_engine.kernels.cases import AttentionShape, attention_case
from pd_engine.kernels.interface import FP8
from pd_engine.kernels.portable import TorchKernels

TORCH = TorchKernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2, FP8: 0}


def assert_close(actual, expected):
    """Compares with a float32 result, within what the dtype of `actual` can hold."""
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(
        actual.float(), expected.float(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def check_linear(kernels, dtype, tokens, outputs, inputs):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, inputs, dtype=dtype)
    gate, up = torch.randn(2, outputs, inputs, dtype=dtype) / inputs**0.5
    bias = torch.randn(outputs, dtype=dtype)
    packed, plain = kernels.pack(up), TORCH.linear(x.float(), up.float())
    assert_close(kernels.linear(x, packed), plain)
    assert_close(kernels.linear(x, packed, bias), plain + bias)
    gated = TORCH.gated_linear(x.float(), torch.cat([gate, up]).float())
    assert_close(kernels.gated_linear(x, kernels.pack_gated(gate, up)), gated)
    gated = F.gelu(x.float() @ gate.float().T, approximate="tanh") * plain
    assert_close(kernels.gated_linear(x, kernels.pack_gated(gate, up), gelu=True), gated)


def check_linear_heads(kernels, dtype, tokens, heads, outputs, inputs, kept):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, heads + 1, inputs + kept, dtype=dtype)[:, 1:]
    weight = torch.randn(heads, inputs, outputs, dtype=dtype).mT / inputs**0.5
    out = kernels.linear_heads(x, kernels.pack_heads(weight))
    expected = torch.einsum("thi,hoi->tho", x[..., :inputs].float(), weight.float())
    assert_close(out, torch.cat([expected, x[..., inputs:]], dim=2))


def check_fp8_numbers(kernels, dtype):
    """Every 16-bit number is stored as torch rounds it, and every FP8 number is read as it is."""
    narrow = torch.float16 if dtype == torch.float16 else torch.bfloat16
    numbers = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow).to(dtype)
    cache, slots = torch.zeros(1, 1, 1, 64, 1024, dtype=FP8), torch.arange(64, dtype=torch.int32)
    kernels.store(numbers.view(64, 1, 1024), None, cache, slots)
    expected = numbers.float().clamp(-448, 448).to(FP8).float()
    torch.testing.assert_close(cache.float().flatten(), expected, rtol=0, atol=0, equal_nan=True)

    # A token that sees only itself gets its own value.
    case = attention_case([(0, 1)], dtype, AttentionShape(1, 1, 256, 1, fp8=True))
    codes, cache = torch.arange(256, dtype=torch.uint8).view(FP8), case.filled_cache()
    cache[case.batch.slots[0], 0, 1, 0] = codes
    out = kernels.attend(case.queries, cache, case.batch, case.scale)
    torch.testing.assert_close(out[0].float(), codes.float(), rtol=0, atol=0, equal_nan=True)


def check_norms(kernels, dtype, shape):
    torch.manual_seed(0)
    x, residual = torch.randn(2, *shape, dtype=dtype)
    weight = torch.randn(shape[-1], dtype=dtype)
    assert_close(kernels.rms_norm(x, weight, 0.1), TORCH.rms_norm(x.float(), weight.float(), 0.1))
    wide = 1 + weight.float() / 1000
    assert_close(kernels.rms_norm(x, wide, 0.1), TORCH.rms_norm(x.float(), wide, 0.1))

    strided = torch.stack([residual, residual], dim=-1)[..., 0]
    total = residual.to(torch.float32, copy=True)
    expected = TORCH.add_rms_norm(x.float(), total, weight.float(), 0.1)
    for target in (residual, strided):
        assert_close(kernels.add_rms_norm(x, target, weight, 0.1), expected)
        assert_close(target, total)

    expected = residual.float() + x.float()
    kernels.add(x, residual)
    assert_close(residual, expected)

    # The heads on either side of those that are normalized must stay as they are.
    heads = torch.randn(shape[0], 5, shape[-1], dtype=dtype)
    expected = heads.to(torch.float32, copy=True)
    expected[:, 1:4] = TORCH.rms_norm(expected[:, 1:4], weight.float(), 0.1)
    kernels.rms_norm_heads(heads[:, 1:4], weight, 0.1)
    assert_close(heads, expected)


def check_attention(kernels, case):
    exact = case.copy(torch.float32)
    assert_close(case.run(kernels), exact.run(TORCH))
    # NaN must stand in the same places, so a stray write to either layer fails too.
    assert_close(case.pool, exact.pool)
