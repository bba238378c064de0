"""The torch kernels, which the tuned ones are held to, against the definitions written out."""

import pytest
import torch
import torch.nn.functional as F

from pd_engine.kernels import portable
from pd_engine.kernels.cases import PADDING, AttentionShape, attention_case, random_attention_case
from pd_engine.kernels.portable import TorchKernels
from tests.support.kernel_checks import assert_close

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def attend_token_by_token(case):
    cache, batch = case.cache, case.batch
    _, kv_heads, _, block_size, head_size = cache.shape
    qkv = case.qkv.view(len(case.qkv), -1, head_size)
    heads = qkv.shape[1] - 2 * kv_heads
    out = torch.zeros(len(qkv), heads, head_size)
    for sequence, table in enumerate(batch.block_tables):
        for token in range(batch.query_starts[sequence], batch.query_starts[sequence + 1]):
            slot, position = int(batch.slots[token]), int(batch.positions[token])
            if slot < 0:
                continue
            turned = torch.complex(*qkv[token].chunk(2, -1)) * torch.complex(
                *case.rope[position].chunk(2)
            )
            query, key, _ = torch.cat([turned.real, turned.imag], -1).split(
                [heads, kv_heads, kv_heads]
            )
            cache[slot // block_size, :, 0, slot % block_size] = key
            cache[slot // block_size, :, 1, slot % block_size] = qkv[token, -kv_heads:]
            seen = torch.arange(position + 1)
            context = cache[table[seen // block_size], :, :, seen % block_size]
            keys, values = context.repeat_interleave(heads // kv_heads, dim=1).unbind(2)
            scores = torch.einsum("hd,thd->ht", query, keys) / head_size**0.5
            out[token] = torch.einsum("ht,thd->hd", scores.softmax(-1), values)
    return out.flatten(1)


@pytest.mark.parametrize("seed", range(24))
def test_attention_equals_its_definition(seed):
    case = random_attention_case(seed, DTYPES[seed % 3], longest=40)
    exact = case.copy(torch.float32)
    assert_close(case.run(TorchKernels()), attend_token_by_token(exact))
    assert_close(case.pool, exact.pool)


def test_one_long_context_does_not_multiply_the_memory_of_a_large_batch(monkeypatch):
    monkeypatch.setattr(portable, "GATHERED_TOKENS", 128)
    shape = AttentionShape(heads=2, kv_heads=1, head_size=8, block_size=4)
    case = attention_case([(59, 1), *[(3, 1)] * 20, *[(2, 3), (0, 5)] * 3], torch.float32, shape)
    expected, gathered = attend_token_by_token(case.copy()), []

    def recording(queries, keys, *rest, attend=F.scaled_dot_product_attention, **options):
        gathered.append(keys.shape[0] * keys.shape[2])
        return attend(queries, keys, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    assert_close(case.run(TorchKernels()), expected)
    assert max(gathered) <= 128


def test_a_long_chunk_holds_only_some_of_its_scores_at_a_time(monkeypatch):
    monkeypatch.setattr(portable, "SCORES_AT_ONCE", 500)
    case = attention_case([(30, 41), (0, 5)], torch.float32, AttentionShape(2, 1, 8, 4))
    expected, held = attend_token_by_token(case.copy()), []

    def recording(*inputs, attend=F.scaled_dot_product_attention, **options):
        held.append(inputs[3].numel())
        return attend(*inputs, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    assert_close(case.run(TorchKernels()), expected)
    assert max(held) <= 500


def test_a_batch_of_only_padding_stores_nothing():
    case = attention_case([PADDING] * 3, torch.float32, AttentionShape(2, 1, 8, 4))
    assert not case.run(TorchKernels()).any()
    assert case.pool.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 1, 19])
def test_packed_weights_multiply_as_plain_ones(dtype, tokens):
    torch.manual_seed(tokens)
    kernels = TorchKernels()
    x, bias = torch.randn(tokens, 45, dtype=dtype), torch.randn(70, dtype=dtype)
    gate, up = torch.randn(2, 70, 45, dtype=dtype) / 7
    gates, ups = x.float() @ gate.float().T, x.float() @ up.float().T
    assert_close(kernels.linear(x, kernels.pack(up), bias), ups + bias)
    assert_close(kernels.gated_linear(x, kernels.pack_gated(gate, up)), F.silu(gates) * ups)


@pytest.mark.parametrize("dtype", DTYPES)
def test_add_rms_norm_updates_the_residual_and_norms_the_sum(dtype):
    torch.manual_seed(0)
    x, residual = torch.randn(2, 5, 37, dtype=dtype)
    weight = torch.randn(37, dtype=dtype)
    total = x.float() + residual.float()
    out = TorchKernels().add_rms_norm(x, residual, weight, 0.1)
    assert_close(residual, total)
    assert_close(out, total / (total.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight)
