"""Holds any implementation of the kernels to the torch one, run in float32 on the same inputs."""

import torch

from pd_engine.kernels.portable import TorchKernels

TORCH = TorchKernels()
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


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


def check_norms(kernels, dtype, shape):
    torch.manual_seed(0)
    x, residual = torch.randn(2, *shape, dtype=dtype)
    weight = torch.randn(shape[-1], dtype=dtype)
    assert_close(kernels.rms_norm(x, weight, 0.1), TORCH.rms_norm(x.float(), weight.float(), 0.1))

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
