"""Holds any implementation of the kernels to the torch one, run in float32 on the same inputs."""

import torch

from pd_engine.kernels.portable import TorchKernels
from tests.support.kernel_cases import assert_close

TORCH = TorchKernels()


def check_linear(kernels, dtype, tokens, outputs, inputs, device="cpu"):
    torch.manual_seed(tokens)
    x = torch.randn(tokens, inputs, dtype=dtype, device=device)
    gate, up = torch.randn(2, outputs, inputs, dtype=dtype, device=device) / inputs**0.5
    bias = torch.randn(outputs, dtype=dtype, device=device)
    packed, plain = kernels.pack(up), TORCH.linear(x.float(), up.float())
    assert_close(kernels.linear(x, packed), plain)
    assert_close(kernels.linear(x, packed, bias), plain + bias)
    gated = TORCH.gated_linear(x.float(), torch.cat([gate, up]).float())
    assert_close(kernels.gated_linear(x, kernels.pack_gated(gate, up)), gated)


def check_norms(kernels, dtype, shape, device="cpu"):
    torch.manual_seed(0)
    x, residual = torch.randn(2, *shape, dtype=dtype, device=device)
    weight = torch.randn(shape[-1], dtype=dtype, device=device)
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
    heads = torch.randn(shape[0], 5, shape[-1], dtype=dtype, device=device)
    expected = heads.to(torch.float32, copy=True)
    expected[:, 1:4] = TORCH.rms_norm(expected[:, 1:4], weight.float(), 0.1)
    kernels.rms_norm_heads(heads[:, 1:4], weight, 0.1)
    assert_close(heads, expected)


def check_attention(kernels, case):
    exact = case.copy(torch.float32)
    assert_close(case.run(kernels), exact.run(TORCH))
    # NaN must stand in the same places, so a stray write to either layer fails too.
    assert_close(case.pool, exact.pool)
